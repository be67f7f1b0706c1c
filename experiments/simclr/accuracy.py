"""Top-k accuracy that a collapsed or diverged model cannot inflate."""

import tensorflow as tf


def top_k_hits(logits: tf.Tensor, labels: tf.Tensor, k: int) -> tf.Tensor:
    """Returns float32 [batch]: 1 where the label is among the `k` highest of `logits` [batch, classes].

    Ties go to the lower class, as in an arg-max; `tf.math.in_top_k` would count all of them as hits. A row with a NaN
    is a miss.
    """
    labels = tf.cast(labels, tf.int32)[:, None]
    own = tf.gather(logits, labels, batch_dims=1)
    ahead = (logits > own) | ((logits == own) & (tf.range(tf.shape(logits)[1]) < labels))
    within = tf.reduce_sum(tf.cast(ahead, tf.int32), axis=1) < k
    return tf.cast(within & ~tf.reduce_any(tf.math.is_nan(logits), axis=1), tf.float32)
