"""The U-Net of Ronneberger et al. (2015), and a 3D one that follows a plan, like nnU-Net (Isensee et al., 2021)."""

from collections.abc import Sequence
from typing import Literal

import keras

from expkit.models.layers import Dropout, averaged, batch_norm, conv, dropped, pool, ranked, spatial_input
from expkit.parameters import PositiveInt
from expkit.registry import register


@register("model")
def unet(
    input_shape: Sequence[int | None],
    /,
    depth: PositiveInt = 5,
    width: PositiveInt = 64,
    normalize: bool = True,
    dropout: Dropout = 0.0,
) -> keras.Model:
    """A U-Net for images or volumes, with the outputs `maps` and `features`.

    `maps` has the input's spatial size. `features` is the global average of the lowest-resolution level.

    Args:
        depth: The number of resolution levels. Each has two convolutions of size 3.
        width: The number of channels at full resolution. It doubles at each lower level.
        normalize: Whether to apply batch normalisation after each convolution.
        dropout: The dropout rate after each level of the encoder.
    """
    x = image = spatial_input(input_shape, "model.unet", fixed=True)

    def unit(x: keras.KerasTensor, level: int, size: int, name: str) -> keras.KerasTensor:
        x = conv(x, width * 2 ** (level - 1), size, f"{name}_conv", bias=not normalize)
        return keras.layers.ReLU(name=f"{name}_relu")(batch_norm(f"{name}_bn")(x) if normalize else x)

    skips = {}
    for level in range(1, depth + 1):
        if level > 1:
            x = pool(x, 2, 2, f"down{level}_pool", padded=True)
        x = unit(unit(x, level, 3, f"down{level}_1"), level, 3, f"down{level}_2")
        x = skips[level] = dropped(x, dropout, f"down{level}_dropout")
    features = averaged(x)
    for level in range(depth - 1, 0, -1):
        x = unit(_enlarged(x, skips[level].shape[1:-1], f"up{level}"), level, 2, f"up{level}_0")
        x = keras.layers.Concatenate(name=f"up{level}_join")([skips[level], x])
        x = unit(unit(x, level, 3, f"up{level}_1"), level, 3, f"up{level}_2")
    return keras.Model(image, {"features": features, "maps": x}, name="unet")


def _enlarged(x: keras.KerasTensor, sides: Sequence[int], name: str) -> keras.KerasTensor:
    """Upsamples `x` to `sides`, and crops the padding that pooling added at the end of each odd side."""
    factors = tuple(1 if own == side else 2 for own, side in zip(x.shape[1:-1], sides, strict=True))
    if 2 in factors:
        x = ranked("UpSampling", x)(factors, name=f"{name}_enlarge")(x)
    excess = tuple((0, own - side) for own, side in zip(x.shape[1:-1], sides, strict=True))
    return ranked("Cropping", x)(excess, name=f"{name}_crop")(x) if x.shape[1:-1] != tuple(sides) else x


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
