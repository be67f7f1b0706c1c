"""Connects a Keras model to the features of a data set."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from expkit.data.source import GROUP_NAMES, DataInfo
from expkit.errors import UsageError, suggest
from expkit.models.wiring import all_layers

log = logging.getLogger(__name__)

# Feature names, arranged as the model takes its inputs.
Inputs = str | list[str] | dict[str, str]


def required_parameters(function: Callable[..., Any]) -> list[str]:
    """Returns the names of the positional parameters that have neither a default nor a binding."""
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty]


def make_model(factory: Callable[..., Any], data: DataInfo, chosen: Any) -> tuple[keras.Model, Inputs]:
    """Returns the built model, and the features that it takes. `chosen` is `task.supervised.inputs`."""
    first = next(iter(required_parameters(factory)), None)
    if first == "input_shape":
        model = factory(
            tf.nest.map_structure(lambda name: tuple(data.features[name].shape), _inputs(None, data, chosen))
        )
    else:
        model = factory(data) if first == "data" else factory()
    if not isinstance(model, keras.Model):
        raise UsageError(f"task.supervised.model must return a keras.Model, not a {type(model).__name__}.")
    for method in ("train_step", "test_step", "compute_loss"):
        if getattr(type(model), method) is not getattr(keras.Model, method):
            raise UsageError(
                f"{type(model).__name__} overrides {method}, which only model.fit calls. Move that code into `loss` or "
                "`evaluate` of an expkit.Task."
            )
    if model.compiled:
        log.warning("The arguments of model.compile have no effect: the config sets optimizer, loss and metrics.")
    _refuse_stateful(model)
    inputs = _inputs(model, data, chosen)
    if not model.built:
        specs = data.features
        model(tf.nest.map_structure(lambda name: keras.Input(specs[name].shape, dtype=specs[name].dtype.name), inputs))
        _refuse_stateful(model)  # Building may have made further layers.
    return model, inputs


def _refuse_stateful(model: keras.Model) -> None:
    if stateful := [layer for layer in all_layers(model) if getattr(layer, "stateful", False) is True]:
        raise UsageError(
            f"The layer {stateful[0].name} ({type(stateful[0]).__name__}) is stateful, which task.supervised does not "
            "support: its state passes from each batch to the next, and expkit regroups batches and evaluates between "
            "them. Set stateful=False, and make each example a window that is long enough."
        )


def masked_value(model: keras.Model) -> float | None:
    """Returns the value of an input that the model masks as padding, or None if it masks none."""
    for layer in all_layers(model):
        if isinstance(layer, keras.layers.Masking):
            return layer.mask_value
        if getattr(layer, "mask_zero", False):
            return 0
    return None


def _inputs(model: keras.Model | None, data: DataInfo, chosen: Any) -> Inputs:
    candidates = [name for name in data.features if not _has_role(name)]
    if chosen is not None:
        inputs = dict(chosen) if isinstance(chosen, Mapping) else chosen if isinstance(chosen, str) else list(chosen)
        for name in tf.nest.flatten(inputs):
            require_feature(data, name, "inputs")
        return inputs
    declared = _declared_inputs(model)
    if isinstance(declared, Mapping):
        inputs = {key: key for key in declared}
    elif declared is not None and all(tensor.name in candidates for tensor in tf.nest.flatten(declared)):
        inputs = [tensor.name for tensor in declared] if isinstance(declared, Sequence) else declared.name
    else:
        names = [name for name in candidates if name not in GROUP_NAMES]
        numbered = [f"input_{place}" for place in range(len(names))]
        inputs = names[0] if len(names) == 1 else numbered if set(numbered) == set(names) else {n: n for n in names}
    taken = tf.nest.flatten(inputs)
    fits = declared is None or (
        len(taken) == len(tf.nest.flatten(declared)) and isinstance(inputs, dict) == isinstance(declared, Mapping)
    )
    if not (fits and taken and set(taken) <= set(candidates)):
        raise UsageError(
            f"It is unclear which of the features {', '.join(candidates)} go to which inputs of the model. Name the "
            "model's inputs after them, or set task.supervised.inputs."
        )
    return inputs


def _declared_inputs(model: Any) -> Any:
    """Returns the symbolic inputs of a functional or built sequential model, or None."""
    if isinstance(model, keras.Sequential):
        tensors = model.inputs if model.built and hasattr(model, "inputs") else [None]
        return tensors[0] if len(tensors) == 1 else tensors
    return getattr(model, "input", None) if hasattr(model, "inputs") else None


def _has_role(feature: str) -> bool:
    return any(f"{feature}_".startswith(f"{stem}_") for stem in ("label", "sample_weight"))


def require_feature(data: DataInfo, name: str, setting: str) -> None:
    if name not in data.features:
        raise UsageError(
            f"task.supervised.{setting}: the data has no feature {name!r}, only {', '.join(data.features)}."
            f"{suggest(name, data.features)}"
        )


def named_outputs(model: keras.Model, outputs: Any) -> dict[str, tf.Tensor]:
    """Names outputs by their keys, else after their layers, else `output_<place>`. A lone one is `output`."""
    if isinstance(outputs, Mapping):
        return dict(outputs)
    if len(flat := tf.nest.flatten(outputs)) == 1:
        return {"output": flat[0]}
    names = list(getattr(model, "output_names", None) or ())
    if len(set(names)) != len(flat):
        names = [f"output_{place}" for place in range(len(flat))]
    return dict(zip(names, flat, strict=True))


def by_output(value: Any, names: Sequence[str], setting: str) -> dict[str, Any]:
    """Spreads a setting over the outputs: a dict by name, a list in their order, or one value for all."""
    if isinstance(value, Mapping):
        if unknown := [name for name in value if name not in names]:
            name = unknown[0]
            raise UsageError(
                f"task.supervised.{setting}: the model has no output {name!r}, only {', '.join(names)}."
                f"{suggest(name, names)}"
            )
        return {name: value[name] for name in names if name in value}
    if isinstance(value, list | tuple):
        if len(value) != len(names):
            raise UsageError(f"task.supervised.{setting} needs an item for each of the outputs {', '.join(names)}.")
        return dict(zip(names, value, strict=True))
    return dict.fromkeys(names, value)
