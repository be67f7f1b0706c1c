"""The layers that networks share, for images and volumes alike.

`batch_norm` and `convolve` have the settings of google-research/simclr. `conv` and `pool` do not downsample an axis
that would become shorter than 2.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import keras

from expkit.errors import UsageError
from expkit.parameters import Range
from expkit.runtime import onednn

Dropout = Annotated[float, Range(at_least=0, below=1)]
WidthMultiplier = Annotated[float, Range(at_least=1 / 32)]

_SHORTEST = 2


def image_input(input_shape: Sequence[int | None], selector: str) -> keras.KerasTensor:
    """Returns a `keras.Input` for 2D images. Any other shape raises a `UsageError` that names `selector`."""
    if len(input_shape) != 3 or input_shape[-1] is None:
        raise UsageError(f"{selector} needs images [height, width, channels], and the data has {list(input_shape)}.")
    return keras.Input(tuple(input_shape), name="image")


def batch_norm(name: str, **settings: Any) -> keras.layers.BatchNormalization:
    """Returns batch normalisation with momentum 0.9. `Experiment` can change that, and how it spans replicas."""
    return keras.layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=name, **settings)


def activated(x: keras.KerasTensor, name: str, **settings: Any) -> keras.KerasTensor:
    """Applies batch normalisation with these settings, and then a ReLU."""
    return keras.layers.ReLU(name=f"{name}_relu")(batch_norm(f"{name}_bn", **settings)(x))


def convolve(x: keras.KerasTensor, width: int, size: int, stride: int, name: str) -> keras.KerasTensor:
    """Applies a bias-free convolution of odd `size`, padded equally on all sides."""
    # With a stride, Keras's "same" pads unevenly, by an amount that depends on the size of the input.
    if stride > 1 and size > 1:
        x = ranked("ZeroPadding", x)(size // 2, name=f"{name}_pad")(x)
    layer = ranked("Conv", x)(
        width,
        size,
        stride,
        padding="valid" if stride > 1 else "same",
        use_bias=False,
        kernel_initializer=keras.initializers.VarianceScaling(),
        name=name,
    )
    x = layer(x)
    onednn.mend(layer)
    return x


def spatial_input(input_shape: Sequence[int | None], selector: str, *, fixed: bool = False) -> keras.KerasTensor:
    """Returns a `keras.Input` for images or volumes. With `fixed`, every dimension must be known.

    Any other shape raises a `UsageError` that names `selector`.
    """
    if len(input_shape) not in (3, 4) or input_shape[-1] is None or (fixed and None in input_shape):
        raise UsageError(
            f"{selector} needs images [height, width, channels] or volumes [x, y, z, channels]"
            f"{' of one size' if fixed else ''}, and the data has {list(input_shape)}."
        )
    return keras.Input(tuple(input_shape), name="image")


def ranked(kind: str, x: keras.KerasTensor) -> Any:
    """Returns the Keras layer class for the rank of `x`, such as Conv2D or Conv3D for 'Conv'."""
    return getattr(keras.layers, f"{kind}{len(x.shape) - 2}D")


def conv(
    x: keras.KerasTensor,
    width: int,
    size: int | Sequence[int],
    name: str,
    *,
    stride: int = 1,
    padded: bool = True,
    bias: bool = False,
) -> keras.KerasTensor:
    """Applies a convolution. If it is strided or unpadded, `size` must be a single odd integer."""
    settings = {"use_bias": bias, "kernel_initializer": "he_normal", "name": name}
    if padded and stride == 1:
        return ranked("Conv", x)(width, size, padding="same", **settings)(x)
    assert isinstance(size, int)
    shrinks = _shrinks(x, size, stride, padded)
    if any(margins := tuple(size // 2 if padded or not shrink else 0 for shrink in shrinks)):
        x = ranked("ZeroPadding", x)(margins, name=f"{name}_pad")(x)
    return ranked("Conv", x)(width, size, tuple(stride if shrink else 1 for shrink in shrinks), **settings)(x)


def pool(
    x: keras.KerasTensor, size: int, stride: int, name: str, *, kind: str = "Max", padded: bool = False
) -> keras.KerasTensor:
    """Applies pooling. The output has the spatial shape that `conv` gives for the same size, stride and padding."""
    shrinks = _shrinks(x, size, stride, padded)
    if not any(shrinks):
        return x
    sizes, strides = (tuple(value if shrink else 1 for shrink in shrinks) for value in (size, stride))
    return pooling(kind, x, sizes, strides, "same" if padded else "valid", name)


def pooling(
    kind: str, x: keras.KerasTensor, size: int | Sequence[int], stride: int | Sequence[int], padding: str, name: str
) -> keras.KerasTensor:
    """Applies 'Max' or 'Average' pooling. Unlike `pool`, it makes no exception for short axes."""
    # TensorFlow cannot pool float16 volumes on a CPU. The next layer casts back.
    dtype = "float32" if len(x.shape) == 5 else None
    return ranked(f"{kind}Pooling", x)(size, stride, padding, dtype=dtype, name=name)(x)


def dropped(x: keras.KerasTensor, rate: float, name: str) -> keras.KerasTensor:
    return keras.layers.Dropout(rate, name=name)(x) if rate else x


def dropped_path(branch: keras.KerasTensor, rate: float, name: str) -> keras.KerasTensor:
    """Stochastic depth (Huang et al., 2016): drops a residual branch for whole examples, and scales up the others."""
    whole_examples = (None, *[1] * (len(branch.shape) - 1))
    return keras.layers.Dropout(rate, whole_examples, name=name)(branch) if rate else branch


def averaged(x: keras.KerasTensor, name: str = "features") -> keras.KerasTensor:
    """Applies global average pooling in float32."""
    return ranked("GlobalAveragePooling", x)(dtype="float32", name=name)(x)


def _shrinks(x: keras.KerasTensor, size: int, stride: int, padded: bool) -> list[bool]:
    return [side is None or (side - (1 if padded else size)) // stride + 1 >= _SHORTEST for side in x.shape[1:-1]]
