"""Computes the kernel's gradient of 3×3 convolutions from matrix products, where oneDNN's own op is slow.

That is on small feature maps with many channels. It takes up to 1.6 times as long as the forward pass in float32, and
four times as long in bfloat16.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from expkit.runtime import internals, machine, winograd
from expkit.runtime.tracing import op_by_op_on_cpu

_SHORTEST_SIDE, _LEAST_CHANNELS, _LEAST_POSITIONS = 4, 128, 512
_LONGEST_SIDE = {tf.float32: 16, tf.bfloat16: 8}


def use_matrix_products() -> None:
    """Changes how the gradient of `Conv2D` is computed, until the run ends. Only its rounding differs."""
    internals.replace_gradient("Conv2D", lambda original: functools.partial(_gradients, original))


def _gradients(original: Callable[..., Any], op: Any, upstream: tf.Tensor) -> Any:
    if not _suits(op):
        return original(op, upstream)
    inputs, kernel = op.inputs
    upstream = tf.ensure_shape(upstream, [*inputs.shape[:3], kernel.shape[3]])
    of_kernel = _by_shifting if inputs.dtype == tf.bfloat16 and machine.has_matrix_unit() else _by_winograd
    return tf.nn.conv2d_transpose(upstream, kernel, inputs.shape, 1), of_kernel(inputs, upstream)


def _suits(op: Any) -> bool:
    inputs, kernel = op.inputs
    if not (inputs.shape.is_fully_defined() and inputs.shape.rank == 4 and inputs.dtype in _LONGEST_SIDE):
        return False
    batch, height, width, channels = inputs.shape
    return (
        kernel.shape[:3] == [3, 3, channels]
        and min(channels, kernel.shape[3] or 0) >= _LEAST_CHANNELS
        and _SHORTEST_SIDE <= min(height, width) <= max(height, width) <= _LONGEST_SIDE[inputs.dtype]
        and batch * height * width >= _LEAST_POSITIONS
        and (op.get_attr("padding"), op.get_attr("data_format")) == (b"SAME", b"NHWC")
        and {*op.get_attr("strides"), *op.get_attr("dilations")} == {1}
        and op_by_op_on_cpu()
    )


def _by_winograd(inputs: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
    """Computes in float32, since the transforms would round too much in bfloat16."""
    return tf.cast(winograd.kernel_gradient(tf.cast(inputs, tf.float32), tf.cast(upstream, tf.float32)), inputs.dtype)


def _by_shifting(inputs: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
    """Returns [3, 3, in, out], with one product for each entry of the 3×3 kernel.

    With a row and a column of zeros after each image, all positions form one list in which every neighbour lies at a
    fixed distance. So each product reads a slice of that list, and nothing is copied nine times.
    """
    line = inputs.shape[2] + 1
    values, gradients = (
        tf.reshape(tf.pad(images, [[0, 0], [0, 1], [0, 1], [0, 0]]), [-1, images.shape[3]])
        for images in (inputs, upstream)
    )
    values = tf.pad(values, [[line + 1, line + 1], [0, 0]])
    starts = (row * line + column for row in range(3) for column in range(3))
    products = [tf.matmul(values[at : at + gradients.shape[0]], gradients, transpose_a=True) for at in starts]
    return tf.reshape(tf.stack(products), [3, 3, inputs.shape[3], upstream.shape[3]])
