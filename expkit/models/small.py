"""Encoders small enough to train on a CPU."""

from collections.abc import Sequence
from typing import Literal

import keras

from expkit.errors import UsageError
from expkit.models.layers import activated, convolve, image_input
from expkit.parameters import PositiveInt
from expkit.registry import register


@register("model")
def convnet(
    input_shape: Sequence[int | None],
    /,
    widths: Sequence[PositiveInt] = (32, 64, 128),
    strides: Sequence[PositiveInt] = (1, 2, 2),
    pooling: Literal["average", "flatten"] = "average",
) -> keras.Model:
    """A stack of 3×3 convolutions, each with batch normalisation and ReLU.

    Args:
        widths: The channels of each convolution.
        strides: The stride of each convolution.
        pooling: "average" gives one feature per channel; "flatten" keeps one per channel and position.
    """
    if not widths or len(widths) != len(strides):
        raise UsageError(
            "model.convnet.widths and model.convnet.strides need one value for each of at least one layer, "
            f"and have {len(widths)} and {len(strides)}."
        )
    x = image = image_input(input_shape, "model.convnet")
    if pooling == "flatten" and None in input_shape:
        raise UsageError("model.convnet.pooling = 'flatten' needs images of one size.")
    for index, (width, stride) in enumerate(zip(widths, strides, strict=True), start=1):
        x = activated(convolve(x, width, 3, stride, f"block{index}_conv"), f"block{index}")
    pool = keras.layers.GlobalAveragePooling2D if pooling == "average" else keras.layers.Flatten
    return keras.Model(image, pool(dtype="float32", name="features")(x), name="convnet")


@register("model")
def mlp(input_shape: Sequence[int | None], /, widths: Sequence[PositiveInt] = (256, 128)) -> keras.Model:
    """Dense layers with ReLU on the flattened input, which may have any rank.

    Args:
        widths: The number of units in each dense layer.
    """
    if None in input_shape:
        raise UsageError(f"model.mlp needs inputs of one size, and the data has {list(input_shape)}.")
    inputs = keras.Input(tuple(input_shape), name="image")
    x = keras.layers.Flatten(name="flatten")(inputs)
    for index, width in enumerate(widths, start=1):
        x = keras.layers.Dense(width, activation="relu", name=f"block{index}_dense")(x)
    return keras.Model(inputs, keras.layers.Identity(dtype="float32", name="features")(x), name="mlp")
