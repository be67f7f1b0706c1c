"""Augmentation for supervised training, where each change is opted into."""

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
        min_area: The smallest crop, as a fraction of the image; its aspect ratio is within 4/3 of the view's. At 1
            nothing is drawn, and the view is the largest central box of its own aspect ratio.
        max_shift: Moves the view by up to this many pixels each way and fills with black, as padding by this much and
            cropping does.
        jitter_strength: See `colour.jitter`. Grey images change in brightness and contrast only.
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
        if self._min_area == 1 and tuple(images.shape[1:3]) == tuple(size):
            return to_images(self.distort(from_pixels(images), random))
        return super().view(images, size, random)

    def boxes(self, image_size: tf.Tensor, size: Size, random: Random) -> Boxes:
        aspect = size[1] / size[0]
        if self._min_area == 1:
            return geometry.central_box(image_size, aspect, 1.0)
        return geometry.random_boxes(image_size, random, self._min_area, (aspect * 3 / 4, aspect * 4 / 3))

    def distort(self, planes: tf.Tensor, random: Random) -> tf.Tensor:
        _, channels, height, width = planes.shape
        if self._jitter_strength and channels not in (1, 3):
            raise UsageError(
                f"augment.crop_and_flip.jitter_strength is for grey and RGB images, and these have {channels} channels."
            )
        if self._max_shift >= min(height, width):
            raise UsageError(f"augment.crop_and_flip.max_shift would move all of a {height}×{width} image out of view.")
        # Every stage takes its stream whether it runs or not, so that an ablation leaves the others' draws alone.
        shifts, flips, vertical_flips, jitters = (random.fork() for _ in range(4))
        if self._max_shift:
            offsets = tf.cast(shifts.uniform(2, high=2 * self._max_shift + 1), tf.int32) - self._max_shift
            planes = geometry.shift(planes, offsets)
        if self._flip_probability:
            planes = geometry.flip_left_right(planes, flips.bernoulli(self._flip_probability))
        if self._vertical_flip_probability:
            planes = geometry.flip_up_down(planes, vertical_flips.bernoulli(self._vertical_flip_probability))
        return colour.jitter(planes, jitters, self._jitter_strength) if self._jitter_strength else planes
