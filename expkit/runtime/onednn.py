"""Works around two bugs in TensorFlow's oneDNN kernels.

For a strided convolution of size 1 on few channels, they give a wrong gradient of the kernel, or write past their
buffers. With TensorFlow 2.22 and AVX2 that happens below 8 channels, the width of a vector; AVX-512's is 16.

For a `Conv2D` of a single image, TensorFlow asks for a layout of the kernel that only oneDNN's reference code takes.
That is up to a thousand times slower.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from expkit.runtime import internals
from expkit.runtime.tracing import op_by_op_on_cpu

_SAFE_CHANNELS = 16
_CONVOLUTIONS = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)

_is_exporting = False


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


def convolve_single_images_as_volumes() -> None:
    """Applies until the run ends, wherever the batch is known to hold one image. Only the rounding differs."""
    internals.replace_conv2d(lambda original: functools.partial(_conv2d, original))


def mend_for_good(layer: keras.Layer) -> None:
    """Avoids both bugs in a layer that outlives the run: the second only in eager calls, and so never in an export."""
    mend(layer)
    if type(layer) is keras.layers.Conv2D and layer.data_format == "channels_last" and layer.groups == 1:
        layer.convolution_op = functools.partial(_eager_as_volume, layer, layer.convolution_op)


def _eager_as_volume(layer: keras.layers.Conv2D, original: Callable[..., Any], inputs: Any, kernel: Any) -> Any:
    given = {"input": inputs, "filter": kernel, "strides": [1, *layer.strides, 1], "padding": layer.padding.upper()}
    is_sound = not is_at_fault(kernel.shape, layer.strides)
    if is_sound and tf.executing_eagerly() and _is_slow_single_image(given | {"dilations": layer.dilation_rate}):
        return _as_volume(given)
    return original(inputs, kernel)


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """Keeps `Conv2D` in what is traced within the block, since other runtimes have less support for `Conv3D`."""
    global _is_exporting
    before, _is_exporting = _is_exporting, True
    try:
        yield
    finally:
        _is_exporting = before


def _conv2d(original: Callable[..., tf.Tensor], *arguments: Any, **keywords: Any) -> tf.Tensor:
    given = dict(zip(("input", "filter", "strides", "padding"), arguments, strict=False)) | keywords
    return _as_volume(given) if _is_slow_single_image(given) and not _is_exporting else original(*arguments, **keywords)


def _as_volume(given: dict[str, Any]) -> tf.Tensor:
    volume, kernel = (tf.expand_dims(given[name], 0) for name in ("input", "filter"))
    return tf.squeeze(tf.nn.conv3d(volume, kernel, [1, *given["strides"]], given["padding"]), [0], given.get("name"))


def _is_slow_single_image(given: dict[str, Any]) -> bool:
    """Whether the arguments of a `Conv2D` are a batch of one in float32, with settings that `Conv3D` has too."""
    images = given["input"]
    return (
        isinstance(images, tf.Tensor)
        and (images.dtype, images.shape.rank) == (tf.float32, 4)
        and images.shape[0] == 1
        and images.shape[3] == tf.convert_to_tensor(given["filter"]).shape[2]
        and tf.compat.as_str(given["padding"]) != "EXPLICIT"
        and tf.compat.as_str(given.get("data_format") or "NHWC") == "NHWC"
        and set(given.get("dilations") or [1]) == {1}
        and internals.uses_onednn()
        and op_by_op_on_cpu()
    )
