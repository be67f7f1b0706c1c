"""Gaussian blur of planes."""

import tensorflow as tf

from expkit.augment.planes import resample


def gaussian_blur(planes: tf.Tensor, sigma: tf.Tensor, radius: int) -> tf.Tensor:
    """Blurs with a kernel of side 2 × radius + 1 and zero padding. `sigma` is in pixels, [batch] or [1]."""
    height, width = tf.shape(planes)[2], tf.shape(planes)[3]
    return resample(planes, _weights(sigma, radius, height), _weights(sigma, radius, width))


def _weights(sigma: tf.Tensor, radius: int, length: tf.Tensor) -> tf.Tensor:
    def bell(offsets: tf.Tensor) -> tf.Tensor:
        return tf.exp(-0.5 * tf.square(offsets / sigma[:, None, None]))

    pixels = tf.cast(tf.range(length), tf.float32)
    offsets = pixels[:, None] - pixels
    total = tf.reduce_sum(bell(tf.range(-radius, radius + 1, dtype=tf.float32)), axis=2, keepdims=True)
    return tf.where(tf.abs(offsets) <= radius, bell(offsets) / total, 0.0)
