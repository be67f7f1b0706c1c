"""A 3D U-Net whose strides and kernels follow a plan, in the manner of nnU-Net (Isensee et al., 2021)."""

from collections.abc import Sequence
from typing import Literal

import keras

from expkit.models.layers import batch_norm
from expkit.parameters import PositiveInt
from expkit.registry import register


@register("model")
def planned_unet(
    input_shape: Sequence[int],
    strides: Sequence[Sequence[int]],
    kernels: Sequence[Sequence[int]],
    /,
    width: PositiveInt = 16,
    most_width: PositiveInt = 320,
    normalization: Literal["instance", "batch"] = "instance",
) -> keras.Model:
    """The network of `task.segment`, which gives it each level's strides and kernel sizes. It returns feature maps.

    Each level has two convolutions. The encoder shrinks by strides, and the decoder grows by transposed convolutions.

    Args:
        width: The number of channels at full resolution. It doubles at each lower level. nnU-Net has 32.
        most_width: The number of channels at which the doubling stops.
        normalization: What follows each convolution. Instance normalisation does not depend on the other patches of a
            batch, of which there are few.
    """
    widths = [min(width * 2**level, most_width) for level in range(len(strides))]

    def unit(x: keras.KerasTensor, level: int, stride: Sequence[int], name: str) -> keras.KerasTensor:
        settings = {"padding": "same", "use_bias": False, "kernel_initializer": "he_normal", "name": f"{name}_conv"}
        x = keras.layers.Conv3D(widths[level], tuple(kernels[level]), tuple(stride), **settings)(x)
        if normalization == "batch":
            x = batch_norm(f"{name}_norm")(x)
        else:
            x = keras.layers.GroupNormalization(-1, epsilon=1e-5, name=f"{name}_norm")(x)
        return keras.layers.LeakyReLU(0.01, name=f"{name}_relu")(x)

    x = image = keras.Input(tuple(input_shape), name="image")
    skips = []
    for level, stride in enumerate(strides):
        x = unit(unit(x, level, stride, f"down{level + 1}_1"), level, (1, 1, 1), f"down{level + 1}_2")
        skips.append(x)
    for level in reversed(range(len(strides) - 1)):
        name, stride = f"up{level + 1}", tuple(strides[level + 1])
        x = keras.layers.Conv3DTranspose(widths[level], stride, stride, name=f"{name}_enlarge")(x)
        x = keras.layers.Concatenate(name=f"{name}_join")([skips[level], x])
        x = unit(unit(x, level, (1, 1, 1), f"{name}_1"), level, (1, 1, 1), f"{name}_2")
    return keras.Model(image, x, name="planned_unet")
