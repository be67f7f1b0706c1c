"""Builds the default medical model: networks for the inputs, and one head for each output."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from expkit.errors import UsageError
from expkit.experiments.medical.outputs import Output, Shape, identifier
from expkit.models.layers import averaged
from expkit.models.resnet import resnet
from expkit.models.tiles import joined
from expkit.models.unet import unet

_SMALL_UNET = functools.partial(unet, depth=4, width=16)
_SMALL_RESNET = functools.partial(resnet, depth=18, width_multiplier=0.25)


def assemble(network: Callable[..., Any] | None, shapes: Mapping[str, Shape], outputs: Sequence[Output]) -> keras.Model:
    """Returns a model from inputs by name to float32 outputs by name.

    Images of the same size are stacked as channels, and each size gets its own network. The head of a mask or image
    output reads the feature maps of its size. The other heads read the features of all networks, concatenated with all
    scalar and vector inputs.
    """
    inputs = {name: keras.Input(shape, name=name) for name, shape in shapes.items()}
    images, features, maps = collections.defaultdict(list), [], {}
    for name, tensor in inputs.items():
        if len(shapes[name]) > 2:
            images[shapes[name][:-1]].append(tensor)
        elif len(shapes[name]) < 2:
            features.append(keras.layers.Flatten(dtype="float32", name=f"row_{identifier(name)}")(tensor))
        else:
            raise UsageError(f"/feature/{name} has shape {list(shapes[name])}. An image needs an axis for channels.")
    for output in outputs:
        if output.space and output.space not in images:
            raise UsageError(
                f"/label/{output.name} has the size {list(output.space)}, which no input has. Resample it, or give "
                "task.medical.model a model of your own."
            )
    if network and not images:
        raise UsageError("task.medical.network has no effect: none of the inputs is an image.")

    has_rows = not all(output.space for output in outputs)
    for place, (space, tensors) in enumerate(images.items()):
        dense = any(output.space == space for output in outputs)
        if not (dense or has_rows):
            raise _unused([name for name in shapes if shapes[name][:-1] == space])
        stacked = joined(tensors, f"stack{place}")
        built = (network or (_SMALL_UNET if dense else _SMALL_RESNET))(stacked.shape[1:])
        built.name = f"{built.name}{place}"
        row, own = _ends(built(stacked), f"pooled{place}")
        if dense and (own is None or own.shape[1:-1] != space):
            raise UsageError(
                f"task.medical.network: {network!r} gives no maps of the size {list(space)}, which "
                f"{next(output for output in outputs if output.space == space)} needs. @model.unet does."
            )
        features.append(row)
        maps[space] = own
    if not has_rows and (numbers := [name for name in shapes if len(shapes[name]) < 2]):
        raise _unused(numbers)

    row = joined(features, "joined_features", dtype="float32")
    heads = {
        output.name: keras.layers.Dense(output.width, dtype="float32", name=f"head{place}_{identifier(output.name)}")(
            maps[output.space] if output.space else row
        )
        for place, output in enumerate(outputs)
    }
    return keras.Model(inputs, heads, name="medical")


def _unused(names: Sequence[str]) -> UsageError:
    return UsageError(
        f"No output would read /feature/{names[0]}: masks and images are made from the inputs of their own size. "
        "Give task.medical.model a model of your own."
    )


def _ends(result: Any, name: str) -> tuple[keras.KerasTensor, keras.KerasTensor | None]:
    """Returns a network's features, and its maps if it has any."""
    if isinstance(result, keras.KerasTensor):
        result = {"features" if len(result.shape) == 2 else "maps": result}
    if not isinstance(result, dict) or not {"features", "maps"} & set(result):
        raise UsageError("task.medical.network must give features [batch, width], maps, or a dict with those keys.")
    return result["features"] if "features" in result else averaged(result["maps"], name), result.get("maps")
