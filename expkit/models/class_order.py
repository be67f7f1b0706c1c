"""Matches the classes of another run to this run's by name."""

from collections.abc import Sequence

from expkit.errors import UsageError, abridged


def class_order(theirs: Sequence[str], own: Sequence[str], subject: str) -> list[int]:
    """Returns the place in `theirs` of each of `own`. Raises `UsageError` unless both have the same names.

    Args:
        subject: The setting and the run that has `theirs`, with which the message begins.
    """
    if sorted(theirs) != sorted(own):
        sides = {"it lacks": set(own) - set(theirs), "only it has": set(theirs) - set(own)}
        found = "; ".join(
            f"{words} {abridged(list(map(repr, sorted(names))))}" for words, names in sides.items() if names
        )
        raise UsageError(f"{subject} has other classes than this run: {found}. Classes are matched by name.")
    if tuple(theirs) == tuple(own):  # Some data sets have two classes of one name, such as ImageNet's cranes.
        return list(range(len(own)))
    places = {name: place for place, name in enumerate(theirs)}
    if len(places) < len(theirs):
        raise UsageError(f"{subject} has its classes in another order, and some share a name. Give both one order.")
    return [places[name] for name in own]
