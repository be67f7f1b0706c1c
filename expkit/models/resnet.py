"""The post-activation ResNet (He et al., 2016), in the variant that SimCLR uses."""

from collections.abc import Sequence
from typing import Annotated, Literal

import keras

from expkit.models.layers import batch_norm, convolve
from expkit.models.spatial import averaged, pooling, spatial_input
from expkit.parameters import Range
from expkit.registry import register

ENDPOINTS = ("initial_conv", "initial_max_pool", *(f"block_group{group}" for group in (1, 2, 3, 4)), "final_avg_pool")

_BLOCKS_PER_GROUP = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}


@register("model")
def resnet(
    input_shape: Sequence[int | None],
    /,
    depth: Literal[18, 34, 50, 101, 152, 200] = 50,
    width_multiplier: Annotated[float, Range(at_least=1 / 64)] = 1.0,
    stem: Literal["auto", "small", "large"] = "auto",
) -> keras.Model:
    """ResNet-18 to ResNet-200 for images or volumes, ending in global average pooling.

    Layers with weights are named `stem_...` and `group1_...` to `group4_...`. The endpoints `initial_conv`,
    `initial_max_pool`, `block_group1` to `block_group4` and `final_avg_pool` are layers without weights.

    Args:
        width_multiplier: Scales the width of the stem and the four groups' base widths of 64, 128, 256 and 512.
        stem: "large" is a 7×7 convolution and max pooling, each of stride 2. "small" is a 3×3 convolution that keeps
            the resolution. "auto" chooses "small" if no side is over 32 pixels.
    """
    image = spatial_input(input_shape, "model.resnet")
    if stem == "auto":
        stem = "small" if all(side is not None and side <= 32 for side in input_shape[:-1]) else "large"
    x = _stem(image, round(64 * width_multiplier), small=stem == "small")
    for group, blocks in enumerate(_BLOCKS_PER_GROUP[depth], start=1):
        width = round(32 * 2**group * width_multiplier)
        widths = (width, width, 4 * width) if depth >= 50 else (width, width)
        for block in range(1, blocks + 1):
            stride = 2 if block == 1 and group > 1 else 1
            x = residual_block(x, widths, stride, project=block == 1, name=f"group{group}_block{block}")
        x = keras.layers.Identity(name=f"block_group{group}")(x)
    return keras.Model(image, averaged(x, "final_avg_pool"), name="resnet")


def _stem(x: keras.KerasTensor, width: int, *, small: bool) -> keras.KerasTensor:
    size, stride = (3, 1) if small else (7, 2)
    x = keras.layers.Identity(name="initial_conv")(convolve(x, width, size, stride, "stem_conv"))
    x = keras.layers.ReLU(name="stem_relu")(batch_norm("stem_bn")(x))
    if not small:
        x = pooling("Max", x, 3, 2, "same", "stem_pool")
    return keras.layers.Identity(name="initial_max_pool")(x)


def residual_block(
    x: keras.KerasTensor, widths: Sequence[int], stride: int, project: bool, name: str
) -> keras.KerasTensor:
    """Applies a basic block if there are two `widths`, or a bottleneck block if there are three.

    With `project`, the shortcut is a 1×1 convolution with batch normalisation instead of the identity.
    """
    sizes_and_strides = [(1, 1), (3, stride), (1, 1)] if len(widths) == 3 else [(3, stride), (3, 1)]
    plan = [(width, *rest) for width, rest in zip(widths, sizes_and_strides, strict=True)]
    shortcut = x
    if project:
        shortcut = batch_norm(f"{name}_shortcut_bn")(convolve(x, plan[-1][0], 1, stride, f"{name}_shortcut_conv"))
    for index, convolution in enumerate(plan, start=1):
        last = index == len(plan)
        x = convolve(x, *convolution, f"{name}_conv{index}")
        # With the last scale initialised to zero, the block starts out equal to its shortcut (Goyal et al., 2017).
        x = batch_norm(f"{name}_bn{index}", gamma_initializer="zeros" if last else "ones")(x)
        if last:
            x = keras.layers.Add(name=f"{name}_add")([x, shortcut])
        x = keras.layers.ReLU(name=f"{name}_relu{index}")(x)
    return x
