"""Layers that weigh a ResNet's channels by their mean over the image, as google-research/simclr builds them."""

import keras

from expkit.models.layers import activated, convolve
from expkit.models.spatial import ranked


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
