"""Gaussian blur of planes."""

import tensorflow as tf

from expkit.augment.fusion import fused, one_by_one
from expkit.augment.planes import choose, clip, resample

_STRIP = 56  # Pixels.


def gaussian_blur(planes: tf.Tensor, sigma: tf.Tensor, radius: int) -> tf.Tensor:
    """Blurs with a kernel of side 2 × radius + 1 and zero padding. `sigma` is in pixels, [batch] or [1]."""
    height, width = tf.shape(planes)[2], tf.shape(planes)[3]
    return resample(planes, _weights(sigma, radius, height), _weights(sigma, radius, width))


def _blur_all(planes: tf.Tensor, chosen: tf.Tensor, sigma: tf.Tensor, radius: int) -> tf.Tensor:
    """Blurs and clips the examples for which `chosen` [batch] holds, all with the same `sigma` [1]."""
    return choose(chosen, clip(gaussian_blur(planes, sigma, radius)), planes)


def _blur_in_strips(planes: tf.Tensor, chosen: tf.Tensor, sigma: tf.Tensor, radius: int) -> tf.Tensor:
    """A faster `_blur_all` for CPUs. It skips unchosen examples and most zeros of the banded weight matrices."""
    rows, columns = (_weights(sigma, radius, length)[0] for length in planes.shape[2:])

    def strips(length: int) -> list[tuple[slice, slice]]:
        starts = range(0, length, _STRIP)
        return [(slice(at, at + _STRIP), slice(max(0, at - radius), at + _STRIP + radius)) for at in starts]

    def blurred(one: tf.Tensor) -> tf.Tensor:
        one = tf.concat([rows[strip, reach] @ one[:, :, reach] for strip, reach in strips(one.shape[2])], 2)
        return clip(tf.concat([one[..., reach] @ columns[reach, strip] for strip, reach in strips(one.shape[3])], 3))

    return one_by_one(lambda one, wanted: tf.cond(wanted, lambda: blurred(one), lambda: one), planes, chosen)


blur_some = fused(_blur_all, instead=_blur_in_strips)


def _weights(sigma: tf.Tensor, radius: int, length: tf.Tensor) -> tf.Tensor:
    def bell(offsets: tf.Tensor) -> tf.Tensor:
        return tf.exp(-0.5 * tf.square(offsets / sigma[:, None, None]))

    pixels = tf.cast(tf.range(length), tf.float32)
    offsets = pixels[:, None] - pixels
    total = tf.reduce_sum(bell(tf.range(-radius, radius + 1, dtype=tf.float32)), axis=2, keepdims=True)
    return tf.where(tf.abs(offsets) <= radius, bell(offsets) / total, 0.0)
