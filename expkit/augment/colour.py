"""Colour adjustments for planes, with one amount per example, [batch]. Saturation and hue apply only to RGB.

Contrast, saturation, hue and greyscale match the corresponding ops in `tf.image`. Only `jitter` and `adjust_in_order`
clip their results.
"""

import itertools

import tensorflow as tf

from expkit.augment.fusion import fused, one_by_one
from expkit.augment.planes import choose, clip, per_example
from expkit.randomness import Random

# The 24 orders of the four operations. Each entry gives the position of each operation in the order.
_TURNS = list(itertools.permutations(range(4)))


def scale_brightness(planes: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    return planes * per_example(factor)


def scale_contrast(planes: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """Scales each channel about its own mean."""
    factor = per_example(factor)
    return planes * factor + tf.reduce_mean(planes, axis=[2, 3], keepdims=True) * (1 - factor)


def scale_saturation(planes: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """Scales HSV saturation, up to full saturation."""
    if planes.shape[1] != 3:
        return planes
    channels = tf.split(planes, 3, axis=1)
    value, chroma = _value_and_chroma(*channels)
    factor = tf.minimum(per_example(factor), tf.math.divide_no_nan(value, chroma))
    return tf.concat([value - (value - channel) * factor for channel in channels], axis=1)


def shift_hue(planes: tf.Tensor, turns: tf.Tensor) -> tf.Tensor:
    """Rotates HSV hue by a fraction of the whole circle."""
    if planes.shape[1] != 3:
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


@fused
def to_grey(planes: tf.Tensor, chosen: tf.Tensor) -> tf.Tensor:
    """Puts the luma in every channel of the examples for which `chosen` [batch] holds."""
    return choose(chosen, greyscale(planes), planes)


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
    """Applies four adjustments in a separate order for each example, and clips after each.

    Args:
        factors: The factors for brightness, contrast and saturation, [batch, 3].
        shift: The hue shift as a fraction of the circle, [batch].
        turns: The position of each of the four adjustments in the order, [batch, 4]. Each row is a permutation of 0..3,
            or all -1 to skip the adjustments.
    """
    return (_adjust_colours if planes.shape[1] == 3 else _adjust_all)(planes, factors, shift, turns)


def _adjust_all(planes: tf.Tensor, factors: tf.Tensor, shift: tf.Tensor, turns: tf.Tensor) -> tf.Tensor:
    for turn in range(4):
        # Every operation runs on the whole batch, with a neutral amount for examples that do not apply it in this turn.
        brightness, contrast, saturation = tf.unstack(tf.where(turns[:, :3] == turn, factors, 1.0), axis=1)
        planes = shift_hue(scale_saturation(planes, saturation), tf.where(turns[:, 3] == turn, shift, 0.0))
        planes = clip(scale_contrast(scale_brightness(planes, brightness), contrast))
    return planes


def _adjust_one(planes: tf.Tensor, factors: tf.Tensor, shift: tf.Tensor, turns: tf.Tensor) -> tf.Tensor:
    def take(turn: tf.Tensor, planes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        operations = [
            lambda: clip(scale_brightness(planes, factors[0])),
            lambda: clip(scale_contrast(planes, factors[1])),
            lambda: clip(scale_saturation(planes, factors[2])),
            lambda: clip(shift_hue(planes, shift)),
        ]
        return turn + 1, tf.switch_case(tf.argmax(turns == turn, output_type=tf.int32), operations)

    return tf.while_loop(lambda turn, _: turn <= tf.reduce_max(turns), take, (tf.zeros([], turns.dtype), planes))[1]


_adjust_colours = fused(_adjust_all, instead=lambda *batch: one_by_one(_adjust_one, *batch))


def _value_and_chroma(red: tf.Tensor, green: tf.Tensor, blue: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    value = tf.maximum(tf.maximum(red, green), blue)
    return value, value - tf.minimum(tf.minimum(red, green), blue)
