"""Seeded corruptions of any image data set, at five severities.

The corruption types are among those of Hendrycks and Dietterich (2019), but the strengths are specific to expkit.
Scores on these sets therefore cannot be compared with scores on CIFAR-10-C or ImageNet-C.
"""

import dataclasses
import hashlib
import math
import zlib
from collections.abc import Callable
from typing import Annotated

import numpy as np
import tensorflow as tf

from expkit.data.identities import Identities
from expkit.data.source import Features, Source
from expkit.errors import UsageError, suggest
from expkit.parameters import DatasetFactory, Range
from expkit.randomness import Random, digest, fold
from expkit.registry import register

Severity = Annotated[int, Range(at_least=1, at_most=5)]
Seed = Annotated[int, Range(at_least=0, below=2**32)]

# A corruption takes one float32 image [height, width, channels] in [0, 1], a strength, and a `Random` with one row. It
# does not clip its result.
_Corruption = Callable[[tf.Tensor, float, Random], tf.Tensor]


def _gaussian_noise(image: tf.Tensor, sigma: float, random: Random) -> tf.Tensor:
    return image + sigma * tf.random.stateless_normal(tf.shape(image), _seed(random), alg="philox")


def _shot_noise(image: tf.Tensor, photons: float, random: Random) -> tf.Tensor:
    return tf.random.stateless_poisson(tf.shape(image), _seed(random), image * photons, tf.float32) / photons


def _impulse_noise(image: tf.Tensor, share: float, random: Random) -> tf.Tensor:
    draws = tf.random.stateless_uniform(tf.shape(image), _seed(random), alg="philox")
    return tf.where(draws < share, tf.cast(draws < share / 2, tf.float32), image)


def _gaussian_blur(image: tf.Tensor, sigma: float, random: Random) -> tf.Tensor:
    pixels = sigma * _unit(image)
    return _filtered(image, 3 * pixels, lambda down, across: tf.exp(-(down**2 + across**2) / (2 * pixels**2)))


def _defocus_blur(image: tf.Tensor, radius: float, random: Random) -> tf.Tensor:
    pixels = radius * _unit(image)
    return _filtered(image, pixels + 0.5, lambda down, across: _within(tf.sqrt(down**2 + across**2), pixels))


def _motion_blur(image: tf.Tensor, length: float, random: Random) -> tf.Tensor:
    half, angle = length * _unit(image) / 2, random.uniform(high=math.pi)[0]
    sine, cosine = tf.sin(angle), tf.cos(angle)

    def line(down: tf.Tensor, across: tf.Tensor) -> tf.Tensor:
        return _within(down * sine + across * cosine, half) * _within(down * cosine - across * sine, 0.5)

    return _filtered(image, half + 1, line)


def _contrast(image: tf.Tensor, factor: float, random: Random) -> tf.Tensor:
    return image * factor + tf.reduce_mean(image, axis=[0, 1]) * (1 - factor)


def _brightness(image: tf.Tensor, offset: float, random: Random) -> tf.Tensor:
    return image + offset


def _pixelate(image: tf.Tensor, fraction: float, random: Random) -> tf.Tensor:
    size = tf.shape(image)[:2]
    coarse = tf.maximum(tf.cast(tf.round(fraction * tf.cast(size, tf.float32)), tf.int32), 1)
    return tf.image.resize(tf.image.resize(image, coarse, "area"), size, "nearest")


def _jpeg_compression(image: tf.Tensor, quality: float, random: Random) -> tf.Tensor:
    pixels = _to_pixels(image)
    parts = [pixels] if image.shape[2] in (1, 3) else tf.split(pixels, image.shape[2], axis=2)
    restored = [
        tf.io.decode_jpeg(tf.io.encode_jpeg(part, quality=int(quality)), dct_method="INTEGER_ACCURATE")
        for part in parts
    ]
    return tf.cast(tf.concat(restored, axis=2), tf.float32) / 255


# Each corruption's function and its strength at severities 1 to 5. Blur strengths are lengths, in multiples of `_unit`.
CORRUPTIONS: dict[str, tuple[_Corruption, tuple[float, ...]]] = {
    "gaussian_noise": (_gaussian_noise, (0.04, 0.08, 0.12, 0.18, 0.26)),
    "shot_noise": (_shot_noise, (250, 60, 25, 12, 5)),
    "impulse_noise": (_impulse_noise, (0.01, 0.03, 0.06, 0.09, 0.17)),
    "gaussian_blur": (_gaussian_blur, (0.4, 0.55, 0.7, 0.85, 1.0)),
    "defocus_blur": (_defocus_blur, (0.75, 1.0, 1.25, 1.5, 2.0)),
    "motion_blur": (_motion_blur, (1.5, 2, 3, 4, 5)),
    "contrast": (_contrast, (0.75, 0.5, 0.4, 0.3, 0.15)),
    "brightness": (_brightness, (0.05, 0.1, 0.15, 0.2, 0.3)),
    "pixelate": (_pixelate, (0.85, 0.7, 0.6, 0.5, 0.4)),
    "jpeg_compression": (_jpeg_compression, (80, 50, 30, 18, 10)),
}


def corrupt(image: tf.Tensor, corruption: str, severity: int, seed: int) -> tf.Tensor:
    """Corrupts one uint8 image [height, width, channels]. The result is a deterministic function of the arguments."""
    function, strengths = CORRUPTIONS[corruption]
    # The random key is a hash of the pixels, because a streamed example has no index, and an index would change when
    # the split is sliced differently.
    random = Random(fold(seed, zlib.crc32(corruption.encode())), digest(image[None]))
    changed = function(tf.cast(image, tf.float32) / 255, strengths[severity - 1], random)
    return tf.ensure_shape(_to_pixels(changed), image.shape)


class CorruptedSource(Source):
    """Another source's examples in the same order, with `image` corrupted."""

    def __init__(self, clean: Source, corruption: str, severity: int, seed: int) -> None:
        if corruption not in CORRUPTIONS:
            hint = suggest(corruption, CORRUPTIONS) or f" Choose from {', '.join(CORRUPTIONS)}."
            raise UsageError(f"There is no corruption {corruption!r}.{hint}")
        if severity not in range(1, 6):
            raise UsageError(f"The severity of a corruption is from 1 to 5, not {severity}.")
        spec = clean.info.features.get("image") if isinstance(clean, Source) else None
        if spec is None or spec.dtype != tf.uint8 or spec.shape.rank != 3 or spec.shape[2] is None:
            raise UsageError(
                "The source of a corrupted set must be one split with uint8 `image` [height, width, channels]."
            )
        self._clean, self._settings = clean, (corruption, severity, seed)
        fingerprint = hashlib.sha256(repr((clean.info.fingerprint, self._settings)).encode()).hexdigest()[:16]
        self.info = dataclasses.replace(clean.info, fingerprint=clean.info.fingerprint and fingerprint)

    def shuffled(self, key: tf.Tensor, start: int, batch_size: int) -> tf.data.Dataset:
        return self._clean.shuffled(key, start, batch_size)

    def ordered(self, examples: int, batch_size: int) -> tf.data.Dataset:
        return self._clean.ordered(examples, batch_size)

    def load(self, reference: tf.Tensor) -> Features:
        example = self._clean.load(reference)
        return example | {"image": corrupt(example["image"], *self._settings)}

    def labels(self) -> np.ndarray:
        return self._clean.labels()

    def identities(self) -> Identities:
        """A corrupted image counts as the clean one, which the weights may have seen."""
        return self._clean.identities()

    def further_identities(self, drawn: int) -> tuple[Identities | None, bool]:
        return self._clean.further_identities(drawn)

    def checksum(self) -> str:
        return self._clean.checksum()

    def find_damage(self) -> str | None:
        return self._clean.find_damage()


@register("dataset")
def corrupted(source: DatasetFactory, corruption: str, severity: Severity = 5, seed: Seed = 0) -> Source:
    """Another data set with one corruption applied. An image is corrupted in the same way every time it is read.

    Args:
        source: The data set to corrupt. It must give one split with uint8 images.
        corruption: The corruption's name, such as 'gaussian_noise', 'motion_blur', 'contrast' or 'jpeg_compression'.
        severity: The strength, from 1 (mildest) to 5.
        seed: The seed for the noise and the direction of motion blur. `Experiment.seed` does not affect them.
    """
    return CorruptedSource(source(), corruption, severity, seed)


def _seed(random: Random) -> tf.Tensor:
    """Returns a seed for TensorFlow's stateless random ops, which, unlike `Random`, accept a dynamic shape."""
    return tf.cast(random.uniform(2, high=2.0**24)[0], tf.int32)


def _unit(image: tf.Tensor) -> tf.Tensor:
    """Returns the unit of blur lengths, in pixels: 1/32 of the image's shorter side, and at least 1."""
    return tf.maximum(tf.cast(tf.reduce_min(tf.shape(image)[:2]), tf.float32) / 32, 1.0)


def _within(distance: tf.Tensor, limit: tf.Tensor | float) -> tf.Tensor:
    """Returns the approximate fraction of a pixel at `distance` that lies within `limit`, for antialiased kernels."""
    return tf.clip_by_value(limit + 0.5 - tf.abs(distance), 0.0, 1.0)


def _filtered(image: tf.Tensor, reach: tf.Tensor, weight: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Convolves with the normalised kernel `weight`, a symmetric function of the offset. Edge pixels are repeated."""
    radius = tf.cast(tf.math.ceil(reach), tf.int32)
    offsets = tf.cast(tf.range(-radius, radius + 1), tf.float32)
    kernel = weight(offsets[:, None], offsets[None])
    planes = tf.transpose(image, [2, 0, 1])
    for axis in (1, 2):
        length = tf.shape(planes)[axis]
        planes = tf.gather(planes, tf.clip_by_value(tf.range(-radius, length + radius), 0, length - 1), axis=axis)
    # An FFT is used because the kernel grows with the image: directly convolving a photograph would take minutes.
    size = tf.shape(planes)[1:]
    spectrum = tf.signal.rfft2d(planes, size) * tf.signal.rfft2d(kernel / tf.reduce_sum(kernel), size)
    return tf.transpose(tf.signal.irfft2d(spectrum, size)[:, 2 * radius :, 2 * radius :], [1, 2, 0])


def _to_pixels(image: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.round(tf.clip_by_value(image, 0.0, 1.0) * 255), tf.uint8)
