"""Groups of variables, chosen by path, with their own learning rate or weight decay, or frozen."""

import contextlib
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from expkit.errors import UsageError, abridged, suggest
from expkit.optimizers.weight_decay import WithL2
from expkit.runtime import internals

log = logging.getLogger(__name__)

_KEY = "Experiment.variable_groups"
_SETTINGS = ("rate_multiplier", "layer_decay", "weight_decay", "frozen")
# Finds the depth in a layer's name or a variable's path. The stem has no number.
BLOCK_NAME = re.compile(r"(?:^|/)(?:stem_|(?:group|block)(\d+)[a-z]?_)")


class Groups:
    """Applies variable groups. A variable takes each setting from the first matching group that has it.

    Args:
        rates: Layers, each with a `rate_multiplier` for the variables in it that get none from a group.
    """

    def __init__(
        self, groups: Sequence[Mapping[str, Any]], model: keras.Model, rates: Sequence[tuple[keras.Layer, float]] = ()
    ) -> None:
        self._model = model
        self._settings: dict[int, dict[str, Any]] = {}
        weights = list(_nested_paths(model)) if groups else []
        self._deciding: list[tuple[str, str, Any, list[keras.Variable]]] = []
        for group in groups:
            pattern = _checked(group)
            members = [weight for path, weight in weights if pattern.search(path) or pattern.search(weight.path)]
            if not members:
                paths = abridged([path for path, _ in weights], 12)
                raise UsageError(f"{_KEY}: {pattern.pattern!r} matches no variable. The paths are {paths}.")
            for name in filter(group.__contains__, _SETTINGS):
                decided = [weight for weight in members if name not in self._of(weight)]
                if not decided:
                    raise UsageError(
                        f"{_KEY}: '{name}' of {pattern.pattern!r} has no effect, since earlier groups set it for all "
                        "of those variables. Put the narrower pattern first."
                    )
                self._deciding.append((pattern.pattern, name, group[name], decided))
                by_depth = _by_depth(members, group[name], pattern.pattern) if name == "layer_decay" else {}
                for weight in decided:
                    self._settings.setdefault(id(weight), {})[name] = by_depth.get(id(weight), group[name])
        for layer, rate in rates:
            if ungrouped := [weight for weight in layer.trainable_weights if "rate_multiplier" not in self._of(weight)]:
                log.info("%d variable(s) of %s train at %g times the learning rate.", len(ungrouped), layer.name, rate)
            for weight in ungrouped:
                self._settings.setdefault(id(weight), {})["rate_multiplier"] = rate
        self._trained: set[int] = set()
        self._decayed: set[int] = set()

    def _of(self, variable: keras.Variable) -> dict[str, Any]:
        return self._settings.get(id(variable), {})

    def freeze(self) -> None:
        """A layer whose weights are all frozen is frozen itself, so that batch norm uses its moving statistics."""
        for layer in internals.all_layers(self._model) if self._settings else ():
            if layer.weights and all(self._of(weight).get("frozen") for weight in layer.weights):
                layer.trainable = False
            for weight in internals.own_weights(layer):
                if self._of(weight).get("frozen"):
                    weight.trainable = False

    def adjust(self, optimizer: keras.optimizers.Optimizer, variables: Sequence[keras.Variable]) -> None:
        """Gives these variables their rates and decay in an optimizer that has been built for them.

        The optimizer keeps the same state, so a run can go on from its checkpoint with other multipliers.
        """
        self._trained.update(map(id, variables))
        own = [self._of(variable) for variable in variables]
        if not any(settings.keys() - {"frozen"} for settings in own):
            return
        decoupled = [0.0] * len(variables)
        for index, (variable, settings) in enumerate(zip(variables, own, strict=True)):
            if isinstance(optimizer, WithL2):
                if optimizer.l2[index] is not None:
                    optimizer.l2[index] = settings.get("weight_decay", optimizer.l2[index])
                    self._decayed.add(id(variable))
            elif internals.take_over_decay(optimizer, variable):
                decoupled[index] = settings.get("weight_decay", optimizer.weight_decay or 0.0)
                self._decayed.add(id(variable))
        plain_step = optimizer.update_step

        def update_step(gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
            index = internals.variable_index(optimizer, variable)
            multiplier = own[index].get("rate_multiplier", 1.0) * own[index].get("layer_decay", 1.0)
            rate = tf.cast(learning_rate, tf.float32) * multiplier
            if decoupled[index]:
                optimizer.assign_sub(variable, variable * decoupled[index] * tf.cast(rate, variable.dtype))
            plain_step(gradient, variable, rate)

        optimizer.update_step = update_step

    def require_effect(self) -> None:
        """Refuses a rate or a decay that no optimizer has taken up. Call it after the last `adjust`."""
        for pattern, name, value, variables in self._deciding:
            if name != "frozen" and self._trained.isdisjoint(map(id, variables)):
                raise UsageError(f"{_KEY}: '{name}' of {pattern!r} has no effect, since those variables do not train.")
            if name == "weight_decay" and value and self._decayed.isdisjoint(map(id, variables)):
                raise UsageError(
                    f"{_KEY}: '{name}' of {pattern!r} has no effect, since the optimizer excludes those variables "
                    "from weight decay. See its `exclude_vectors` and `exclude`."
                )


def _checked(group: Mapping[str, Any]) -> re.Pattern[str]:
    for name, value in group.items():
        if name not in ("match", *_SETTINGS):
            hint = suggest(name, ("match", *_SETTINGS))
            raise UsageError(f"{_KEY}: a group has no '{name}'.{hint} It has match, {', '.join(_SETTINGS)}.")
        if name == "frozen" and not isinstance(value, bool):
            raise UsageError(f"{_KEY}: 'frozen' must be True or False, not {value!r}.")
        if name not in ("match", "frozen") and not (type(value) in (int, float) and 0 <= value < math.inf):
            raise UsageError(f"{_KEY}: '{name}' must be a number of at least 0, not {value!r}.")
    if isinstance(pattern := group.get("match"), str) and len(group) > 1:
        with contextlib.suppress(re.error):
            return re.compile(pattern)
    raise UsageError(
        f"{_KEY}: a group needs a regular expression and a setting, as in "
        f"{{'match': 'encoder/', 'rate_multiplier': 0.1}}, and one is {dict(group)!r}."
    )


def _by_depth(weights: Sequence[keras.Variable], decay: float, pattern: str) -> dict[int, float]:
    """Returns each weight's factor: `decay` in the last block, its square in the one before, and so on to the stem."""
    blocks = {id(weight): int(found[1] or 0) for weight in weights if (found := BLOCK_NAME.search(weight.path))}
    if not any(blocks.values()):
        raise UsageError(
            f"{_KEY}: 'layer_decay' of {pattern!r} needs layers that are named by their depth, as in stem_conv, "
            "block1_norm or group2_conv. For other names, give each depth a group with its 'rate_multiplier'."
        )
    head = max(blocks.values()) + 1
    return {id(weight): decay ** (head - blocks.get(id(weight), head)) for weight in weights}


def _nested_paths(layer: keras.Layer, prefix: str = "") -> Iterator[tuple[str, keras.Variable]]:
    """Keras's own paths leave out the functional models that hold a layer."""
    for weight in internals.own_weights(layer):
        yield prefix + weight.name, weight
    for inner in internals.inner_layers(layer):
        yield from _nested_paths(inner, f"{prefix}{inner.name}/")
