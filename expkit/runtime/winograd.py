"""The kernel's gradient of 3×3 convolutions on a CPU, by Winograd's minimal filtering (Lavin and Gray, 2016).

Each 4×4 tile of the output's gradient, and the 6×6 inputs under it, are transformed so that a pair of channels needs 36
products instead of 144. The transforms pay only on small feature maps with many channels.
"""

import math

import numpy as np
import tensorflow as tf

_TILE, _WINDOW = 4, 6
_POINTS = (0.0, 1.0, -1.0, 0.5, -2.0)  # With infinity. These round less than the usual 0, ±1 and ±2.


def kernel_gradient(inputs: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
    """Returns [3, 3, in, out] for `inputs` [batch, height, width, in] and the gradient [batch, height, width, out]."""
    interpolation = np.linalg.inv(_powers(_WINDOW)).T
    windows, tiles = _transformed(inputs, interpolation, start=-1), _transformed(upstream, _powers(_TILE), start=0)
    products = tf.reshape(tf.matmul(windows, tiles, transpose_a=True), [_WINDOW**2, -1])
    back = tf.constant(np.kron(_powers(3), _powers(3)).T, tf.float32)
    return tf.reshape(back @ products, [3, 3, inputs.shape[-1], upstream.shape[-1]])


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
