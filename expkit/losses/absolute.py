"""The mean absolute error."""

import tensorflow as tf

from expkit.losses.loss import Loss, Terms
from expkit.registry import register


@register("loss", "l1")
class L1(Loss):
    """The mean absolute difference over all values of an example."""

    kinds = ("values",)

    def __call__(self, target: tf.Tensor, prediction: tf.Tensor) -> Terms:
        errors = tf.abs(tf.ensure_shape(prediction, target.shape) - target)  # Other shapes must not broadcast.
        values = tf.reduce_mean(errors, axis=list(range(1, errors.shape.rank)))
        return Terms(values, tf.ones_like(values))
