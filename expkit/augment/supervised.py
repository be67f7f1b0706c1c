"""Augmentation for supervised training, in which each transformation is enabled separately."""

from typing import Annotated

import tensorflow as tf

from expkit.augment import colour, geometry
from expkit.augment.geometry import Boxes, Size
from expkit.augment.planes import from_pixels, to_images
from expkit.augment.views import Views
from expkit.errors import UsageError
from expkit.parameters import Fraction, NonNegativeFloat, NonNegativeInt, Range
from expkit.randomness import Random
from expkit.registry import register


@register("augment", "crop_and_flip")
class CropAndFlip(Views):
    """A random crop, shift, flips and colour jitter, in that order. Only the horizontal flip is on by default.

    Args:
        min_area: The smallest area of a crop, as a fraction of the image. A crop's aspect ratio is within a factor of
            4/3 of the output's. At 1 there is no random crop, and the largest central box with the output's aspect
            ratio is used.
        max_shift: The largest translation along each axis, in pixels. The uncovered area is black, as with zero padding
            by this much followed by a random crop.
        flip_probability: The probability of a horizontal flip.
        vertical_flip_probability: The probability of a vertical flip.
        jitter_strength: The strength s of SimCLR's colour jitter. Brightness, contrast and saturation are scaled by up
            to 1 ± 0.8s, and hue is rotated by up to 0.2s of the circle. Images that are not RGB change only in
            brightness and contrast.
    """

    def __init__(
        self,
        min_area: Annotated[float, Range(above=0, at_most=1)] = 1.0,
        max_shift: NonNegativeInt = 0,
        flip_probability: Fraction = 0.5,
        vertical_flip_probability: Fraction = 0.0,
        jitter_strength: NonNegativeFloat = 0.0,
    ) -> None:
        self._min_area = min_area
        self._max_shift = max_shift
        self._flip_probability = flip_probability
        self._vertical_flip_probability = vertical_flip_probability
        self._jitter_strength = jitter_strength

    def view(self, images: tf.Tensor, size: Size, random: Random) -> tf.Tensor:
        """Returns a view as `Views.view` does, but skips resizing if there is no crop and the size already matches."""
        if self._min_area == 1 and tuple(images.shape[1:3]) == tuple(size):
            return to_images(self.distort(from_pixels(images), random))
        return super().view(images, size, random)

    def boxes(self, image_size: tf.Tensor, size: Size, random: Random) -> Boxes:
        """Returns a random box for each example, or one central box for the whole batch if `min_area` is 1."""
        aspect = size[1] / size[0]
        if self._min_area == 1:
            return geometry.central_box(image_size, aspect, 1.0)
        return geometry.random_boxes(image_size, random, self._min_area, (aspect * 3 / 4, aspect * 4 / 3))

    def distort(self, planes: tf.Tensor, random: Random) -> tf.Tensor:
        """Applies the shift, the flips and the colour jitter.

        Raises `UsageError` if `max_shift` is not smaller than both sides.
        """
        height, width = planes.shape[2:]
        if self._max_shift >= min(height, width):
            raise UsageError(f"augment.crop_and_flip.max_shift would move all of a {height}×{width} image out of view.")
        # Streams are forked for disabled stages too, so that disabling one does not change the others' random numbers.
        shifts, flips, vertical_flips, jitters = (random.fork() for _ in range(4))
        if self._max_shift:
            offsets = tf.cast(shifts.uniform(2, high=2 * self._max_shift + 1), tf.int32) - self._max_shift
            planes = geometry.shift(planes, offsets)
        if self._flip_probability:
            planes = geometry.flip_left_right(planes, flips.bernoulli(self._flip_probability))
        if self._vertical_flip_probability:
            planes = geometry.flip_up_down(planes, vertical_flips.bernoulli(self._vertical_flip_probability))
        return colour.jitter(planes, jitters, self._jitter_strength) if self._jitter_strength else planes
