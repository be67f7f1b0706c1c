"""The augmentation of patches from 3D scans."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import tensorflow as tf

from expkit.parameters import Fraction, NonNegativeFloat, Range
from expkit.randomness import Random
from expkit.registry import register

Strength = Annotated[float, Range(at_least=0, below=1)]

# Slices that are this many times thicker than their pixels are not tilted, since that would mostly blur them.
_THICK = 3


@register("augment", "scan_patches")
class ScanPatches:
    """Rotates, zooms and mirrors where a patch is cut from its scan, and then changes its intensities.

    Args:
        spatial_probability: The probability of a rotation, and independently that of a zoom.
        degrees: The largest rotation about each axis. Thick slices are rotated only within their plane.
        zoom: The largest relative change of size.
        mirror_axes: The axes that are each mirrored half of the time: 0 is left to right, 1 back to front, and 2 bottom
            to top. None mirrors left and right, if every structure has a name and none can belong to one side.
        intensity_probability: The probability of each of the following changes.
        brightness: The largest relative change of a channel's values.
        contrast: The largest relative change of their distance from their mean.
        gamma: The largest relative change of the exponent, within the channel's range.
        noise: The largest standard deviation of Gaussian noise, in normalised units.
    """

    def __init__(
        self,
        spatial_probability: Fraction = 0.2,
        degrees: Annotated[float, Range(at_least=0, at_most=180)] = 15.0,
        zoom: Strength = 0.15,
        mirror_axes: Sequence[Literal[0, 1, 2]] | None = None,
        intensity_probability: Fraction = 0.15,
        brightness: Strength = 0.25,
        contrast: Strength = 0.25,
        gamma: Strength = 0.3,
        noise: NonNegativeFloat = 0.1,
    ) -> None:
        self.mirror_axes = mirror_axes
        self._spatial_probability, self._degrees, self._zoom = spatial_probability, degrees, zoom
        self._intensity_probability, self._noise = intensity_probability, noise
        self._brightness, self._contrast, self._gamma = brightness, contrast, gamma

    def matrices(self, rng: Random, spacing: Sequence[float], mirror_axes: Sequence[int]) -> tf.Tensor:
        """Returns [batch, 3, 3], which map an offset from a patch's centre to one in its scan, both in voxels.

        They are rigid in millimetres, up to the zoom. Without rotation and zoom they hold only 0, 1 and -1.
        """
        is_thick = [size >= _THICK * min(spacing) for size in spacing]
        limits = [
            0.0 if any(is_thick[:axis] + is_thick[axis + 1 :]) else math.radians(self._degrees) for axis in range(3)
        ]
        rotates, zooms = tf.unstack(tf.cast(rng.bernoulli(self._spatial_probability, 2, 1), tf.float32), axis=1)
        angles = rng.uniform(3, low=-1.0) * limits * rotates
        sizes = 1 + rng.uniform(1, low=-self._zoom, high=self._zoom) * zooms * [float(not thick) for thick in is_thick]
        mirrors = rng.bernoulli(0.5, 3) & [axis in mirror_axes for axis in range(3)]
        matrix = tf.linalg.diag(tf.where(mirrors, -sizes, sizes))
        for axis in range(3):
            matrix = _rotation(angles[:, axis], axis) @ matrix
        return matrix * [[column / row for column in spacing] for row in spacing]

    def intensities(self, images: tf.Tensor, rng: Random) -> tf.Tensor:
        """Changes float32 [batch, x, y, z, channels], each channel by its own amounts."""
        flat = tf.reshape(images, [-1, images.shape[1:-1].num_elements(), images.shape[-1]])

        def amount(most: float) -> tf.Tensor:
            happens = tf.cast(rng.bernoulli(self._intensity_probability, 1, 1), tf.float32)
            return happens * rng.uniform(1, images.shape[-1], low=-most, high=most)

        low = tf.reduce_min(flat, axis=1, keepdims=True)
        span = tf.reduce_max(flat, axis=1, keepdims=True) - low
        flat = low + span * tf.math.divide_no_nan(flat - low, span) ** (1 + amount(self._gamma))
        flat += amount(self._contrast) * (flat - tf.reduce_mean(flat, axis=1, keepdims=True))
        flat *= 1 + amount(self._brightness)
        if self._noise and self._intensity_probability:
            flat += amount(self._noise) * rng.normal(*flat.shape[1:])
        return tf.reshape(flat, [-1, *images.shape[1:]])


def _rotation(angles: tf.Tensor, axis: int) -> tf.Tensor:
    one, other = (tf.one_hot((axis + step) % 3, 3) for step in (1, 2))
    plane = tf.linalg.diag(one + other)
    turn = other[:, None] * one - one[:, None] * other
    return tf.eye(3) - plane + tf.cos(angles)[:, None, None] * plane + tf.sin(angles)[:, None, None] * turn
