"""Stacks of convolutions that end in dense layers, for images and volumes."""

from collections.abc import Sequence
from typing import Literal

import keras

from expkit.models.layers import Dropout, WidthMultiplier, batch_norm, conv, dropped, pool, spatial_input
from expkit.registry import register


@register("model")
def alexnet(
    input_shape: Sequence[int | None], /, width_multiplier: WidthMultiplier = 1.0, dropout: Dropout = 0.0
) -> keras.Model:
    """AlexNet (Krizhevsky et al., 2012) in one tower, without local response normalisation.

    Args:
        width_multiplier: Scales the widths of all convolutions and dense layers.
        dropout: The dropout rate after each dense layer.
    """
    x = image = spatial_input(input_shape, "model.alexnet", fixed=True)
    for index, (width, size) in enumerate(((96, 11), (256, 5), (384, 3), (384, 3), (256, 3)), start=1):
        stride, name = 4 if index == 1 else 1, f"block{index}"
        x = conv(x, round(width * width_multiplier), size, f"{name}_conv", stride=stride, padded=index > 1, bias=True)
        x = keras.layers.ReLU(name=f"{name}_relu")(x)
        if index in (1, 2, 5):
            x = pool(x, 3, 2, f"{name}_pool")
    return keras.Model(image, _dense(x, [round(4096 * width_multiplier)] * 2, dropout), name="alexnet")


@register("model")
def vgg(
    input_shape: Sequence[int | None],
    /,
    depth: Literal[16, 19] = 16,
    width_multiplier: WidthMultiplier = 1.0,
    dropout: Dropout = 0.0,
) -> keras.Model:
    """VGG-16 or VGG-19 (Simonyan and Zisserman, 2015).

    Args:
        width_multiplier: Scales the widths of all convolutions and dense layers.
        dropout: The dropout rate after each dense layer.
    """
    x = image = spatial_input(input_shape, "model.vgg", fixed=True)
    for block, width in enumerate((64, 128, 256, 512, 512), start=1):
        for index in range(1, 1 + (2 if block < 3 else 3 if depth == 16 else 4)):
            x = conv(x, round(width * width_multiplier), 3, f"block{block}_conv{index}", bias=True)
            x = keras.layers.ReLU(name=f"block{block}_relu{index}")(x)
        x = pool(x, 2, 2, f"block{block}_pool")
    return keras.Model(image, _dense(x, [round(4096 * width_multiplier)] * 2, dropout), name="vgg")


@register("model")
def ddsnet(
    input_shape: Sequence[int | None], /, width_multiplier: WidthMultiplier = 1.0, dropout: Dropout = 0.0
) -> keras.Model:
    """PrognosAIs's DDSNet: three blocks, each with two unpadded convolutions of size 5 and pooling, then a dense layer.

    Args:
        width_multiplier: Scales the widths of all convolutions and of the dense layer.
        dropout: The dropout rate after the dense layer.
    """
    x = image = spatial_input(input_shape, "model.ddsnet", fixed=True)
    space = list(range(1, len(input_shape)))
    for block, width in enumerate((32, 64, 64), start=1):
        for index in (1, 2):
            x = conv(x, round(width * width_multiplier), 5, f"block{block}_conv{index}", padded=False)
            x = batch_norm(f"block{block}_bn{index}")(x)
            x = keras.layers.PReLU(shared_axes=space, name=f"block{block}_prelu{index}")(x)
        x = pool(x, 3, 3, f"block{block}_pool")
    return keras.Model(image, _dense(x, [round(1024 * width_multiplier)], dropout), name="ddsnet")


def _dense(x: keras.KerasTensor, widths: Sequence[int], dropout: float) -> keras.KerasTensor:
    x = keras.layers.Flatten(name="flatten")(x)
    for index, width in enumerate(widths, start=1):
        x = keras.layers.Dense(width, "relu", kernel_initializer="he_normal", name=f"dense{index}")(x)
        x = dropped(x, dropout, f"dense{index}_dropout")
    return keras.layers.Identity(dtype="float32", name="features")(x)
