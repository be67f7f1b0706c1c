"""Cuts and resizes functional models. The results share their layers, and so their variables, with the original."""

from collections.abc import Sequence
from typing import Any

import keras

from expkit.errors import UsageError, suggest
from expkit.runtime import internals


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """Returns `model` and every layer in it, also those inside wrappers and layers of your own."""
    return internals.all_layers(model)


def leaves(layer: keras.Layer) -> list[keras.Layer]:
    """Returns the layers of a model in topological order, with nested models replaced by their own layers."""
    if not _is_graph(layer):
        return [layer]
    return list({id(leaf): leaf for inner in layer.layers for leaf in leaves(inner)}.values())


def fixed_size(model: keras.Model) -> tuple[int, int] | None:
    """Returns the height and width of the model's input, or None if either can vary."""
    height, width = model.inputs[0].shape[1:3]
    return (height, width) if height and width else None


def resized(model: keras.Model, size: Sequence[int | None]) -> keras.Model:
    """Returns `model` for images of another height and width. Keras raises ValueError if a layer cannot take them."""
    return _rewire(model, (*size, model.inputs[0].shape[-1]))[0]


def tapped(model: keras.Model, names: Sequence[str], size: Sequence[int | None]) -> keras.Model:
    """Returns a model from images of `size` to the outputs of the named layers, by name."""
    copy, outputs = _rewire(model, (*size, model.inputs[0].shape[-1]))
    return keras.Model(copy.inputs[0], {name: outputs[name] for name in names}, name=model.name)


def cut(model: keras.Model, layer: str | None, key: str) -> keras.Model:
    """Returns the part of an image model that ends at `layer`. `key` is the setting to name in error messages.

    If `layer` is None, the part ends at the output named `features`, or else at the only output, provided that the
    model does not end in a classifier.
    """
    if not _is_graph(model) or len(model.inputs) != 1 or len(model.inputs[0].shape) != 4:
        raise UsageError(f"{key}: the model must be functional or sequential, with one input that takes images.")
    copy, outputs = _rewire(model, model.inputs[0].shape[1:])
    last = f"Its last layers are {', '.join(list(outputs)[-8:])}."
    if layer is not None:
        if layer not in outputs:
            raise UsageError(f"{key}: the model has no layer {layer!r}.{suggest(layer, outputs)} {last}")
        features = outputs[layer]
    elif isinstance(copy.output, dict) and "features" in copy.output:
        features = copy.output["features"]
    elif len(copy.outputs) == 1 and not _ends_in_classifier(model):
        features = copy.outputs[0]
    else:
        raise UsageError(f"{key} must name the layer that gives the features: the model goes on beyond them. {last}")
    if not isinstance(features, keras.KerasTensor) or len(features.shape) not in (2, 4):
        raise UsageError(f"{key}: features must be [batch, width] or maps, and are {features}. {last}")
    return keras.Model(copy.inputs[0], features, name=model.name)


def _is_graph(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.Function | keras.Sequential)


def _ends_in_classifier(model: keras.Model) -> bool:
    last = leaves(model)[-1]
    scores = getattr(last, "activation", None) in (keras.activations.softmax, keras.activations.sigmoid)
    return scores or isinstance(last, keras.layers.Dense | keras.layers.Softmax)


def _rewire(model: keras.Model, shape: Sequence[int | None]) -> tuple[keras.Model, dict[str, Any]]:
    """Applies the layers of `model` to a new input. Returns the new model, and each layer's output by name."""
    outputs = {}

    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        # A nested model is rewired too, because it would reject any input shape but its original one.
        if _is_graph(layer) and len(args) == 1 and isinstance(args[0], keras.KerasTensor):
            layer = _rewire(layer, args[0].shape[1:])[0]
        outputs[layer.name] = layer(*args, **kwargs)
        return outputs[layer.name]

    if isinstance(model, keras.Sequential):
        x = image = keras.Input(tuple(shape), name=f"{model.name}_input")
        for layer in model.layers:
            x = call(layer, x)
        return keras.Model(image, x, name=model.name), outputs
    image = keras.Input(tuple(shape), name=model.inputs[0].name)
    inputs = keras.tree.pack_sequence_as(model.input, [image])
    copy = keras.models.clone_model(model, inputs, clone_function=lambda layer: layer, call_function=call)
    return keras.Model(image, copy.output, name=model.name), outputs
