"""The post-activation ResNet (He et al., 2016), in the variant that SimCLR uses."""

from collections.abc import Sequence
from typing import Annotated, Literal

import keras

from expkit.errors import UsageError
from expkit.models.layers import (
    Dropout,
    activated,
    averaged,
    batch_norm,
    convolve,
    dropped_path,
    pooling,
    ranked,
    spatial_input,
)
from expkit.parameters import Fraction, Range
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
    sk_ratio: Fraction = 0.0,
    se_ratio: Fraction = 0.0,
    drop_path: Dropout = 0.0,
) -> keras.Model:
    """ResNet-18 to ResNet-200 for images or volumes, ending in global average pooling.

    Layers with weights are named `stem_...` and `group1_...` to `group4_...`. The endpoints `initial_conv`,
    `initial_max_pool`, `block_group1` to `block_group4` and `final_avg_pool` are layers without weights.

    Args:
        width_multiplier: Scales the width of the stem and the four groups' base widths of 64, 128, 256 and 512.
        stem: "large" is a 7×7 convolution and max pooling, each of stride 2. "small" is a 3×3 convolution that keeps
            the resolution. "auto" chooses "small" if no side is over 32 pixels.
        sk_ratio: Above 0, bottleneck blocks have selective kernels, whose hidden width is this fraction of the block's
            base width. SimCLRv2 uses 0.0625. It also selects ResNet-D: three 3×3 convolutions as the large stem, and
            average pooling in projection shortcuts.
        se_ratio: Above 0, each block ends in squeeze-and-excitation, whose hidden width is this fraction of the
            block's base width.
        drop_path: Stochastic depth: the probability that an example skips the last block in training. It rises
            linearly from 0 in the first block.
    """
    if sk_ratio and depth < 50:
        raise UsageError(f"model.resnet.sk_ratio needs bottleneck blocks, so a depth of 50 or more, and not {depth}.")
    image = spatial_input(input_shape, "model.resnet")
    if stem == "auto":
        stem = "small" if all(side is not None and side <= 32 for side in input_shape[:-1]) else "large"
    x = _stem(image, round(64 * width_multiplier), small=stem == "small", deep=sk_ratio > 0)
    total = sum(_BLOCKS_PER_GROUP[depth])
    drop_rates = (drop_path * earlier / (total - 1) for earlier in range(total))
    for group, blocks in enumerate(_BLOCKS_PER_GROUP[depth], start=1):
        width = round(32 * 2**group * width_multiplier)
        widths = (width, width, 4 * width) if depth >= 50 else (width, width)
        for block in range(1, blocks + 1):
            stride = 2 if block == 1 and group > 1 else 1
            name = f"group{group}_block{block}"
            x = residual_block(x, widths, stride, block == 1, name, sk_ratio, se_ratio, next(drop_rates))
        x = keras.layers.Identity(name=f"block_group{group}")(x)
    return keras.Model(image, averaged(x, "final_avg_pool"), name="resnet")


def _stem(x: keras.KerasTensor, width: int, *, small: bool, deep: bool) -> keras.KerasTensor:
    size, stride = (3, 1) if small or deep else (7, 2)
    for index in (1, 2) if deep and not small else ():
        x = convolve(x, max(1, width // 2), 3, 2 if index == 1 else 1, f"stem_early{index}_conv")
        x = activated(x, f"stem_early{index}")
    x = keras.layers.Identity(name="initial_conv")(convolve(x, width, size, stride, "stem_conv"))
    x = activated(x, "stem")
    if not small:
        x = pooling("Max", x, 3, 2, "same", "stem_pool")
    return keras.layers.Identity(name="initial_max_pool")(x)


def residual_block(
    x: keras.KerasTensor,
    widths: Sequence[int],
    stride: int,
    project: bool,
    name: str,
    sk_ratio: float = 0.0,
    se_ratio: float = 0.0,
    drop_path: float = 0.0,
) -> keras.KerasTensor:
    """Applies a basic block if there are two `widths`, or a bottleneck block if there are three.

    With `project`, the shortcut is a 1×1 convolution with batch normalisation instead of the identity. `resnet`
    describes the last three arguments.
    """
    sizes_and_strides = [(1, 1), (3, stride), (1, 1)] if len(widths) == 3 else [(3, stride), (3, 1)]
    plan = [(width, *rest) for width, rest in zip(widths, sizes_and_strides, strict=True)]
    shortcut = x
    if project:
        shortcut = _pooled(x, stride, f"{name}_shortcut_pool") if sk_ratio else x
        shortcut = convolve(shortcut, plan[-1][0], 1, 1 if sk_ratio else stride, f"{name}_shortcut_conv")
        shortcut = batch_norm(f"{name}_shortcut_bn")(shortcut)
    for index, convolution in enumerate(plan, start=1):
        if sk_ratio and index == 2:
            x = selective_kernel(x, widths[1], stride, sk_ratio, f"{name}_sk")
            continue
        last = index == len(plan)
        x = convolve(x, *convolution, f"{name}_conv{index}")
        # With the last scale initialised to zero, the block starts out equal to its shortcut (Goyal et al., 2017).
        x = batch_norm(f"{name}_bn{index}", gamma_initializer="zeros" if last else "ones")(x)
        if last:
            if se_ratio:
                x = squeeze_and_excite(x, max(1, int(widths[0] * se_ratio)), f"{name}_se")
            x = keras.layers.Add(name=f"{name}_add")([dropped_path(x, drop_path, f"{name}_drop"), shortcut])
        x = keras.layers.ReLU(name=f"{name}_relu{index}")(x)
    return x


def _pooled(x: keras.KerasTensor, stride: int, name: str) -> keras.KerasTensor:
    """ResNet-D's 2×2 average. With a stride, the original pads with zeros that count towards the mean."""
    if stride > 1:
        x = ranked("ZeroPadding", x)(((0, 1),) * (len(x.shape) - 2), name=f"{name}_pad")(x)
    return pooling("Average", x, 2, stride, "valid" if stride > 1 else "same", name)


def selective_kernel(x: keras.KerasTensor, width: int, stride: int, ratio: float, name: str) -> keras.KerasTensor:
    """Applies two 3×3 convolutions with batch normalisation and ReLU, and mixes them (Li et al., 2019)."""
    x = activated(convolve(x, 2 * width, 3, stride, f"{name}_conv"), name)
    streams = keras.ops.split(x, 2, axis=-1)
    mean = _mean(keras.layers.Add(name=f"{name}_sum")(streams), name)
    squeezed = activated(convolve(mean, max(int(width * ratio), 32), 1, 1, f"{name}_reduce"), f"{name}_reduce")
    first, second = keras.ops.split(convolve(squeezed, 2 * width, 1, 1, f"{name}_expand"), 2, axis=-1)
    share = keras.ops.sigmoid(first - second)  # The softmax over two streams.
    return share * streams[0] + (1 - share) * streams[1]


def squeeze_and_excite(x: keras.KerasTensor, hidden_width: int, name: str) -> keras.KerasTensor:
    """Multiplies each channel by a gate (Hu et al., 2018)."""
    gate = _mean(x, name)
    for part, width, activation in (("reduce", hidden_width, "relu"), ("expand", x.shape[-1], "sigmoid")):
        start = keras.initializers.VarianceScaling()
        gate = keras.layers.Dense(width, activation, kernel_initializer=start, name=f"{name}_{part}")(gate)
    return keras.layers.Multiply(name=f"{name}_gate")([x, gate])


def _mean(x: keras.KerasTensor, name: str) -> keras.KerasTensor:
    return ranked("GlobalAveragePooling", x)(keepdims=True, name=f"{name}_mean")(x)
