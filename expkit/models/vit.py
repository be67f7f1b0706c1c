"""The vision transformer (Dosovitskiy et al., 2021)."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import keras

from expkit.errors import UsageError
from expkit.models.layers import Dropout, dropped_path, image_input
from expkit.models.tokens import Attend, LayerScale, Tokens, small_normal
from expkit.parameters import PositiveFloat, PositiveInt
from expkit.registry import register

Pooling = Literal["class", "mean", "both"]


@dataclasses.dataclass(frozen=True)
class Architecture:
    """`grid` is the (rows, columns) of patches for which the position embedding is stored."""

    patch_size: int
    width: int
    depth: int
    heads: int
    hidden_width: int
    grid: Sequence[int]
    layer_scale: float | None = None
    attention_bias: bool = True
    epsilon: float = 1e-6


@register("model")
def vit(
    input_shape: Sequence[int | None],
    /,
    patch_size: PositiveInt = 16,
    width: PositiveInt = 384,
    depth: PositiveInt = 12,
    heads: PositiveInt = 6,
    mlp_ratio: PositiveFloat = 4.0,
    layer_scale: PositiveFloat | None = None,
    drop_path: Dropout = 0.0,
    features: Pooling = "class",
) -> keras.Model:
    """A vision transformer with a class token and learnt positions. The defaults are ViT-S/16.

    Layers with weights are named `stem_...`, `block1_...` and so on, and `final_norm`.

    Args:
        patch_size: The side of a patch in pixels. An image is padded to whole patches.
        width: The width of a token.
        depth: The number of blocks.
        heads: The number of attention heads, among which the width is divided.
        mlp_ratio: The hidden width of each block's MLP, as a multiple of `width`.
        layer_scale: The initial value of a learnt factor on each branch, or None for no such factor.
        drop_path: Stochastic depth: the probability that an example skips a branch of the last block in training. It
            rises linearly from 0 in the first block.
        features: The output: the class token, the mean of the patches' tokens, or both side by side.
    """
    image = image_input(input_shape, "model.vit")
    if None in input_shape:
        raise UsageError("model.vit needs images of one size. Set the task's image_size.")
    if width % heads:
        raise UsageError(f"model.vit.width ({width}) must be a multiple of heads ({heads}).")
    grid = [math.ceil(side / patch_size) for side in image.shape[1:3]]
    architecture = Architecture(patch_size, width, depth, heads, math.ceil(mlp_ratio * width), grid, layer_scale)
    centred = keras.layers.Rescaling(2.0, -1.0, name="input_scaling")(image)
    return keras.Model(image, transformer(centred, architecture, drop_path, features), name="vit")


def transformer(
    x: keras.KerasTensor, architecture: Architecture, drop_path: float, features: Pooling
) -> keras.KerasTensor:
    """Applies a new transformer to normalised images, and returns float32 features [batch, width or 2 × width]."""
    size, depth = architecture.patch_size, architecture.depth
    x = keras.layers.Conv2D(
        architecture.width, size, size, "same", kernel_initializer=small_normal(), name="stem_conv"
    )(x)
    x = Tokens(architecture.grid, name="stem_tokens")(x)
    for block in range(1, depth + 1):
        x = _block(x, architecture, drop_path * (block - 1) / (depth - 1) if depth > 1 else drop_path, f"block{block}")
    x = keras.layers.LayerNormalization(epsilon=architecture.epsilon, dtype="float32", name="final_norm")(x)
    # The layers are float32, or they would round the features under mixed precision.
    token = keras.ops.take(x, 0, axis=1)
    patches = keras.layers.Cropping1D((1, 0), dtype="float32", name="patch_tokens")(x)
    mean = keras.layers.GlobalAveragePooling1D(dtype="float32", name="patch_mean")(patches)
    if features == "both":
        return keras.layers.Concatenate(dtype="float32", name="features")([token, mean])
    return keras.layers.Identity(dtype="float32", name="features")(token if features == "class" else mean)


def _block(x: keras.KerasTensor, architecture: Architecture, drop_path: float, name: str) -> keras.KerasTensor:
    def dense(y: keras.KerasTensor, width: int, part: str, **options: object) -> keras.KerasTensor:
        return keras.layers.Dense(width, kernel_initializer=small_normal(), name=f"{name}_{part}", **options)(y)

    def normalised(y: keras.KerasTensor, index: int) -> keras.KerasTensor:
        return keras.layers.LayerNormalization(epsilon=architecture.epsilon, name=f"{name}_norm{index}")(y)

    def added(y: keras.KerasTensor, branch: keras.KerasTensor, index: int) -> keras.KerasTensor:
        if architecture.layer_scale is not None:
            branch = LayerScale(architecture.layer_scale, name=f"{name}_scale{index}")(branch)
        return keras.layers.Add(name=f"{name}_add{index}")([y, dropped_path(branch, drop_path, f"{name}_drop{index}")])

    width = architecture.width
    attention = dense(normalised(x, 1), 3 * width, "qkv", use_bias=architecture.attention_bias)
    attention = Attend(architecture.heads, name=f"{name}_attend")(attention)
    x = added(x, dense(attention, width, "attention_output"), 1)
    hidden = dense(normalised(x, 2), architecture.hidden_width, "mlp_hidden", activation="gelu")
    return added(x, dense(hidden, width, "mlp_output"), 2)
