"""Colour changes for grey or RGB planes, with one amount per example, [batch].

Contrast, saturation, hue and greyscale follow their namesakes in `tf.image`. Only `jitter` clips.
"""

import itertools

import tensorflow as tf

from expkit.augment.planes import clip, gains_from_dividing, joined, per_example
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
    channels = tf.split(planes, 3, axis=1)
    value, chroma = _value_and_chroma(*channels)
    factor = tf.minimum(per_example(factor), tf.math.divide_no_nan(value, chroma))
    return tf.concat([value - (value - channel) * factor for channel in channels], axis=1)


def shift_hue(planes: tf.Tensor, turns: tf.Tensor) -> tf.Tensor:
    """Rotates HSV hue by a fraction of the whole circle."""
    if planes.shape[1] == 1:
        return planes
    red, green, blue = tf.split(planes, 3, axis=1)
    value, chroma = _value_and_chroma(red, green, blue)
    scaled_hue = tf.where(
        value == red, green - blue, tf.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    )
    hue = tf.math.divide_no_nan(scaled_hue, chroma) + 6 * per_example(turns)  # Red is 0, green 2 and blue 4.
    hue -= 6 * tf.floor(hue / 6)
    fades = (2 - tf.abs(hue - 3), tf.abs(hue - 2) - 1, tf.abs(hue - 4) - 1)
    return tf.concat([value - chroma * clip(fade) for fade in fades], axis=1)


def greyscale(planes: tf.Tensor) -> tf.Tensor:
    """Returns the luma as a single plane, which broadcasts against the input."""
    if planes.shape[1] == 1:
        return planes
    red, green, blue = tf.split(planes, 3, axis=1)
    return 0.2989 * red + 0.5870 * green + 0.1140 * blue


def jitter(planes: tf.Tensor, random: Random, strength: float, probability: float = 1.0) -> tf.Tensor:
    """SimCLR's colour distortion: brightness, contrast, saturation and hue in a random order, clipping after each.

    Factors are uniform between 1 − 0.8 × strength (at least 0) and 1 + 0.8 × strength; hue shifts by up to
    0.2 × strength of the circle. Each example is distorted with the given `probability`.
    """
    factors = random.uniform(3, low=max(0.0, 1 - 0.8 * strength), high=1 + 0.8 * strength)
    shift = random.uniform(low=-0.2 * strength, high=0.2 * strength)
    turns = tf.gather(_TURNS, tf.cast(random.uniform(high=len(_TURNS)), tf.int32))
    if probability < 1:
        turns = tf.where(random.bernoulli(probability)[:, None], turns, -1)
    return adjust_in_order(planes, factors, shift, turns)


def adjust_in_order(planes: tf.Tensor, factors: tf.Tensor, shift: tf.Tensor, turns: tf.Tensor) -> tf.Tensor:
    """Applies four adjustments, in an order of each example's own, and clips after each.

    Args:
        factors: [batch, 3], for brightness, contrast and saturation.
        shift: [batch], for hue.
        turns: [batch, 4], when each of the four is applied: each row is a permutation of 0..3, or all -1 for never.
    """
    if planes.shape[1] == 3 and gains_from_dividing(planes):
        return _each_once(planes, [*tf.unstack(factors, axis=1), shift], turns)
    for turn in range(4):
        # The whole batch passes through every operation, with a neutral amount wherever it is not that one's turn.
        brightness, contrast, saturation = tf.unstack(tf.where(turns[:, :3] == turn, factors, 1.0), axis=1)
        planes = shift_hue(scale_saturation(planes, saturation), tf.where(turns[:, 3] == turn, shift, 0.0))
        planes = clip(scale_contrast(scale_brightness(planes, brightness), contrast))
    return planes


def _each_once(planes: tf.Tensor, amounts: list[tf.Tensor], turns: tf.Tensor) -> tf.Tensor:
    """Is `adjust_in_order` with a quarter of the arithmetic: each turn divides the batch among the operations."""
    operations = (scale_brightness, scale_contrast, scale_saturation, shift_hue)
    # Between turns the examples stay out of order, and those that have no turn stay out altogether.
    resting, rows = tf.dynamic_partition(tf.range(tf.shape(planes)[0]), tf.cast(turns[:, 0] >= 0, tf.int32), 2)
    batch, places = planes, rows
    for turn in range(4):
        due = tf.argmax(tf.gather(turns == turn, rows), axis=1, output_type=tf.int32)
        groups, sources = tf.dynamic_partition(rows, due, 4), tf.dynamic_partition(places, due, 4)
        parts = [
            clip(operation(tf.gather(batch, source), tf.gather(amount, group)))
            for operation, amount, group, source in zip(operations, amounts, groups, sources, strict=True)
        ]
        batch, rows, places = tf.concat(parts, 0), tf.concat(groups, 0), tf.range(tf.size(rows))
    return joined([resting, *groups], [tf.gather(planes, resting), *parts], planes.shape)


def _value_and_chroma(red: tf.Tensor, green: tf.Tensor, blue: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    value = tf.maximum(tf.maximum(red, green), blue)
    return value, value - tf.minimum(tf.minimum(red, green), blue)
