"""RandAugment (Cubuk et al., 2020), with the fourteen operations and the strengths that torchvision gives it.

Every operation runs on the whole batch, with a neutral amount for the examples that have not drawn it.
"""

import math
from typing import Annotated

import numpy as np
import tensorflow as tf

from expkit.augment import colour
from expkit.augment.geometry import Boxes, Size
from expkit.augment.planes import choose, clip, per_example, resample
from expkit.augment.supervised import CropAndFlip
from expkit.augment.views import Views
from expkit.errors import UsageError
from expkit.parameters import AugmentFactory, PositiveInt, Range
from expkit.randomness import Random
from expkit.registry import register

OPERATIONS = (
    *("identity", "shear_x", "shear_y", "translate_x", "translate_y", "rotate"),
    *("brightness", "colour", "contrast", "sharpness", "posterize", "solarize", "autocontrast", "equalize"),
)


@register("augment", "randaugment")
class RandAugment(Views):
    """Other views, followed by operations that are drawn for each image from RandAugment's fourteen.

    Args:
        views: The crop and whatever else comes first.
        operations: The number of operations on each image.
        magnitude: Their strength, from 0 to 30.
    """

    def __init__(
        self,
        views: AugmentFactory = CropAndFlip,
        operations: PositiveInt = 2,
        magnitude: Annotated[float, Range(at_least=0, at_most=30)] = 9.0,
    ) -> None:
        self._views, self._operations, self._strength = views(), operations, magnitude / 30
        if not isinstance(self._views, Views):
            raise UsageError("augment.randaugment.views must be a subclass of expkit.augment.views.Views.")

    def boxes(self, image_size: tf.Tensor, size: Size, random: Random) -> Boxes:
        return self._views.boxes(image_size, size, random)

    def distort(self, planes: tf.Tensor, random: Random) -> tf.Tensor:
        shape, planes = planes.shape, self._views.distort(planes, random.fork())
        for _ in range(self._operations):
            drawn = tf.cast(random.uniform(high=len(OPERATIONS)), tf.int32)
            strengths = tf.where(random.bernoulli(0.5), self._strength, -self._strength)
            planes = tf.ensure_shape(apply(planes, drawn, strengths), shape)
        return planes


def apply(planes: tf.Tensor, drawn: tf.Tensor, strengths: tf.Tensor) -> tf.Tensor:
    """Applies to each example the operation at its index `drawn` [batch], with its strength [batch] in [-1, 1]."""
    has = {name: tf.equal(drawn, index) for index, name in enumerate(OPERATIONS)}
    amounts = {name: tf.where(has[name], strengths, 0.0) for name in OPERATIONS}
    planes = _moved(planes, amounts)
    grey = colour.greyscale(planes) if planes.shape[1] == 3 else planes
    levels = tf.round(planes * 255)
    step = per_example(2 ** tf.round(4 * tf.abs(strengths)))
    low, high = (extreme(planes, axis=[2, 3], keepdims=True) for extreme in (tf.reduce_min, tf.reduce_max))
    replacements = {
        "posterize": tf.floor(levels / step) * step / 255,
        "solarize": tf.where(levels >= per_example(255 * (1 - tf.abs(strengths))), 1 - planes, planes),
        "autocontrast": tf.where(high > low, tf.math.divide_no_nan(planes - low, high - low), planes),
        "equalize": _equalized(levels) / 255,
    }
    # These four move the image towards or away from a duller version of itself.
    dull = {
        "brightness": 0.0,
        "colour": grey,
        "contrast": tf.reduce_mean(grey, axis=[1, 2, 3], keepdims=True),
        "sharpness": _smoothed(planes),
    }
    changed = planes + tf.add_n([0.9 * per_example(amounts[name]) * (planes - other) for name, other in dull.items()])
    for name, replacement in replacements.items():
        changed = choose(has[name], replacement, changed)
    return clip(changed)


def _moved(planes: tf.Tensor, amounts: dict[str, tf.Tensor]) -> tf.Tensor:
    """Shears from the top left corner, translates, or rotates about the centre; to the nearest pixel, on black."""
    _, channels, height, width = planes.shape
    own = {name: amount[:, None] for name, amount in amounts.items()}
    y, x = (axis.ravel().astype(np.float32) + 0.5 for axis in np.indices((height, width)))
    down, across, angle = y - height / 2, x - width / 2, own["rotate"] * math.radians(30)
    source_x = width / 2 + tf.cos(angle) * across - tf.sin(angle) * down + 0.3 * own["shear_x"] * y
    source_y = height / 2 + tf.sin(angle) * across + tf.cos(angle) * down + 0.3 * own["shear_y"] * x
    column = tf.cast(tf.floor(source_x), tf.int32) - tf.cast(own["translate_x"] * width * 150 / 331, tf.int32)
    row = tf.cast(tf.floor(source_y), tf.int32) - tf.cast(own["translate_y"] * height * 150 / 331, tf.int32)
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    flat = tf.reshape(planes, [-1, channels, height * width])
    pixels = tf.gather(flat, tf.where(inside, row * width + column, 0), axis=2, batch_dims=1)
    return tf.reshape(tf.where(inside[:, None], pixels, 0.0), [-1, channels, height, width])


def _smoothed(planes: tf.Tensor) -> tf.Tensor:
    """Pillow's 3×3 smoothing, in which the centre weighs 5 and each neighbour 1. It leaves the border as it is."""
    rows, columns = (sum(np.eye(side, k=k, dtype=np.float32) for k in (-1, 0, 1)) for side in planes.shape[2:])
    sums = resample(planes, tf.constant(rows)[None], tf.constant(columns)[None])
    return tf.where(np.outer(np.sum(rows, 1), np.sum(columns, 1)) == 9, (sums + 4 * planes) / 13, planes)


def _equalized(levels: tf.Tensor) -> tf.Tensor:
    """Pillow's histogram equalisation of each plane of whole numbers from 0 to 255."""
    pixels = levels.shape[2] * levels.shape[3]
    values = tf.cast(tf.reshape(levels, [-1, pixels]), tf.int32)
    count = tf.shape(values)[0]
    # Sums of ones are exact in any order, so the result is deterministic.
    bins = values + 256 * tf.range(count)[:, None]
    histogram = tf.reshape(tf.math.unsorted_segment_sum(tf.ones_like(values), bins, 256 * count), [-1, 256])
    step = (pixels - tf.gather(histogram, tf.reduce_max(values, axis=1, keepdims=True), batch_dims=1)) // 255
    table = tf.minimum((tf.cumsum(histogram, axis=1, exclusive=True) + step // 2) // tf.maximum(step, 1), 255)
    equalized = tf.gather(tf.where(step > 0, table, tf.range(256)), values, batch_dims=1)
    return tf.reshape(tf.cast(equalized, tf.float32), tf.shape(levels))
