"""Crops, resizes and flips. The size of the input may be unknown until the graph runs.

Whatever takes uint8 images also takes float32 ones on the same scale, from 0 to 255, and then does not round them.
"""

from typing import NamedTuple

import tensorflow as tf

from expkit.augment.fusion import fused
from expkit.augment.planes import choose, clip, from_pixels, resample, to_images, to_pixels
from expkit.randomness import Random

Size = tuple[int, int]  # Height and width.

_ATTEMPTS = 20


class Boxes(NamedTuple):
    """Rectangles of whole pixels. Each field is float32 [batch], or [1] for one box that a batch shares."""

    top: tf.Tensor
    left: tf.Tensor
    height: tf.Tensor
    width: tf.Tensor


def random_boxes(image_size: tf.Tensor, random: Random, min_area: float, aspects: tuple[float, float]) -> Boxes:
    """Draws a crop box for each example: an aspect ratio, then a height, then a position, each uniformly.

    Sizes are distributed as in `tf.image.sample_distorted_bounding_box`, which favours small boxes more than
    torchvision's crop does. Positions differ from that op, which never lets a box smaller than the image touch its
    bottom or right edge.

    Args:
        image_size: The height and width of the images.
        min_area: The smallest area of a box, as a fraction of the image. If none of 20 attempts gives a valid box, the
            whole image is used.
        aspects: The range of width / height.
    """
    full_height, full_width = tf.unstack(tf.cast(image_size, tf.float32), num=2)
    least = min_area * full_height * full_width
    aspect = random.uniform(_ATTEMPTS, low=aspects[0], high=aspects[1])
    lowest = tf.floor(tf.sqrt(least / aspect))
    highest = tf.minimum(full_height, tf.floor((full_width + 0.5) / aspect))
    heights = lowest + tf.floor(random.uniform(_ATTEMPTS) * (highest - lowest + 1))
    widths = tf.round(heights * aspect)
    fits = (heights * widths >= tf.maximum(least, 1.0)) & (heights <= full_height) & (widths <= full_width)

    # If no attempt fits, `first` is out of range and one_hot gives a row of zeros.
    first = tf.reduce_min(tf.where(fits, tf.range(_ATTEMPTS), _ATTEMPTS), axis=1)
    chosen = tf.one_hot(first, _ATTEMPTS)
    height = tf.where(first < _ATTEMPTS, tf.reduce_sum(chosen * heights, axis=1), full_height)
    width = tf.where(first < _ATTEMPTS, tf.reduce_sum(chosen * widths, axis=1), full_width)
    down, across = tf.unstack(random.uniform(2), axis=1)
    return Boxes(
        tf.floor(down * (full_height - height + 1)), tf.floor(across * (full_width - width + 1)), height, width
    )


def central_box(image_size: tf.Tensor, aspect: float, fraction: float) -> Boxes:
    """Returns the largest central box whose width / height is `aspect`, with its sides scaled by `fraction`."""
    full_height, full_width = tf.unstack(tf.cast(image_size, tf.float32)[:, None], num=2)
    height = tf.maximum(tf.round(fraction * tf.minimum(full_height, full_width / aspect)), 1.0)
    width = tf.maximum(tf.round(fraction * tf.minimum(full_width, full_height * aspect)), 1.0)
    return Boxes((full_height - height + 1) // 2, (full_width - width + 1) // 2, height, width)


def crop_and_resize(planes: tf.Tensor, boxes: Boxes, size: Size) -> tf.Tensor:
    """Crops each example's box, resizes it to `size` like bicubic `tf.image.resize` without antialiasing, and clips."""
    rows = _bicubic_weights(boxes.top, boxes.height, tf.shape(planes)[2], size[0])
    columns = _bicubic_weights(boxes.left, boxes.width, tf.shape(planes)[3], size[1])
    return clip(resample(planes, rows, columns))


def crop_and_resize_example(image: tf.Tensor, box: Boxes, size: Size) -> tf.Tensor:
    """Crops and resizes one uint8 image [height, width, channels] like `crop_and_resize`, and returns uint8.

    Use it in `tf.data`. It reads only the box, which matters for large images, but XLA cannot compile it.
    """
    top, left, height, width = (tf.cast(field[0], tf.int32) for field in box)
    resized = tf.image.resize(image[top : top + height, left : left + width], size, method="bicubic")
    return (
        tf.clip_by_value(resized, 0, 255)
        if tf.as_dtype(image.dtype).is_floating
        else tf.saturate_cast(tf.round(resized), tf.uint8)
    )


def evaluation_crop(images: tf.Tensor, size: Size, fraction: float | None = None) -> tf.Tensor:
    """Resizes the centre of uint8 images [batch, height, width, channels] to `size`, giving uint8.

    `fraction` scales the sides of the largest central box. None is SimCLR's rule: 0.875, or 1 if neither side of
    `size` is over 32. At 1, images of that size come back unchanged.
    """
    fraction = fraction or (1.0 if max(size) <= 32 else 0.875)
    if fraction == 1 and tuple(images.shape[1:3]) == tuple(size):
        return images
    box = central_box(tf.shape(images)[1:3], size[1] / size[0], fraction)
    crops = to_images(crop_and_resize(from_pixels(images), box, size))
    crops = crops * 255 if tf.as_dtype(images.dtype).is_floating else to_pixels(crops)
    return tf.ensure_shape(crops, [images.shape[0], *size, images.shape[-1]])


@fused
def flip_left_right(planes: tf.Tensor, flipped: tf.Tensor) -> tf.Tensor:
    """Mirrors the examples for which `flipped` [batch] holds."""
    return choose(flipped, tf.reverse(planes, [3]), planes)


@fused
def flip_up_down(planes: tf.Tensor, flipped: tf.Tensor) -> tf.Tensor:
    """Turns upside down the examples for which `flipped` [batch] holds."""
    return choose(flipped, tf.reverse(planes, [2]), planes)


def shift(planes: tf.Tensor, offsets: tf.Tensor) -> tf.Tensor:
    """Moves each example down and right by its int32 `offsets` [batch, 2], and fills with zeros."""
    rows, columns = (
        tf.one_hot(tf.range(length) - offsets[:, axis, None], length) for axis, length in enumerate(planes.shape[2:])
    )
    return resample(planes, rows, columns)


def _bicubic_weights(start: tf.Tensor, length: tf.Tensor, inputs: tf.Tensor, outputs: int) -> tf.Tensor:
    """Returns [batch, outputs, inputs]: Keys's kernel with a = -0.5, renormalised over the pixels inside the box."""
    start, length = start[:, None, None], length[:, None, None]
    pixels = tf.cast(tf.range(inputs), tf.float32) - start
    centres = (tf.range(outputs, dtype=tf.float32)[:, None] + 0.5) * (length / outputs) - 0.5
    distance = tf.minimum(tf.abs(pixels - centres), 2.0)
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    weights = tf.where(distance < 1, near, far) * tf.cast((pixels >= 0) & (pixels < length), tf.float32)
    return weights / tf.reduce_sum(weights, axis=2, keepdims=True)
