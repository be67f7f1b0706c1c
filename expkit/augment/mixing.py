"""Mixup and CutMix, which blend pairs of images. A task blends their losses in the same shares.

Each example is paired with its neighbour in the shuffled batch, so the pairs are the same on any number of replicas.
"""

import abc
from collections.abc import Sequence

import numpy as np
import scipy.special
import tensorflow as tf

from expkit.errors import UsageError
from expkit.parameters import Fraction, PositiveFloat
from expkit.randomness import Random
from expkit.registry import register

_QUANTILES = 4096


class Mix(abc.ABC):
    """Blends an image with its partner. The share that it keeps is drawn from Beta(alpha, alpha)."""

    def __init__(self, alpha: float, probability: float) -> None:
        self.probability = probability
        # A table of quantiles, since TensorFlow's gamma sampler has no stream for each example.
        self._shares = scipy.special.betaincinv(alpha, alpha, (np.arange(_QUANTILES) + 0.5) / _QUANTILES)

    def shares(self, random: Random) -> tf.Tensor:
        return tf.gather(self._shares.astype(np.float32), tf.cast(random.uniform(high=_QUANTILES), tf.int32))

    @abc.abstractmethod
    def mask(self, height: int, width: int, random: Random) -> tf.Tensor:
        """Returns the weight of each image's own pixels, [batch, height or 1, width or 1]."""


@register("augment", "mixup")
class Mixup(Mix):
    """Mixup (Zhang et al., 2018), for task.classification.mix: a weighted mean of two images.

    Args:
        alpha: The weight is drawn from Beta(alpha, alpha). Small values leave most images nearly unmixed.
        probability: The probability that an example is mixed, once this method has been chosen for it.
    """

    def __init__(self, alpha: PositiveFloat = 0.8, probability: Fraction = 1.0) -> None:
        super().__init__(alpha, probability)

    def mask(self, height: int, width: int, random: Random) -> tf.Tensor:
        return self.shares(random)[:, None, None]


@register("augment", "cutmix")
class CutMix(Mix):
    """CutMix (Yun et al., 2019), for task.classification.mix: a box of one image is pasted into another.

    Args:
        alpha: The box's share of the area is drawn from Beta(alpha, alpha). Its centre is uniform, and the part
            outside the image is lost.
        probability: The probability that an example is mixed, once this method has been chosen for it.
    """

    def __init__(self, alpha: PositiveFloat = 1.0, probability: Fraction = 1.0) -> None:
        super().__init__(alpha, probability)

    def mask(self, height: int, width: int, random: Random) -> tf.Tensor:
        half_side = tf.sqrt(1 - self.shares(random))[:, None] / 2
        rows, columns = (
            tf.abs((tf.range(side, dtype=tf.float32) + 0.5) / side - random.uniform(1)) < half_side
            for side in (height, width)
        )
        return 1 - tf.cast(rows[:, :, None] & columns[:, None, :], tf.float32)


def partners(values: tf.Tensor) -> tf.Tensor:
    """Swaps rows 0 and 1, rows 2 and 3, and so on."""
    if values.shape[0] % 2:
        raise UsageError(
            f"Mixup and CutMix pair examples, and a replica takes {values.shape[0]} at a time. Experiment.batch_size "
            "must be a multiple of twice the replicas times the accumulation steps."
        )
    return tf.gather(values, np.arange(values.shape[0]) ^ 1)


def mix(images: tf.Tensor, methods: Sequence[Mix], random: Random) -> tuple[tf.Tensor, tf.Tensor]:
    """Blends float images [batch, height, width, channels] with their `partners`, each by one of `methods` at random.

    Returns:
        The blends, and the share [batch] of each that is its own image.
    """
    chosen, mask = tf.cast(random.uniform(high=len(methods)), tf.int32), tf.ones([1, 1, 1])
    for index, method in enumerate(methods):
        applies = tf.equal(chosen, index) & random.bernoulli(method.probability)
        mask = tf.where(applies[:, None, None], method.mask(images.shape[1], images.shape[2], random.fork()), mask)
    blends = mask[..., None] * images + (1 - mask[..., None]) * partners(images)
    return tf.ensure_shape(blends, images.shape), tf.reduce_mean(mask, axis=[1, 2])
