"""What produced a run's weights and scores, and the one place that compares it with what a command asks for.

*Inputs* are settings, data, code and files in one flat table, in the form of `Settings`. Besides the keys of a config
it has "training data", "evaluation data '<set>'", the entries of `code_inputs`, and one for each file or parent run.
"""

from __future__ import annotations

import dataclasses
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from expkit.config import reads, settings
from expkit.config.settings import Change, Place, Setting, Settings
from expkit.config.spec import Spec
from expkit.parameters import Role
from expkit.runs import code_inputs

TRAINING_DATA = "training data"
# A reference set counts as evaluation data, under a name with this prefix.
REFERENCE = "reference "
# The parameters of `Experiment` on which a built model's outputs can depend.
MODEL_PARAMETERS = ("task", "seed", "precision", "tensor_float_32", "ema_decay", "variable_groups")
# The value of a file that is an output, or whose content is unknown.
NOT_COMPARED = "not compared"
TOO_MANY_FILES = "further files"
NOT_RECORDED = "The data and code behind this result were not recorded."
# Precedes the name of a score that had another definition when these inputs were recorded.
FORMER_MEANING = "former meaning of "

_EVALUATION_DATA = "evaluation data"
_CONTENT = ", content"
_NO_CHECKSUM = " (no checksum)"
_REVIEW_CADENCE = ("Experiment.eval_every", "Experiment.log_every")


def of_config(spec: Spec) -> Settings:
    """Returns the inputs that a config fixes: its settings and its code."""
    return spec.settings | code_inputs.of(spec)


def of_data(name: str | None, examples: int, fingerprint: str, checksum: str | None = None, *more: object) -> Settings:
    """Returns the inputs for the evaluation set `name`, or for the training data.

    Args:
        checksum: `Source.checksum`, or None if only a checkpoint's description of the data is at hand.
        more: Whatever else tells this data from other data.
    """
    key, role = (TRAINING_DATA, Role.TRAINING) if name is None else (f"{_EVALUATION_DATA} '{name}'", Role.EVALUATION)
    inputs = {key: settings.entry(f"{examples:,} examples, fingerprint {fingerprint or 'none'}", role)}
    if checksum is not None:
        digest = hashlib.sha256(repr((checksum, more)).encode()).hexdigest()[:16]
        inputs[key + _CONTENT] = settings.entry(digest if checksum else digest + _NO_CHECKSUM, role, default=True)
    return inputs


def mark_set(inputs: Settings, name: str, is_test: bool) -> None:
    """Notes in `inputs` whether the evaluation set `name` is a test split. That is never a difference."""
    inputs[f"{_EVALUATION_DATA} '{name}'"]["is_test"] = is_test


def sets_of(inputs: Settings) -> dict[str, bool]:
    """Returns whether each evaluation set is a test split, by its name."""
    named = ((re.fullmatch(f"{_EVALUATION_DATA} '([^ ]+)'", key), entry) for key, entry in inputs.items())
    return {name[1]: entry.get("is_test", False) for name, entry in named if name}


def file_key(place: Place) -> str:
    """Names a file, a listing or a parent's weights in a way that a move does not change."""
    name = place["path"] + (f" beside {place['module']}" if "module" in place else "")
    if "setting" in place:
        setting = place["setting"] + (f"[{place['index']}]" if place["index"] else "")
        name = setting if name == "." else f"{name} in {setting}"
    if place["part"] in (reads.CONTENT, reads.NAMES):
        return f"content of {name}" if place["part"] == reads.CONTENT else f"names in {name}"
    return f"results of {name}" if place["part"] == reads.RESULTS else f"weights of {name} ({place['part']})"


def file_entry(digest: str, role: Role, place: Place) -> Setting:
    """A file is known only once it has been read. It counts as a default, so that only two digests can differ."""
    return Setting(value=digest, role=role.name.lower(), default=True, place=place)


def files_of(inputs: Settings) -> Settings:
    return {key: entry for key, entry in inputs.items() if "place" in entry or key == TOO_MANY_FILES}


def is_parent(entry: Setting) -> bool:
    """Whether the entry stands for the weights or the results of another run."""
    return "place" in entry and entry["place"]["part"] not in (reads.CONTENT, reads.NAMES)


def without_folders(value: str) -> str:
    """Returns the gin text of a setting with only the last part of each path."""
    return re.sub(r"'/[^']*/", "'", value)


def is_code(key: str) -> bool:
    return key.startswith((code_inputs.TRAINING, code_inputs.EVALUATION)) or key == code_inputs.KNOWN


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
    steered |= "Job.seed" in inputs  # A job has no evaluation apart from its work.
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
    """Lists what has changed. It leaves out what one side does not know, and the new path of what has only moved."""
    if not (found := settings.changes(old, new)):
        return []
    signs = {
        TRAINING_DATA: TRAINING_DATA,
        _EVALUATION_DATA: _EVALUATION_DATA,
        code_inputs.TRAINING: code_inputs.KNOWN,
    }
    unknown = tuple(
        prefix
        for prefix, sign in signs.items()
        if not all(any(key == sign or (is_data(key) and key.startswith(sign)) for key in side) for side in (old, new))
    )
    found = [change for change in found if not change.key.startswith(unknown)]
    found = [change for change in found if not _is_same(change.key, old, new)]
    keys = {change.key for change in found}
    found = [change for change in found if not (change.key.endswith(_CONTENT) and change.key[: -len(_CONTENT)] in keys)]
    is_same_data = any(is_data(key) and key in old for key in new) and not any(map(is_data, keys))
    if is_same_data and not without_checksum(new):
        return [change for change in found if not is_data_path(change.key, new)]
    return found


def _is_same(key: str, old: Settings, new: Settings) -> bool:
    """Whether two entries with different values stand for the same thing."""
    if key == code_inputs.RELEASE or versions(old, key) & versions(new, key):
        return True
    if key not in old or key not in new:
        return False
    if "whole" in new[key]:  # Another config may divide the same module in another way.
        return old[key].get("whole") == new[key]["whole"]
    if "place" in new[key]:
        return NOT_COMPARED in (old[key]["value"], new[key]["value"])
    named = [own for own, entry in old.items() if "place" in entry and entry["place"].get("setting") == key]
    if not (named and new[key].get("is_path") and _outline(old[key]) == _outline(new[key])):
        return False
    if all(own in new and new[own]["value"] == old[own]["value"] != NOT_COMPARED for own in named):
        return True
    # Where the content is unknown, only the name can tell a move from another choice.
    is_unchanged = all(own not in new or new[own] == old[own] or _is_same(own, old, new) for own in named)
    return is_unchanged and without_folders(old[key]["value"]) == without_folders(new[key]["value"])


def versions(inputs: Settings, key: str) -> set[str]:
    """Returns an entry's value with those that were accepted in its place. '' stands for its absence."""
    return {inputs[key]["value"], *inputs[key].get("accepted", ())} if key in inputs else {""}


def with_accepted(stored: Settings, now: Settings, edits: Iterable[Change]) -> Settings:
    """Returns `stored`, in which the value that each edited entry has `now` counts as the same."""
    marked = dict(stored)
    for edit in (edit for edit in edits if edit.key in stored or edit.key in now):
        marked[edit.key] = (stored.get(edit.key) or settings.entry("", edit.role, default=True)).copy()
        marked[edit.key]["accepted"] = [*marked[edit.key].get("accepted", ()), edit.new or ""]
    return marked


def keeping_accepted(old: Settings, new: Settings) -> Settings:
    """Returns `new`, whose entries still know the versions that `old` has accepted as equal to theirs."""
    kept = dict(new)
    for key in (key for key, entry in old.items() if "accepted" in entry and versions(old, key) & versions(new, key)):
        kept[key] = (new.get(key) or settings.entry("", settings.role_of(old[key]), default=True)).copy()
        kept[key]["accepted"] = sorted((versions(old, key) | versions(new, key)) - {kept[key]["value"]})
    return kept


def _outline(setting: Setting) -> str:
    return re.sub(r"'/[^']*'", "''", setting["value"])


def identity(inputs: Settings, aliases: Mapping[str, str]) -> str:
    """Returns a hash of the settings, data and code, which a move does not change. It does not cover files.

    Args:
        aliases: What stands for a path, such as the identity of the run in that directory.
    """
    can_move = any(map(is_data, inputs)) and not without_checksum(inputs)
    values = []
    for key, setting in sorted(inputs.items()):
        counts = is_code(key) or is_data(key) or not setting["default"]
        if counts and key != code_inputs.RELEASE and not (can_move and is_data_path(key, inputs)):
            value = _aliased(setting["value"], aliases)
            values.append((key, value if is_dataset_setting(key) else without_folders(value)))
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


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
    if has_former_meaning(old, metric) != has_former_meaning(new, metric):
        return False
    own = f"{_EVALUATION_DATA} '{metric.partition('/')[0]}'"
    # A set's content covers the settings that lead to it. A mean over several sets has no such entry.
    is_described = all(own + _CONTENT in side for side in (old, new)) and not without_checksum(new)
    is_cut_short = new.get("Experiment.eval_steps", settings.entry("None"))["value"] != "None"

    def matters(key: str) -> bool:
        if key == "Experiment.eval_batch_size":
            return is_cut_short
        concerns_data = is_data(key) or is_dataset_setting(key) or key == "Experiment.eval_data"
        return key.startswith((own, f"{_EVALUATION_DATA} '{REFERENCE}")) if is_described and concerns_data else True

    return not any(matters(change.key) for change in differences(old, new))


def has_former_meaning(inputs: Settings, metric: str) -> bool:
    return FORMER_MEANING + metric.split("/", 1)[-1] in inputs


def is_training_log(metric: str) -> bool:
    return metric.startswith("train/") or metric in ("learning_rate", "step")


@dataclasses.dataclass(frozen=True)
class Training:
    """The origin of weights.

    Attributes:
        inputs: The settings, data, code and files that trained the latest steps.
        changes: The `step` from which it applied, the `key`, and the `old` and `new` value of each change on the way.
        config: The operative config of the latest steps, if it is known. Only checkpoints have it.
        gaps: A sentence about each thing that the origin lacks. No result of such weights is verified.
    """

    run_id: str
    inputs: Settings
    changes: Sequence[Mapping[str, Any]] = ()
    config: str = ""
    gaps: Sequence[str] = ()

    def is_same_line(self, other: Training) -> bool:
        """Whether both are of one run, and went through the same changes."""
        ours, theirs = ([(own["step"], own["key"], own["new"]) for own in side.changes] for side in (self, other))
        return self.run_id == other.run_id and ours == theirs

    def having_read(self, files: Settings) -> Training:
        return dataclasses.replace(self, inputs=for_training(keeping_accepted(self.inputs, self.inputs | files)))

    def at(self, step: int) -> Training:
        """Returns the origin that the weights had at an earlier step, by undoing the later changes."""
        inputs = dict(self.inputs)
        for change in reversed([change for change in self.changes if change["step"] >= step]):
            if change["old"] is None:
                inputs.pop(change["key"], None)
            elif "place" in inputs.get(change["key"], {}):
                entry = inputs[change["key"]]
                inputs[change["key"]] = file_entry(change["old"], settings.role_of(entry), entry["place"])
            elif change["key"] in inputs or change["new"] is None:
                role = settings.role_of(inputs[change["key"]]) if change["key"] in inputs else Role.TRAINING
                inputs[change["key"]] = settings.entry(change["old"], role)
                inputs.pop(change["key"] + _CONTENT, None)
        earlier = [change for change in self.changes if change["step"] < step]
        return Training(self.run_id, inputs, earlier, gaps=self.gaps)

    def continued(self, step: int, inputs: Settings, changes: Iterable[Change], config: str) -> Training:
        """Returns the origin of the weights that training on from `step` will give."""
        made = [{"step": step, "key": change.key, "old": change.old, "new": change.new} for change in changes]
        inputs = keeping_accepted(self.inputs, for_training(inputs))
        return Training(self.run_id, inputs, [*self.changes, *made], config, self.gaps)

    def upgrade(self, inputs: Settings) -> list[Change]:
        """Returns the change from the release of expkit that trained these weights to that of `inputs`, if any."""
        old, new = (side.get(code_inputs.RELEASE) for side in (self.inputs, inputs))
        if not (old and new) or old["value"] == new["value"]:
            return []
        return [Change(code_inputs.RELEASE, old["value"], new["value"], Role.TRAINING)]

    def history(self) -> list[str]:
        """Returns a sentence about each change on the way."""
        return [f"{change['key']} was {change['old']} until step {change['step']}." for change in self.changes]

    def doubts(self) -> list[str]:
        too_many = f"The code opened over {reads.MOST_FILES:,} files, and a change to the others would go unnoticed."
        return [*self.gaps, *([too_many] if TOO_MANY_FILES in self.inputs else [])]

    def as_json(self, with_config: bool = False) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if with_config or name != "config"}
