"""Losses for classes and masks. A position whose label is missing adds nothing to the loss or to its gradient."""

from collections.abc import Sequence

import tensorflow as tf

from expkit.losses.loss import Loss, Terms
from expkit.registry import register


@register("loss", "cross_entropy")
class CrossEntropy(Loss):
    """Softmax cross-entropy, times the weight of the true class. For a mask, the mean over its labelled positions."""

    kinds = ("class", "mask")

    def __init__(self) -> None:
        self._class_weights: list[float] | float = 1.0

    def weigh_classes(self, weights: Sequence[float]) -> bool:
        self._class_weights = [float(weight) for weight in weights]
        return True

    def __call__(self, target: tf.Tensor, prediction: tf.Tensor) -> Terms:
        truth, logits = _rows(tf.nn.relu(target)), _rows(prediction)
        labelled = tf.reduce_sum(truth, axis=[1, 2])
        total = -tf.reduce_sum(truth * self._class_weights * tf.nn.log_softmax(logits), axis=[1, 2])
        return Terms(tf.math.divide_no_nan(total, labelled), tf.sign(labelled))


@register("loss", "soft_dice")
class SoftDice(Loss):
    """The soft Dice loss 1 − 2Σyp / Σ(y + p), computed for each example and class and averaged over classes.

    A class that is absent from an example's target has a loss of zero.

    Args:
        background: Whether to include class 0. Without it, false positives in an example that is all background are not
            penalised.
        inverse_volume: Whether to weight an example's classes by the inverse of their volumes, normalised to sum to 1.
    """

    kinds = ("mask",)

    def __init__(self, background: bool = True, inverse_volume: bool = False) -> None:
        self._first = 0 if background else 1
        self._inverse_volume = inverse_volume

    def __call__(self, target: tf.Tensor, prediction: tf.Tensor) -> Terms:
        truth = _rows(tf.nn.relu(target))
        labelled = tf.reduce_sum(truth, axis=2, keepdims=True)
        predicted = tf.nn.softmax(_rows(prediction)) * labelled
        overlap, volume, found = (
            tf.reduce_sum(values, axis=1)[:, self._first :] for values in (truth * predicted, truth, predicted)
        )
        # The maximum affects only absent classes, where dividing by nearly zero would overflow the gradient.
        losses = tf.sign(volume) * (1 - 2 * overlap / tf.maximum(volume + found, 1.0))
        shares = tf.math.divide_no_nan(1.0, volume) if self._inverse_volume else tf.ones_like(volume)
        values = tf.math.divide_no_nan(tf.reduce_sum(shares * losses, axis=1), tf.reduce_sum(shares, axis=1))
        return Terms(values, tf.reduce_max(labelled, axis=[1, 2]))


def _rows(values: tf.Tensor) -> tf.Tensor:
    """Returns [batch, positions, classes]."""
    return tf.reshape(values, [-1, values.shape[1:-1].num_elements(), values.shape[-1]])
