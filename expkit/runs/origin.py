"""What produced a run's weights and scores, and the one place that compares it with what a command asks for.

*Inputs* are settings, data and code in one flat table, in the form of `Settings`. Besides the keys of a config it has
"code of <module>", "training data" and "evaluation data '<set>'".
"""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from expkit import registry
from expkit.config import settings
from expkit.config.settings import Change, Setting, Settings
from expkit.parameters import Role

if TYPE_CHECKING:
    from expkit.config.spec import Spec
    from expkit.runs.record import Record
    from expkit.runs.results import Result, Results

TRAINING_DATA = "training data"
# A reference set counts as evaluation data, under a name with this prefix.
REFERENCE = "reference "
# The parameters of `Experiment` on which a built model's outputs can depend.
MODEL_PARAMETERS = ("task", "seed", "precision", "tensor_float_32", "ema_decay", "variable_groups")

_EVALUATION_DATA = "evaluation data"
_CONTENT = ", content"
_NO_CHECKSUM = " (no checksum)"
_CODE = "code of "
# Tells a config without code of its own from a run of version 0.1.2, which did not record all of its code.
_KNOWS_CODE = "code"
_REVIEW_CADENCE = ("Experiment.eval_every", "Experiment.log_every")


def of_config(spec: Spec) -> Settings:
    """Returns the inputs that a config fixes: its settings and its code."""
    trained_with = " ".join(s["value"] for s in spec.settings.values() if settings.role_of(s) is Role.TRAINING)
    selectors = set(re.findall(r"@(?:[\w.]+/)*([\w.]+)", trained_with))
    components = registry.components().values()
    essential = set(spec.code.digests) - {name for module in spec.modules for name in module.files}
    essential -= set(spec.code.definitions) - selectors
    for module in spec.modules:
        registered = {component.selector for component in components if component.module in module.files}
        if not registered or registered & selectors:
            essential |= set(module.files)
    # An import that only supplies, say, an evaluation set may come and go, as a setting at its default may.
    code = {_CODE + name: _entry(digest, default=name not in essential) for name, digest in spec.code.digests.items()}
    return {**spec.settings, **code, _KNOWS_CODE: _entry("recorded", default=True)}


def of_data(name: str | None, examples: int, fingerprint: str, checksum: str | None = None, *more: object) -> Settings:
    """Returns the inputs for the evaluation set `name`, or for the training data.

    Args:
        checksum: `Source.checksum`, or None if only a checkpoint's description of the data is at hand.
        more: Whatever else tells this data from other data.
    """
    key, role = (TRAINING_DATA, Role.TRAINING) if name is None else (f"{_EVALUATION_DATA} '{name}'", Role.EVALUATION)
    inputs = {key: _entry(f"{examples:,} examples, fingerprint {fingerprint or 'none'}", role)}
    if checksum is not None:
        digest = hashlib.sha256(repr((checksum, more)).encode()).hexdigest()[:16]
        inputs[key + _CONTENT] = _entry(digest if checksum else digest + _NO_CHECKSUM, role, default=True)
    return inputs


def _entry(value: str, role: Role = Role.TRAINING, default: bool = False) -> Setting:
    return Setting(value=value, role=role.name.lower(), default=default)


def is_code(key: str) -> bool:
    return key.startswith(_CODE) or key == _KNOWS_CODE


def is_data(key: str) -> bool:
    return key.startswith((TRAINING_DATA, _EVALUATION_DATA))


def is_dataset_setting(key: str) -> bool:
    return key.rpartition("/")[2].startswith("dataset.")


def without_checksum(inputs: Settings) -> list[str]:
    """Names the data in `inputs` whose contents could change unnoticed."""
    return [key.removesuffix(_CONTENT) for key, s in inputs.items() if is_data(key) and _NO_CHECKSUM in s["value"]]


def for_training(inputs: Settings) -> Settings:
    """Returns the inputs on which the weights depend."""
    # Once an action steers training by scores, how and when they are measured decides the weights too.
    steered = "Experiment.actions" in inputs and inputs["Experiment.actions"]["value"] != "[]"
    return {
        key: setting
        for key, setting in inputs.items()
        if setting["role"] == "training"
        or (steered and (setting["role"] == "evaluation" or key.startswith(_REVIEW_CADENCE)))
    }


def for_evaluation(inputs: Settings) -> Settings:
    """Returns the evaluation settings and the evaluation data."""
    return {key: setting for key, setting in inputs.items() if setting["role"] == "evaluation"}


def for_scores(inputs: Settings, spec: Spec) -> Settings:
    """Returns all that decides the scores of given weights: the evaluation, the model's settings and the code."""
    model = spec.keys_behind(*MODEL_PARAMETERS)
    return for_evaluation(inputs) | {key: setting for key, setting in inputs.items() if key in model or is_code(key)}


def differences(old: Settings, new: Settings) -> list[Change]:
    """Lists what has changed. It leaves out what one side does not know, and the new path of data that has moved."""
    unknown = [
        prefix
        for prefix, sign in ((TRAINING_DATA,) * 2, (_EVALUATION_DATA,) * 2, (_CODE, _KNOWS_CODE))
        if not all(any(key.startswith(sign) for key in side) for side in (old, new))
    ]
    found = [change for change in settings.changes(old, new) if not change.key.startswith(tuple(unknown))]
    keys = {change.key for change in found}
    found = [change for change in found if not (change.key.endswith(_CONTENT) and change.key[: -len(_CONTENT)] in keys)]
    is_same_data = any(is_data(key) and key in old for key in new) and not any(map(is_data, keys))
    if is_same_data and not without_checksum(new):
        return [change for change in found if not is_data_path(change.key, new)]
    return found


def identity(inputs: Settings, aliases: Mapping[str, str]) -> str:
    """Returns a hash that is equal for inputs without `differences`.

    Args:
        aliases: What stands for a path, such as the identity of the run in that directory.
    """
    can_move = any(map(is_data, inputs)) and not without_checksum(inputs)
    text = repr(
        [
            (key, _aliased(setting["value"], aliases))
            for key, setting in sorted(inputs.items())
            if (is_code(key) or is_data(key) or not setting["default"]) and not (can_move and is_data_path(key, inputs))
        ]
    )
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _aliased(value: str, aliases: Mapping[str, str]) -> str:
    for path, alias in aliases.items():
        value = value.replace(repr(path), alias)
    return value


def is_data_path(key: str, inputs: Settings) -> bool:
    return is_dataset_setting(key) and key in inputs and inputs[key].get("is_path", False)


def are_comparable(old: Settings, new: Settings, metric: str) -> bool:
    """Whether `metric` measures the same thing under both, although some other evaluation set may have changed."""
    if is_training_log(metric):
        return True
    own = f"{_EVALUATION_DATA} '{metric.partition('/')[0]}'"
    # A set's content covers the settings that lead to it. A mean over several sets has no such entry.
    is_described = all(own + _CONTENT in side for side in (old, new)) and not without_checksum(new)
    is_cut_short = new.get("Experiment.eval_steps", _entry("None"))["value"] != "None"

    def matters(key: str) -> bool:
        if key == "Experiment.eval_batch_size":
            return is_cut_short
        concerns_data = is_data(key) or is_dataset_setting(key) or key == "Experiment.eval_data"
        return key.startswith((own, f"{_EVALUATION_DATA} '{REFERENCE}")) if is_described and concerns_data else True

    return not any(matters(change.key) for change in differences(old, new))


def is_training_log(metric: str) -> bool:
    return metric.startswith("train/") or metric in ("learning_rate", "step")


@dataclasses.dataclass(frozen=True)
class Training:
    """The origin of weights.

    Attributes:
        inputs: Those `for_training` of the latest steps.
        changes: The `step` from which it applied, the `key`, and the `old` and `new` value of each change on the way.
        config: The operative config of the latest steps. Only checkpoints have it, and not those of version 0.1.2.
    """

    run_id: str
    inputs: Settings
    changes: Sequence[Mapping[str, Any]] = ()
    config: str = ""

    @classmethod
    def of_run(cls, record: Record) -> Training:
        """Returns what the run's latest attempt trains with."""
        if record.origin:
            return cls(record.id, record.origin["inputs"], record.origin["changes"])
        return cls(record.id, for_training(record.settings), _changes_in_attempts(record.attempts))

    @classmethod
    def of_weights(cls, stored: Mapping[str, Any] | None, record: Record, step: int) -> Training:
        """Returns what a checkpoint has `stored`, or for one of version 0.1.2 what the run's record tells."""
        return cls(**stored) if stored else cls.of_run(record).at(step)

    def at(self, step: int) -> Training:
        """Returns the origin that the weights had at an earlier step, by undoing the later changes."""
        inputs = dict(self.inputs)
        for change in reversed([change for change in self.changes if change["step"] >= step]):
            if change["old"] is None:
                inputs.pop(change["key"], None)
            elif change["key"] in inputs or change["new"] is None:
                role = settings.role_of(inputs[change["key"]]) if change["key"] in inputs else Role.TRAINING
                inputs[change["key"]] = _entry(change["old"], role)
                inputs.pop(change["key"] + _CONTENT, None)
        return Training(self.run_id, inputs, [change for change in self.changes if change["step"] < step])

    def continued(self, step: int, inputs: Settings, changes: Iterable[Change], config: str) -> Training:
        """Returns the origin of the weights that training on from `step` will give."""
        made = [{"step": step, "key": change.key, "old": change.old, "new": change.new} for change in changes]
        return Training(self.run_id, for_training(inputs), [*self.changes, *made], config)

    def as_json(self, with_config: bool = False) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if with_config or name != "config"}


def _changes_in_attempts(attempts: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    changes: list[dict[str, Any]] = []
    for earlier, attempt in itertools.pairwise(attempts):
        step = int(attempt["first_step"])
        made = [change for change in attempt.get("changes", ()) if change["role"] == "training"]
        made += [
            {"key": _CODE + name, "old": digest[:8], "new": attempt["modules"][name][:8]}
            for name, digest in (earlier.get("modules") or {}).items()
            if (attempt.get("modules") or {}).get(name, digest) != digest
        ]
        # Going back makes the later changes apply from there. Before the first step there is nothing to change.
        changes = [{**change, "step": min(change["step"], step)} for change in changes]
        changes += [{"step": step, **{part: change.get(part) for part in ("key", "old", "new")}} for change in made]
        changes = changes if step else []
    return changes


class Standing(enum.Enum):
    """Whether a stored result belongs to its run as that is now."""

    CURRENT = enum.auto()
    UNVERIFIED = enum.auto()  # It was stored without an origin. It counts, and is marked.
    STALE = enum.auto()


def standing(results: Results, step: int, record: Record) -> Standing:
    """Compares the origin of a result with the run's weights at that step, and with its folder's evaluation."""
    if not (stored := results.origin(step)):
        return Standing.UNVERIFIED
    weights, expected = Training(**stored["weights"]), Training.of_run(record).at(step)
    evaluation = results.evaluation()
    if weights.run_id != record.id or _history(weights) != _history(expected):
        return Standing.STALE
    if evaluation is not None and differences(for_evaluation(stored["evaluation"]), evaluation):
        return Standing.STALE
    return Standing.CURRENT if record.origin else Standing.UNVERIFIED


def result_of(results: Results, record: Record) -> Result:
    """Returns the result of the run's latest checkpoint, or nothing if it has none that belongs to it."""
    has_one = record.step in results.steps() and standing(results, record.step, record) is not Standing.STALE
    return results.read(record.step) if has_one else {}


def doubts(results: Results, step: int, record: Record) -> list[str]:
    """Says why a stored result is not verified, if it is not."""
    if step in results.steps() and standing(results, step, record) is Standing.UNVERIFIED:
        return ["The data and code behind this result were not recorded."]
    return []


def _history(training: Training) -> list[tuple[Any, ...]]:
    return [(change["step"], change["key"], change["new"]) for change in training.changes]
