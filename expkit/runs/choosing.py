"""The one check that keeps a test split from choosing or steering anything. It needs no TensorFlow."""

from collections.abc import Mapping

from expkit.errors import UsageError

# Whether each evaluation set is a test split, by its name. `origin.sets_of` reads that from an origin.
Sets = Mapping[str, bool]


def is_test(metric: str, sets: Sets) -> bool:
    """Whether the score `metric` comes from a test split, or is a mean over a suite that has one.

    Its name may leave out the main set. In a report, that of a set may follow an evaluation's name and a colon.
    """
    owner, slash, _ = metric.partition("/")
    members = [name for name in sets if name == owner or name.startswith(f"{owner}.")]
    is_named_so = owner.rpartition(":")[2] == "test"
    if slash and (members or is_named_so or owner == "train"):
        return is_named_so or any(sets[name] for name in members)
    return metric != "learning_rate" and sets.get("eval", False)


def require_no_test(setting: str, metric: str | None, sets: Sets) -> None:
    """Raises `UsageError` if `setting`, which chooses or steers by `metric`, would do so by a test split."""
    if metric and is_test(metric, sets):
        others = [name for name, own in sets.items() if not own]
        advice = (
            f"Use a metric of '{others[0]}'."
            if others
            else "Evaluate validation data as 'eval', such as a slice of the training split that is not trained on."
        )
        raise UsageError(
            f"{setting} is {metric!r}, whose set is a test split. A score that has chosen a model overstates how good "
            f"it is. {advice}"
        )
