"""The cross-entropy of integer labels, in a form that suits the device."""

import tensorflow as tf

from expkit.runtime import internals
from expkit.runtime.tracing import op_by_op_on_cpu


def sparse_cross_entropy(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Returns the softmax cross-entropy [batch] of integer `labels` [batch] and float32 `logits` [batch, classes].

    It has the values of `tf.nn.sparse_softmax_cross_entropy_with_logits`. With op determinism, the gradient of that
    function is a scatter, which XLA runs serially on a GPU. This one has none. A label that is no class gives NaN on an
    accelerator, and an error on a CPU.
    """
    if op_by_op_on_cpu() or not internals.is_op_determinism_enabled():
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
    is_label = tf.cast(labels, tf.int32)[..., None] == tf.range(tf.shape(logits)[-1])
    # A selection and not a product, since another class's logit may be −∞.
    own = tf.reduce_sum(tf.where(is_label, tf.nn.log_softmax(logits), 0.0), axis=-1)
    return tf.where(tf.reduce_any(is_label, axis=-1), -own, float("nan"))
