"""The U-Net (Ronneberger et al., 2015), for images and volumes of any size."""

from collections.abc import Sequence

import keras

from expkit.models.layers import batch_norm
from expkit.models.spatial import Dropout, averaged, conv, dropped, pool, ranked, spatial_input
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
