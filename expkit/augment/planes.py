"""Converts images to and from "planes": float32 [batch, channels, height, width] in [0, 1].

In this channels-first layout, resampling is a matrix product, and arithmetic between channels runs over contiguous
memory.
"""

import tensorflow as tf


def from_pixels(images: tf.Tensor) -> tf.Tensor:
    """Returns planes for uint8 images [batch, height, width, channels]."""
    return tf.transpose(to_unit(images), [0, 3, 1, 2])


def to_images(planes: tf.Tensor) -> tf.Tensor:
    """Returns float images [batch, height, width, channels], as models take them."""
    return tf.transpose(planes, [0, 2, 3, 1])


def to_unit(pixels: tf.Tensor) -> tf.Tensor:
    """Maps 0..255 to float32 in [0, 1], in any layout."""
    return tf.cast(pixels, tf.float32) / 255.0


def to_pixels(values: tf.Tensor) -> tf.Tensor:
    """Rounds floats in [0, 1] to uint8, in any layout."""
    return tf.cast(tf.round(clip(values) * 255.0), tf.uint8)


def clip(values: tf.Tensor) -> tf.Tensor:
    return tf.clip_by_value(values, 0.0, 1.0)


def per_example(values: tf.Tensor) -> tf.Tensor:
    """Shapes a scalar or [batch] so that it broadcasts against planes."""
    return tf.reshape(values, [-1, 1, 1, 1])


def choose(condition: tf.Tensor, changed: tf.Tensor, unchanged: tf.Tensor) -> tf.Tensor:
    """Takes each example from `changed` where `condition` [batch] holds."""
    return tf.where(per_example(condition), changed, unchanged)


def resample(planes: tf.Tensor, rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
    """Applies a separable linear filter: `rows` is [batch or 1, new height, height], and `columns` likewise."""
    return tf.matmul(tf.matmul(rows[:, None], planes), columns[:, None], transpose_b=True)
