"""Keeps the gradients of float32 convolutions on a CPU within the shapes for which oneDNN has fast code.

With AVX2 it has none for the kernel's gradient if the depth is padded, or if the kernel is dilated, wider than 13 or
larger than the image. It then runs its reference code, which takes hundreds of times as long. The input's gradient is
slow on few channels, since it computes a whole vector of them. The rules here do not ask which CPU this is.
"""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from expkit.runtime import internals, kernel_gradient, onednn
from expkit.runtime.tracing import op_by_op_on_cpu, sides_of

_WIDEST, _WIDEST_DEPTHWISE = 13, 3
_FEW_CHANNELS = 4
_CACHE_LINE, _LARGE_VOLUME = 16, 4096  # In values, and in voxels.

# A convolution, the gradient of its input, which is also the transposed convolution, and the gradient of its kernel.
_DEPTHWISE = ("DepthwiseConv2dNative", "DepthwiseConv2dNativeBackpropInput", "DepthwiseConv2dNativeBackpropFilter")
_IMAGES = ("Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter")
_VOLUMES = ("Conv3D", "Conv3DBackpropInputV2", "Conv3DBackpropFilterV2")
_FAMILIES = {op_type: ops for ops in (_IMAGES, _VOLUMES, _DEPTHWISE) for op_type in ops[:2]}


def use_fast_gradients() -> None:
    """Applies to every convolution, in a layer or not, until the run ends. Only the gradients' rounding differs."""
    for op_type in _FAMILIES:
        internals.replace_gradient(op_type, lambda original: functools.partial(_gradients, original))


def _gradients(original: Callable[..., Any], op: Any, upstream: tf.Tensor) -> Any:
    if not op_by_op_on_cpu():
        return original(op, upstream)
    if op.type == "Conv2D" and kernel_gradient.suits(op):
        return kernel_gradient.gradients(op, upstream)
    ops, kernel = _FAMILIES[op.type], op.inputs[1]
    is_transposed = op.type == ops[1]
    inputs, of_outputs = (upstream, op.inputs[2]) if is_transposed else (op.inputs[0], upstream)
    if not (
        internals.uses_onednn()
        and kernel.dtype == tf.float32
        and kernel.shape.is_fully_defined()
        and op.get_attr("data_format") not in (b"NCHW", b"NCDHW")
    ):
        return original(op, upstream)
    inputs = tf.ensure_shape(inputs, [None] * kernel.shape.rank) if inputs.shape.rank is None else inputs
    convolution = _Convolution.of(ops, op, inputs, kernel)
    of_kernel = convolution.kernel_gradient(inputs, of_outputs)
    if is_transposed:
        return None, of_kernel, convolution.outputs(inputs)
    return convolution.input_gradient(inputs, of_outputs) if internals.needs_gradient(op, 0) else None, of_kernel


@dataclasses.dataclass(frozen=True)
class _Axis:
    """How a kernel moves along one axis. `side` and what follows from it are tensors if the graph leaves it open.

    Attributes:
        size: The kernel's number of entries along the axis, which are called taps.
        before: The number of zeros before the input.
        count: The number of outputs.
    """

    side: Any
    size: int
    stride: int
    dilation: int
    before: Any
    count: Any

    @classmethod
    def padded(cls, side: Any, size: int, stride: int, dilation: int, margins: Sequence[int] | None) -> "_Axis":
        """Margins of None mean 'SAME'."""
        reach = (size - 1) * dilation + 1
        if margins is not None:
            return cls(side, size, stride, dilation, margins[0], (side + sum(margins) - reach) // stride + 1)
        count = (side + stride - 1) // stride
        return cls(side, size, stride, dilation, _not_negative((count - 1) * stride + reach - side) // 2, count)

    def span(self, taps: range) -> tuple[Any, Any]:
        """Returns the start and the end of the inputs that `taps` read. Either can lie in the padding."""
        first, last = (tap * self.dilation - self.before for tap in (taps[0], taps[-1]))
        return first, last + (self.count - 1) * self.stride + 1

    @property
    def live_taps(self) -> range:
        """Leaves out the taps at both ends that only ever read padding, and so have no gradient."""
        if not isinstance(self.side, int):
            return range(self.size)
        spans = (self.span(range(tap, tap + 1)) for tap in range(self.size))
        live = [tap for tap, (start, end) in enumerate(spans) if start < self.side and end > 0]
        return range(live[0], live[-1] + 1) if live else range(self.size)

    def margins(self, taps: range) -> list[Any]:
        """Returns how many zeros `taps` read before and after the input."""
        start, end = self.span(taps)
        return [_not_negative(-start), _not_negative(end - self.side)]


@dataclasses.dataclass(frozen=True)
class _Convolution:
    ops: tuple[str, str, str]
    kernel: tf.Tensor
    axes: list[_Axis]
    settings: dict[str, Any]

    @classmethod
    def of(cls, ops: tuple[str, str, str], op: Any, inputs: tf.Tensor, kernel: tf.Tensor) -> "_Convolution":
        settings = {name: op.get_attr(name) for name in ("strides", "padding")}
        settings["dilations"] = op.get_attr("dilations") or [1] * kernel.shape.rank  # An eager op can have None.
        margins = [0] * 2 * kernel.shape.rank
        if settings["padding"] == b"EXPLICIT":
            margins = settings["explicit_paddings"] = op.get_attr("explicit_paddings")
        axes = []
        for axis, side in enumerate(sides_of(inputs)[1:-1], start=1):
            own = None if settings["padding"] == b"SAME" else margins[2 * axis : 2 * axis + 2]
            steps = settings["strides"][axis], settings["dilations"][axis]
            axes.append(_Axis.padded(side, kernel.shape[axis - 1], *steps, own))
        return cls(ops, kernel, axes, settings)

    def outputs(self, inputs: tf.Tensor) -> tf.Tensor:
        convolve = internals.conv2d if self.ops is _IMAGES else functools.partial(_call, self.ops[0])
        return convolve(inputs, self.kernel, **self.settings)

    def kernel_gradient(self, inputs: tf.Tensor, of_outputs: tf.Tensor) -> tf.Tensor:
        if self._is_large_volume(inputs):
            # oneDNN passes over the whole volume for every few channels, so it gains if those lie close together.
            count = inputs.shape[-1] // _CACHE_LINE
            narrow = dataclasses.replace(self, kernel=self.kernel[..., :_CACHE_LINE, :])
            return tf.concat([narrow.kernel_gradient(part, of_outputs) for part in tf.split(inputs, count, -1)], -2)
        if self._has_fast_kernel_gradient():
            return _call(self.ops[2], inputs, self.kernel.shape, of_outputs, **self.settings)
        live = [axis.live_taps for axis in self.axes]
        margins = [axis.margins(taps) for axis, taps in zip(self.axes, live, strict=True)]
        gradient = self._in_blocks(_padded(inputs, [[0, 0], *margins, [0, 0]]), of_outputs, [])
        dead = [[taps.start, axis.size - taps.stop] for axis, taps in zip(self.axes, live, strict=True)]
        return _padded(gradient, [*dead, [0, 0], [0, 0]])

    @property
    def _widest(self) -> int:
        return _WIDEST_DEPTHWISE if self.ops is _DEPTHWISE else _WIDEST

    def _is_large_volume(self, inputs: tf.Tensor) -> bool:
        *window, channels, _ = self.kernel.shape
        return (
            self.ops is _VOLUMES
            and (inputs.shape[1:-1].num_elements() or 0) >= _LARGE_VOLUME
            and max(window) > 1
            and inputs.shape[-1] == channels > _CACHE_LINE
            and channels % _CACHE_LINE == 0
        )

    def _has_fast_kernel_gradient(self) -> bool:
        if any(axis.dilation > 1 for axis in self.axes) or self.axes[-1].size > self._widest:
            return False
        if self.ops is not _DEPTHWISE and onednn.is_at_fault(self.kernel.shape, self.settings["strides"]):
            return False
        if self.ops is _VOLUMES and self.kernel.shape[:3] == [1, 1, 1] and max(self.settings["strides"]) > 1:
            return False  # It is several times faster on the subsampled input.
        if self.settings["padding"] == b"VALID":
            return True
        depth = self.axes[0]
        pads_depth = self.ops is _VOLUMES and not _is_zero(depth.margins(range(depth.size)))
        may_be_short = any(axis.size > (axis.side if isinstance(axis.side, int) else 1) for axis in self.axes)
        return not (pads_depth or may_be_short)

    def _in_blocks(self, padded: tf.Tensor, of_outputs: tf.Tensor, chosen: list[range]) -> tf.Tensor:
        """Joins the gradients of the blocks of live taps whose first axes have the taps `chosen`."""
        if len(chosen) == len(self.axes):
            return self._block(padded, of_outputs, chosen)
        axis = self.axes[len(chosen)]
        taps = axis.live_taps
        most = 1 if axis.dilation > 1 else self._widest if axis is self.axes[-1] else len(taps)
        length = math.ceil(len(taps) / math.ceil(len(taps) / most))
        blocks = [taps[start : start + length] for start in range(0, len(taps), length)]
        return tf.concat([self._in_blocks(padded, of_outputs, [*chosen, block]) for block in blocks], len(chosen))

    def _block(self, padded: tf.Tensor, of_outputs: tf.Tensor, block: list[range]) -> tf.Tensor:
        """A block of taps is an unpadded and undilated convolution of a slice of the padded input."""
        is_point = all(len(taps) == 1 for taps in block)  # Strides would meet the bug that `onednn` describes.
        slices = []
        for axis, taps in zip(self.axes, block, strict=True):
            (start, end), (zeros, _) = axis.span(taps), axis.margins(axis.live_taps)
            slices.append(slice(start + zeros, end + zeros, axis.stride if is_point else None))
        strides = [1] * self.kernel.shape.rank if is_point else self.settings["strides"]
        shape = [*map(len, block), *self.kernel.shape[-2:]]
        return _call(self.ops[2], padded[:, *slices], shape, of_outputs, strides=strides, padding="VALID")

    def input_gradient(self, inputs: tf.Tensor, of_outputs: tf.Tensor) -> tf.Tensor:
        *window, channels, filters = self.kernel.shape
        sides, last = sides_of(inputs), self.axes[-1]
        if self.ops is _DEPTHWISE and filters > 1:  # With strides, only one filter for each channel is fast.
            kernel = tf.reshape(self.kernel, [*window, channels * filters, 1])
            shares = _call(self.ops[1], [*sides[:-1], channels * filters], kernel, of_outputs, **self.settings)
            return tf.reduce_sum(tf.reshape(shares, [*sides, filters]), -1)
        is_plain = self.ops is not _DEPTHWISE and inputs.shape[-1] == channels and last.dilation == 1
        if not (is_plain and channels <= _FEW_CHANNELS and last.size > 1 and "explicit_paddings" not in self.settings):
            return _call(self.ops[1], sides, self.kernel, of_outputs, **self.settings)
        # The taps along the last axis become channels, which fill the vectors. Their shares are then added up.
        kernel = tf.reshape(self.kernel, [*window[:-1], 1, last.size * channels, filters])
        settings = self.settings | {"strides": [*self.settings["strides"][:-2], 1, 1]}
        shape = [*sides[:-2], last.count, last.size * channels]
        shares = _call(self.ops[1], shape, kernel, of_outputs, **settings)
        rows = tf.signal.overlap_and_add(shares, last.stride * channels)
        rows = _padded(rows, [*[[0, 0]] * len(window), [0, last.stride * channels]])
        return tf.reshape(rows[..., last.before * channels : (last.before + last.side) * channels], sides)


def _call(op_type: str, *inputs: Any, **settings: Any) -> tf.Tensor:
    """TensorFlow's raw ops take only keywords, and each has other names for its inputs."""
    function = getattr(tf.raw_ops, op_type)
    return function(**dict(zip(inspect.signature(function).parameters, inputs, strict=False)), **settings)


def _padded(tensor: tf.Tensor, margins: list[list[Any]]) -> tf.Tensor:
    return tensor if all(map(_is_zero, margins)) else tf.pad(tensor, margins)


def _is_zero(margins: Sequence[Any]) -> bool:
    return all(isinstance(margin, int) and margin == 0 for margin in margins)


def _not_negative(number: Any) -> Any:
    return max(number, 0) if isinstance(number, int) else tf.maximum(number, 0)
