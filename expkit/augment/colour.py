"""Colour changes for grey or RGB planes, with one amount per example, [batch].

Contrast, saturation, hue and greyscale follow their namesakes in `tf.image`. Only `jitter` clips.
"""

import itertools

import tensorflow as tf

from expkit.augment.planes import clip, per_example
from expkit.randomness import Random

# For each of the 24 orders of four operations, the turn that each operation takes.
_TURNS = list(itertools.permutations(range(4)))


def scale_brightness(planes: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    return planes * per_example(factor)


def scale_contrast(planes: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """Scales each channel about its own mean."""
    factor = per_example(factor)
    return planes * factor + tf.reduce_mean(planes, axis=[2, 3], keepdims=True) * (1 - factor)


def scale_saturation(planes: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """Scales HSV saturation, up to full saturation."""
    if planes.shape[1] == 1:
        return planes
    value, chroma = _value_and_chroma(planes)
    return value - (value - planes) * tf.minimum(per_example(factor), tf.math.divide_no_nan(value, chroma))


def shift_hue(planes: tf.Tensor, turns: tf.Tensor) -> tf.Tensor:
    """Rotates HSV hue by a fraction of the whole circle."""
    if planes.shape[1] == 1:
        return planes
    red, green, blue = tf.split(planes, 3, axis=1)
    value, chroma = _value_and_chroma(planes)
    scaled_hue = tf.where(
        value == red, green - blue, tf.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    )
    hue = tf.math.divide_no_nan(scaled_hue, chroma) + 6 * per_example(turns)  # Red is 0, green 2 and blue 4.

    def channel(own_hue: float) -> tf.Tensor:
        offset = hue - own_hue
        distance = tf.abs(offset - 6 * tf.floor(offset / 6 + 0.5))
        return value - chroma * clip(distance - 1)

    return tf.concat([channel(0), channel(2), channel(4)], axis=1)


def greyscale(planes: tf.Tensor) -> tf.Tensor:
    """Returns the luma as a single plane, which broadcasts against the input."""
    if planes.shape[1] == 1:
        return planes
    red, green, blue = tf.split(planes, 3, axis=1)
    return 0.2989 * red + 0.5870 * green + 0.1140 * blue


def jitter(planes: tf.Tensor, random: Random, strength: float) -> tf.Tensor:
    """SimCLR's colour distortion: brightness, contrast, saturation and hue in a random order, clipping after each.

    Factors are uniform between 1 − 0.8 × strength (at least 0) and 1 + 0.8 × strength; hue shifts by up to
    0.2 × strength of the circle.
    """
    factors = random.uniform(3, low=max(0.0, 1 - 0.8 * strength), high=1 + 0.8 * strength)
    shift = random.uniform(low=-0.2 * strength, high=0.2 * strength)
    turns = tf.gather(_TURNS, tf.cast(random.uniform(high=len(_TURNS)), tf.int32))
    return adjust_in_order(planes, factors, shift, turns)


def adjust_in_order(planes: tf.Tensor, factors: tf.Tensor, shift: tf.Tensor, turns: tf.Tensor) -> tf.Tensor:
    """Applies four adjustments, in an order of each example's own, and clips after each.

    Args:
        factors: [batch, 3], for brightness, contrast and saturation.
        shift: [batch], for hue.
        turns: [batch, 4], when each of the four is applied: every row is a permutation of 0..3.
    """
    for turn in range(4):
        # The whole batch passes through every operation, with a neutral amount wherever it is not that one's turn.
        brightness, contrast, saturation = tf.unstack(tf.where(turns[:, :3] == turn, factors, 1.0), axis=1)
        planes = shift_hue(scale_saturation(planes, saturation), tf.where(turns[:, 3] == turn, shift, 0.0))
        planes = clip(scale_contrast(scale_brightness(planes, brightness), contrast))
    return planes


def _value_and_chroma(planes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    red, green, blue = tf.split(planes, 3, axis=1)
    value = tf.maximum(tf.maximum(red, green), blue)
    return value, value - tf.minimum(tf.minimum(red, green), blue)
