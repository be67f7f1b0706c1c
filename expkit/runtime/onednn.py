"""Works around a bug in TensorFlow's oneDNN kernels.

For a strided convolution of size 1 on few channels, they give a wrong gradient of the kernel, or write past their
buffers. With TensorFlow 2.22 and AVX2 that happens below 8 channels, the width of a vector; AVX-512's is 16.
"""

import functools
from collections.abc import Sequence
from typing import Any

import keras

_SAFE_CHANNELS = 16
_CONVOLUTIONS = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)


def is_at_fault(kernel_shape: Sequence[int], strides: Sequence[int]) -> bool:
    *window, channels, _ = kernel_shape
    return max(window) == 1 and max(strides) > 1 and channels < _SAFE_CHANNELS


def mend(layer: keras.Layer) -> None:
    """Makes a built layer that the bug affects subsample its input first. It computes the same function."""
    if type(layer) in _CONVOLUTIONS and layer.built and is_at_fault(layer.kernel.shape, layer.strides):
        layer.convolution_op = functools.partial(_subsampled, layer.strides, layer.data_format)


def _subsampled(strides: Sequence[int], data_format: str, inputs: Any, kernel: Any) -> Any:
    space = [slice(None, None, stride) for stride in strides]
    picked = inputs[:, *space] if data_format == "channels_last" else inputs[:, :, *space]
    return keras.ops.conv(picked, kernel, data_format=data_format)
