"""Chooses the weights of each output's classes: from the config, from the training split or from a file."""

import logging
from collections.abc import Mapping, Sequence
from typing import Literal

from expkit.data.hdf5.files import MISSING
from expkit.errors import UsageError
from expkit.experiments.medical.outputs import Output, require_known
from expkit.losses import Loss
from expkit.parameters import NonNegativeFloat

log = logging.getLogger(__name__)

Choice = Literal["balanced", "none"] | Sequence[NonNegativeFloat]
ClassWeights = Literal["balanced", "none"] | Mapping[str, Choice] | None

_SETTING = "task.medical.class_weights"
_FILE = "class_weights.json"
_Pairs = Sequence[Sequence[float]]


def weigh(
    outputs: Sequence[Output], losses: Mapping[str, Loss], setting: ClassWeights, file: Mapping[str, _Pairs | None]
) -> dict[str, list[float]]:
    """Sets the class weights of each output's loss, and returns the weights that were applied, by output.

    Outputs that `setting` does not cover take their weights from `file`, the contents of class_weights.json.
    """
    categorical = {output.name: output for output in outputs if output.classes}
    chosen: Mapping[str, Choice] = dict.fromkeys(categorical, setting) if isinstance(setting, str) else setting or {}
    require_known(chosen, categorical, f"{_SETTING} is for classes and masks")
    stored = {} if set(chosen) == set(categorical) else _by_output(file, outputs)
    applied = {}
    for name, output in categorical.items():
        if name in chosen:
            weights = _configured(output, chosen[name])
        else:
            weights = _from_file(output, stored[name]) if name in stored else None
        if weights is None:
            continue
        if losses[name].weigh_classes(weights):
            applied[name] = weights
        elif name not in chosen:
            log.warning("%s is not used for %r, whose loss takes no class weights.", _FILE, name)
        elif setting != "balanced":
            raise UsageError(f"{_SETTING} has no effect on {name!r}: {type(losses[name]).__name__} takes none.")
    if setting == "balanced" and not applied:
        raise UsageError(f"{_SETTING} has no effect: none of the losses takes class weights.")
    return applied


def _configured(output: Output, choice: Choice) -> list[float] | None:
    if choice == "none":
        return None
    if choice == "balanced":
        present = [count for count in output.counts if count]
        return [sum(present) / (len(present) * count) if count else 1.0 for count in output.counts]
    if len(choice) != output.width:
        raise UsageError(f"{_SETTING} has {len(choice)} weights for {output}.")
    return [float(weight) for weight in choice]


def _by_output(file: Mapping[str, _Pairs | None], outputs: Sequence[Output]) -> dict[str, _Pairs]:
    entries = {column: pairs for column, pairs in file.items() if pairs is not None}
    if len(entries) == len(outputs) == 1:  # A single label is stored as 'label', whatever its column's name.
        return {outputs[0].name: next(iter(entries.values()))}
    require_known(entries, [output.name for output in outputs], f"{_FILE} (which {_SETTING} can override)")
    return entries


def _from_file(output: Output, pairs: _Pairs) -> list[float]:
    weights = {value: weight for value, weight in pairs if value != MISSING}
    if not output.one_hot and set(output.classes) <= set(weights):
        return [weights[value] for value in output.classes]
    # One-hot labels do not record the original class values, so the weights are matched by order.
    if len(weights) == output.width and (output.one_hot or list(weights) == list(range(output.width))):
        return list(weights.values())
    raise UsageError(f"{_FILE} has weights for the classes {[f'{value:g}' for value in weights]}, not for {output}.")
