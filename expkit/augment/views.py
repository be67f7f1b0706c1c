"""Random views of images: a crop, then distortions."""

import abc
from typing import Annotated

import tensorflow as tf

from expkit.augment import blur, colour, geometry
from expkit.augment.fusion import fused
from expkit.augment.geometry import Boxes, Size
from expkit.augment.planes import from_pixels, to_images
from expkit.parameters import Fraction, NonNegativeFloat, Range
from expkit.randomness import Random
from expkit.registry import register

_planes = fused(from_pixels)


@fused
def _cropped(images: tf.Tensor, boxes: Boxes, size: Size) -> tf.Tensor:
    return geometry.crop_and_resize(from_pixels(images), boxes, size)


class Views(abc.ABC):
    """Base class for augmentations that draw a random view of each image: a resized crop, followed by distortions.

    A subclass implements `boxes` and `distort`, and draws all of its random numbers from the `random` argument.

    If all images have the same size, `view` processes whole batches inside the training step. Images of varying size
    cannot be batched until they are cropped, so they go through `crop_example` in the input pipeline and then
    `view_of_crops` in the step. In place of uint8, deep images come as float32 on the same scale.
    """

    @abc.abstractmethod
    def boxes(self, image_size: tf.Tensor, size: Size, random: Random) -> Boxes:
        """Returns the box to crop from each image, as `expkit.augment.geometry.Boxes` in whole pixels.

        Args:
            image_size: The height and width of the source images, an int32 tensor [2].
            size: The (height, width) to which the crops will be resized.
            random: One random stream for each image.
        """

    @abc.abstractmethod
    def distort(self, planes: tf.Tensor, random: Random) -> tf.Tensor:
        """Distorts resized crops, and returns a tensor of the same shape with values in [0, 1].

        Args:
            planes: The crops with channels first, float32 [batch, channels, height, width] in [0, 1].
            random: One random stream for each image.
        """

    def view(self, images: tf.Tensor, size: Size, random: Random) -> tf.Tensor:
        """Returns a view of each image, as float32 [batch, *size, channels] in [0, 1].

        `images` is uint8 [batch, height, width, channels]. The crops are resized bicubically.
        """
        boxes = self.boxes(tf.shape(images)[1:3], size, random)
        return to_images(self.distort(_cropped(images, boxes, tuple(size)), random))

    def crop_example(self, image: tf.Tensor, size: Size, random: Random) -> tf.Tensor:
        """Crops and resizes one uint8 image [height, width, channels] to uint8 [*size, channels].

        It runs in the input pipeline, where `random` has one row.
        """
        return geometry.crop_and_resize_example(image, self.boxes(tf.shape(image)[:2], size, random), size)

    def view_of_crops(self, crops: tf.Tensor, random: Random) -> tf.Tensor:
        """Distorts a uint8 batch of results of `crop_example`, and returns views in the same format as `view`."""
        return to_images(self.distort(_planes(crops), random))


@register("augment", "simclr_views")
class SimclrViews(Views):
    """SimCLR's random crop, flip, colour jitter, greyscale and blur, in that order.

    Args:
        min_area: The smallest area of a crop, as a fraction of the image. The reference implementation requests 0.08,
            but then rejects crops under 0.1.
        max_stretch: The largest factor by which a crop's aspect ratio differs from the output's.
        flip_probability: The probability of a horizontal flip.
        jitter_strength: The strength s of the colour jitter. Brightness, contrast and saturation are scaled by up to 1
            ± 0.8s, and hue is rotated by up to 0.2s of the circle. Images that are not RGB change only in
            brightness and contrast.
        blur_probability: The probability of a Gaussian blur. The kernel's radius is 1/20 of the view's height, rounded
            down, so views under 20 pixels high are never blurred. σ is uniform in [0.1, 2] pixels and shared by the
            batch.
    """

    def __init__(
        self,
        min_area: Annotated[float, Range(above=0, at_most=1)] = 0.1,
        max_stretch: Annotated[float, Range(at_least=1)] = 4 / 3,
        flip_probability: Fraction = 0.5,
        jitter_probability: Fraction = 0.8,
        jitter_strength: NonNegativeFloat = 1.0,
        greyscale_probability: Fraction = 0.2,
        blur_probability: Fraction = 0.5,
    ) -> None:
        self._min_area = min_area
        self._max_stretch = max_stretch
        self._flip_probability = flip_probability
        self._jitter_probability = jitter_probability if jitter_strength else 0.0
        self._jitter_strength = jitter_strength
        self._greyscale_probability = greyscale_probability
        self._blur_probability = blur_probability

    def boxes(self, image_size: tf.Tensor, size: Size, random: Random) -> Boxes:
        """Returns a random box for each example, within the limits of `min_area` and `max_stretch`."""
        aspect = size[1] / size[0]
        aspects = (aspect / self._max_stretch, aspect * self._max_stretch)
        return geometry.random_boxes(image_size, random, self._min_area, aspects)

    def distort(self, planes: tf.Tensor, random: Random) -> tf.Tensor:
        """Applies the flip, colour jitter, greyscale conversion and blur, each with its own probability."""
        _, channels, height, _ = planes.shape
        # Streams are forked for disabled stages too, so that disabling one does not change the others' random numbers.
        flips, jitters, greys, blurs = (random.fork() for _ in range(4))
        if self._flip_probability:
            planes = geometry.flip_left_right(planes, flips.bernoulli(self._flip_probability))
        if self._jitter_probability:
            planes = colour.jitter(planes, jitters, self._jitter_strength, self._jitter_probability)
        if self._greyscale_probability and channels == 3:
            planes = colour.to_grey(planes, greys.bernoulli(self._greyscale_probability))
        if self._blur_probability and height >= 20:
            sigma = blurs.shared().uniform(low=0.1, high=2.0)
            planes = blur.blur_some(planes, blurs.bernoulli(self._blur_probability), sigma, height // 20)
        return planes
