"""The layers that encoders and heads share, with the settings of google-research/simclr."""

from collections.abc import Sequence
from typing import Any

import keras

from expkit.errors import UsageError
from expkit.models.spatial import ranked
from expkit.runtime import onednn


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
