"""Augmentation of images or volumes together with their masks."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import tensorflow as tf

from expkit.errors import UsageError
from expkit.parameters import Fraction, NonNegativeFloat, PositiveFloat, Range
from expkit.randomness import Random
from expkit.registry import register

_Tensors = dict[str, tf.Tensor]
_Degrees = NonNegativeFloat | tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat]

# The pairs of axes that rotations about axes 0, 1 and 2 act on. A 2D image uses only the last pair.
_PLANES = ((1, 2), (2, 0), (0, 1))

Interpolation = Literal["nearest", "linear", "cubic"]


class _Moves(NamedTuple):
    """The random geometry of each example. `cropped` is [batch], and the others are [batch, 3], one value per axis."""

    flipped: tf.Tensor
    cropped: tf.Tensor
    corners: tf.Tensor
    angles: tf.Tensor


@register("augment", "aligned")
class Aligned:
    """Random brightness, contrast, flips, cropping and rotation of images or volumes together with their masks.

    The steps run in that order, and each is applied to each example with its own probability. A crop is centred and
    zero-padded back to the original size. All arrays of an example get the same geometric transformation.

    Args:
        max_brightness: The largest offset added to or subtracted from a channel, in the data's units.
        contrast_range: The range of the factor by which each channel is scaled about its mean.
        flip_probability: The probability of a flip, drawn separately for each of `flip_axes`.
        flip_axes: The spatial axes that may be flipped. None means all of them.
        crop_fraction: The fraction of each side that a crop keeps.
        max_degrees: The largest rotation in either direction. For volumes, give one value for all axes or one per axis.
            Voxels are assumed to be isotropic.
        interpolation: The interpolation for rotating images. Masks always use the nearest neighbour.
    """

    def __init__(
        self,
        brightness_probability: Fraction = 0.0,
        max_brightness: PositiveFloat = 0.2,
        contrast_probability: Fraction = 0.0,
        contrast_range: tuple[PositiveFloat, PositiveFloat] = (0.85, 1.15),
        flip_probability: Fraction = 0.0,
        flip_axes: Sequence[Literal[0, 1, 2]] | None = None,
        crop_probability: Fraction = 0.0,
        crop_fraction: Annotated[float, Range(above=0, below=1)] = 0.8,
        rotation_probability: Fraction = 0.0,
        max_degrees: _Degrees = 30.0,
        interpolation: Interpolation = "cubic",
    ) -> None:
        for setting, changed, step, probability in (
            ("max_brightness", max_brightness != 0.2, "brightness", brightness_probability),
            ("contrast_range", tuple(contrast_range) != (0.85, 1.15), "contrast", contrast_probability),
            ("flip_axes", flip_axes is not None, "flip", flip_probability),
            ("crop_fraction", crop_fraction != 0.8, "crop", crop_probability),
            ("max_degrees", max_degrees != 30, "rotation", rotation_probability),
            ("interpolation", interpolation != "cubic", "rotation", rotation_probability),
        ):
            if changed and not probability:
                raise UsageError(f"augment.aligned.{setting} has no effect while {step}_probability is 0.")
        self._brightness, self._max_brightness = brightness_probability, max_brightness
        self._contrast, self._contrast_range = contrast_probability, contrast_range
        self._flip, self._flip_axes = flip_probability, flip_axes
        self._crop, self._crop_fraction = crop_probability, crop_fraction
        self._rotation, self._max_degrees = rotation_probability, max_degrees
        self._interpolation: Interpolation = interpolation if rotation_probability else "nearest"

    def __call__(
        self, images: _Tensors, masks: _Tensors, targets: _Tensors, random: Random
    ) -> tuple[_Tensors, _Tensors, _Tensors]:
        """Returns the augmented `images`, `masks` and `targets`, each float32 [batch, *space, channels] by name.

        `targets` are interpolated like `images`, but their brightness and contrast are not changed.
        """
        if all(image.shape.rank < 5 for image in images.values()):
            if isinstance(self._max_degrees, Sequence):
                raise UsageError("augment.aligned.max_degrees must be one number: the data has no volumes.")
            if 2 in (self._flip_axes or ()):
                raise UsageError("augment.aligned.flip_axes has the axis 2, but the data has no volumes.")
        turned = tf.cast(random.bernoulli(self._rotation, 1), tf.float32)
        moves = _Moves(
            random.bernoulli(self._flip, 3) & [self._flip_axes is None or axis in self._flip_axes for axis in range(3)],
            random.bernoulli(self._crop),
            random.uniform(3),
            turned * random.uniform(3, low=-1.0) * tf.constant(self._max_degrees, tf.float32) * (math.pi / 180),
        )
        shaded = {name: self._shade(images[name], random) for name in sorted(images)}
        return (
            {name: self._move(image, moves, self._interpolation) for name, image in shaded.items()},
            {name: self._move(mask, moves, "nearest") for name, mask in masks.items()},
            {name: self._move(image, moves, self._interpolation) for name, image in targets.items()},
        )

    def _shade(self, image: tf.Tensor, random: Random) -> tf.Tensor:
        space = list(range(1, image.shape.rank - 1))
        ones = [1] * len(space)
        if self._brightness:
            shift = self._max_brightness * random.uniform(*ones, image.shape[-1], low=-1.0)
            image = tf.where(random.bernoulli(self._brightness, *ones, 1), image + shift, image)
        if self._contrast:
            factor = random.uniform(*ones, image.shape[-1], low=self._contrast_range[0], high=self._contrast_range[1])
            mean = tf.reduce_mean(image, space, keepdims=True)
            image = tf.where(random.bernoulli(self._contrast, *ones, 1), mean + factor * (image - mean), image)
        return image

    def _move(self, values: tf.Tensor, moves: _Moves, interpolation: Interpolation) -> tf.Tensor:
        """Applies the flips, the crop and the rotation. Each output pixel is mapped back and interpolated only once."""
        sides = values.shape[1:-1].as_list()
        axes = range(len(sides))

        def spread(draws: tf.Tensor) -> tf.Tensor:
            return tf.reshape(draws, [-1, *(1 for _ in axes)])

        for axis in axes if self._flip else ():
            values = tf.where(spread(moves.flipped[:, axis])[..., None], tf.reverse(values, [axis + 1]), values)
        if not (self._crop or self._rotation):
            return values
        kept = [
            spread(tf.where(moves.cropped, max(1.0, float(round(side * self._crop_fraction))), float(side)))
            for side in sides
        ]
        grid = tf.meshgrid(*(tf.range(side, dtype=tf.float32) for side in sides), indexing="ij")
        # Coordinates relative to the centre of the crop.
        padded = [grid[axis] - tf.floor((sides[axis] - kept[axis]) / 2) - (kept[axis] - 1) / 2 for axis in axes]
        points = list(padded)
        for about, (one, other) in enumerate(_PLANES):
            if self._rotation and max(one, other) < len(sides):
                cos, sin = tf.cos(spread(moves.angles[:, about])), tf.sin(spread(moves.angles[:, about]))
                points[one], points[other] = (
                    cos * points[one] - sin * points[other],
                    sin * points[one] + cos * points[other],
                )
        within = [tf.abs(point[axis]) <= kept[axis] / 2 for point in (padded, points) for axis in axes]
        corners = [tf.floor(spread(moves.corners[:, axis]) * (sides[axis] - kept[axis] + 1)) for axis in axes]
        sources = [points[axis] + (kept[axis] - 1) / 2 + corners[axis] for axis in axes]
        inside = functools.reduce(tf.logical_and, within)
        return tf.where(inside[..., None], sample(values, sources, interpolation), 0.0)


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
