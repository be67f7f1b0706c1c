"""Interpolates batches of images or volumes at fractional coordinates."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Literal

import tensorflow as tf

Interpolation = Literal["nearest", "linear", "cubic"]


def sample(values: tf.Tensor, points: Sequence[tf.Tensor], interpolation: Interpolation) -> tf.Tensor:
    """Interpolates `values` [batch, *space, channels] at `points`, one float32 tensor [batch, *space] per axis.

    Integer coordinates give the pixels exactly. Coordinates outside the image give the nearest edge pixel.
    """
    sides = values.shape[1:-1].as_list()
    flat = tf.reshape(values, [-1, math.prod(sides), values.shape[-1]])
    taps = [
        [
            (tf.clip_by_value(tf.cast(index, tf.int32), 0, sides[axis] - 1) * math.prod(sides[axis + 1 :]), weight)
            for index, weight in _taps(point, interpolation)
        ]
        for axis, point in enumerate(points)
    ]
    total = tf.zeros_like(values)
    for corner in itertools.product(*taps):
        offsets, weights = zip(*corner, strict=True)
        # Neighbours are gathered in sequence: for a large volume, all 64 at once would not fit in memory.
        with tf.control_dependencies([total]):
            total += (
                tf.gather(flat, tf.add_n(offsets), batch_dims=1) * functools.reduce(tf.multiply, weights)[..., None]
            )
    return total


def _taps(point: tf.Tensor, interpolation: Interpolation) -> list[tuple[tf.Tensor, tf.Tensor]]:
    if interpolation == "nearest":
        return [(tf.floor(point + 0.5), tf.ones_like(point))]
    below = tf.floor(point)
    t = point - below
    if interpolation == "linear":
        return [(below, 1 - t), (below + 1, t)]
    # The Catmull-Rom spline.
    weights = ((2 - t) * t - 1) * t, (3 * t - 5) * t * t + 2, ((4 - 3 * t) * t + 1) * t, (t - 1) * t * t
    return [(below + offset, weight / 2) for offset, weight in enumerate(weights, start=-1)]
