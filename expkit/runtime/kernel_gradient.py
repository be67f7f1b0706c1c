"""Computes the kernel's gradient of 3×3 convolutions from matrix products, where oneDNN's own op is slow.

That is on small feature maps with many channels. It takes up to 1.6 times as long as the forward pass in float32, and
four times as long in bfloat16.
"""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from expkit.runtime import machine

_SHORTEST_SIDE, _LEAST_CHANNELS, _LEAST_POSITIONS = 4, 128, 512
_LONGEST_SIDE = {tf.float32: 16, tf.bfloat16: 8}

_TILE, _WINDOW = 4, 6
_POINTS = (0.0, 1.0, -1.0, 0.5, -2.0)  # With infinity. These round less than the usual 0, ±1 and ±2.


def gradients(op: Any, upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the gradients of the input and the kernel of a `Conv2D` that `suits` accepts."""
    inputs, kernel = op.inputs
    upstream = tf.ensure_shape(upstream, [*inputs.shape[:3], kernel.shape[3]])
    of_kernel = _by_shifting if inputs.dtype == tf.bfloat16 and machine.has_matrix_unit() else _by_winograd
    return tf.nn.conv2d_transpose(upstream, kernel, inputs.shape, 1), of_kernel(inputs, upstream)


def suits(op: Any) -> bool:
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
    )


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


def _by_winograd(inputs: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
    """Returns [3, 3, in, out], by Winograd's minimal filtering (Lavin and Gray, 2016).

    Each 4×4 tile of the output's gradient, and the 6×6 inputs under it, are transformed so that a pair of channels
    needs 36 products instead of 144. It computes in float32, since the transforms would round too much in bfloat16.
    """
    dtype, inputs, upstream = inputs.dtype, tf.cast(inputs, tf.float32), tf.cast(upstream, tf.float32)
    interpolation = np.linalg.inv(_powers(_WINDOW)).T
    windows, tiles = _transformed(inputs, interpolation, start=-1), _transformed(upstream, _powers(_TILE), start=0)
    products = tf.reshape(tf.matmul(windows, tiles, transpose_a=True), [_WINDOW**2, -1])
    back = tf.constant(np.kron(_powers(3), _powers(3)).T, tf.float32)
    return tf.cast(tf.reshape(back @ products, [3, 3, inputs.shape[-1], upstream.shape[-1]]), dtype)


def _powers(count: int) -> np.ndarray:
    """Returns [6, count], which evaluates a polynomial of `count` coefficients at the points."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


def _transformed(images: tf.Tensor, transform: np.ndarray, start: int) -> tf.Tensor:
    """Returns [36, tiles × batch, channels]. The first tile's values begin at `start`, and zeros lie outside."""
    batch, height, width, channels = images.shape
    rows, columns = (_along(side, transform, start) for side in (height, width))
    down, across = (tf.constant(matrix.reshape(-1, matrix.shape[-1]), tf.float32) for matrix in (rows, columns))
    by_column = tf.reshape(tf.transpose(images, [2, 1, 0, 3]), [width, -1])
    both = down @ tf.reshape(across @ by_column, [-1, height, batch * channels])
    by_point = tf.transpose(tf.reshape(both, [_WINDOW, columns.shape[1], _WINDOW, -1]), [2, 0, 1, 3])
    return tf.reshape(by_point, [_WINDOW**2, -1, channels])


def _along(side: int, transform: np.ndarray, start: int) -> np.ndarray:
    """Returns [6, tiles, side], which applies `transform` to each tile of one axis."""
    firsts = (start + _TILE * tile for tile in range(math.ceil(side / _TILE)))
    return np.stack([transform @ np.eye(transform.shape[1], side, first) for first in firsts], axis=1)
