"""MT3's views, and the augmentation that a whole task or batch shares."""

from collections.abc import Sequence
from typing import Annotated

import tensorflow as tf

from expkit.augment import blur, colour, geometry
from expkit.augment.geometry import Boxes, Size
from expkit.augment.planes import choose, clip, from_pixels, per_example, resample, to_images
from expkit.augment.views import Views
from expkit.errors import UsageError
from expkit.parameters import Fraction, NonNegativeFloat, Range
from expkit.randomness import Random
from expkit.registry import register

_Side = Annotated[float, Range(above=0, at_most=1)]


@register("augment", "mt3_views")
class Mt3Views(Views):
    """MT3's crop with bilinear resizing, vertical flip, colour jitter and greyscale, in that order.

    Args:
        min_side: The smallest side of a crop, as a fraction of the image's side. The crop keeps the image's aspect
            ratio, and its height is a uniformly drawn number of pixels, by default 20 to 31 out of 32.
        max_side: The largest side of a crop, as a fraction of the image's side.
        jitter_strength: The strength s of the colour jitter. Brightness is shifted by up to ±0.8s, contrast and
            saturation are scaled by up to 1 ± 0.8s, and hue is rotated by up to 0.2s of the circle.
    """

    def __init__(
        self,
        min_side: _Side = 20 / 32,
        max_side: _Side = 31 / 32,
        vertical_flip_probability: Fraction = 0.5,
        jitter_probability: Fraction = 0.8,
        jitter_strength: Annotated[float, Range(at_least=0, at_most=1.25)] = 0.2,
        greyscale_probability: Fraction = 0.2,
    ) -> None:
        if min_side > max_side:
            raise UsageError(f"augment.mt3_views.min_side ({min_side}) is above max_side ({max_side}).")
        self._sides = (min_side, max_side)
        self._vertical_flip_probability = vertical_flip_probability
        self._jitter_probability = jitter_probability if jitter_strength else 0.0
        self._jitter_strength = jitter_strength
        self._greyscale_probability = greyscale_probability

    def view(self, images: tf.Tensor, size: Size, random: Random) -> tf.Tensor:
        shape = tf.shape(images)
        boxes = self.boxes(shape[1:3], size, random)
        rows = _bilinear_weights(boxes.top, boxes.height, shape[1], size[0])
        columns = _bilinear_weights(boxes.left, boxes.width, shape[2], size[1])
        return to_images(self.distort(resample(from_pixels(images), rows, columns), random))

    def boxes(self, image_size: tf.Tensor, size: Size, random: Random) -> Boxes:
        full_height, full_width = tf.unstack(tf.cast(image_size, tf.float32), num=2)
        lowest, highest = (tf.maximum(tf.round(side * full_height), 1.0) for side in self._sides)
        side, down, across = tf.unstack(random.uniform(3), axis=1)
        height = lowest + tf.floor(side * (highest - lowest + 1))
        width = tf.maximum(tf.round(height * full_width / full_height), 1.0)
        top, left = tf.floor(down * (full_height - height + 1)), tf.floor(across * (full_width - width + 1))
        return Boxes(top, left, height, width)

    def distort(self, planes: tf.Tensor, random: Random) -> tf.Tensor:
        channels = planes.shape[1]
        if channels not in (1, 3) and (self._jitter_probability or self._greyscale_probability):
            raise UsageError(
                f"augment.mt3_views can change the colours of grey and RGB images, and these have {channels} "
                "channels. Set its jitter_probability and greyscale_probability to 0."
            )
        # Streams are forked for disabled stages too, so that disabling one does not change the others' random numbers.
        flips, jitters, greys = (random.fork() for _ in range(3))
        if self._vertical_flip_probability:
            planes = geometry.flip_up_down(planes, flips.bernoulli(self._vertical_flip_probability))
        if self._jitter_probability:
            amounts = 0.8 * self._jitter_strength * jitters.uniform(4, low=-1.0)
            brightness, contrast, saturation, hue = tf.unstack(amounts, axis=1)
            jittered = colour.scale_contrast(planes + per_example(brightness), 1 + contrast)
            jittered = colour.shift_hue(colour.scale_saturation(jittered, 1 + saturation), hue / 4)
            planes = choose(jitters.bernoulli(self._jitter_probability), jittered, planes)
        planes = clip(planes)
        if self._greyscale_probability and channels == 3:
            planes = choose(greys.bernoulli(self._greyscale_probability), colour.greyscale(planes), planes)
        return planes


@register("augment", "mt3_batch")
class BatchAugment:
    """A distribution shift shared by a whole task or batch: flips, a 3×3 blur with σ = 1, brightness, then noise.

    Args:
        flip_probability: The probability of a horizontal flip.
        max_brightness: The largest brightness offset in either direction, for pixel values in [0, 1].
        max_noise: The largest standard deviation of the Gaussian noise. The standard deviation is drawn uniformly and
            is shared, but each image gets its own noise.
    """

    def __init__(
        self,
        vertical_flip_probability: Fraction = 0.5,
        flip_probability: Fraction = 0.5,
        blur_probability: Fraction = 0.2,
        max_brightness: NonNegativeFloat = 0.2,
        max_noise: NonNegativeFloat = 0.02,
    ) -> None:
        self._probabilities = (vertical_flip_probability, flip_probability, blur_probability)
        self._max_brightness = max_brightness
        self._max_noise = max_noise

    def __call__(self, batches: Sequence[tf.Tensor], shared: Random, own: Random) -> list[tf.Tensor]:
        """Applies the same shift to each of `batches`, which are float [rows, height, width, channels] in [0, 1].

        Args:
            shared: The random streams that choose the shift. It has either a single row, or identical rows for the
                examples that share a shift.
            own: One random stream for each row, for the noise.
        """
        upturned, mirrored, blurred = map(shared.bernoulli, self._probabilities)
        offset = per_example(shared.uniform(low=-self._max_brightness, high=self._max_brightness))
        sigma = per_example(shared.uniform(high=self._max_noise))

        def change(images: tf.Tensor) -> tf.Tensor:
            planes = tf.transpose(images, [0, 3, 1, 2])
            planes = geometry.flip_left_right(geometry.flip_up_down(planes, upturned), mirrored)
            planes = choose(blurred, blur.gaussian_blur(planes, tf.ones([1]), 1), planes)
            noisy = planes + offset + sigma * own.normal(*images.shape[3:], *images.shape[1:3])
            return tf.ensure_shape(to_images(clip(noisy)), images.shape)

        return [change(images) for images in batches]


def _bilinear_weights(start: tf.Tensor, length: tf.Tensor, inputs: tf.Tensor, outputs: int) -> tf.Tensor:
    """Returns [batch, outputs, inputs], which resizes a box as `tf.image.resize` does without antialiasing."""
    start, length = start[:, None, None], length[:, None, None]
    centres = (tf.range(outputs, dtype=tf.float32)[:, None] + 0.5) * (length / outputs) - 0.5
    centres = start + tf.minimum(tf.maximum(centres, 0.0), length - 1)
    return tf.nn.relu(1 - tf.abs(tf.cast(tf.range(inputs), tf.float32) - centres))
