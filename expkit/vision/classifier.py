"""What every classifier reports and exports, from its logits [batch, classes]."""

import tensorflow as tf

from expkit.data.source import Features
from expkit.errors import UsageError

CLASSIFIER = "classifier"  # The name of the layer that gives the logits.


def evaluation_labels(batch: Features) -> tf.Tensor:
    if "label" not in batch:
        raise UsageError("Experiment.eval_data has a set without labels, on which a classifier cannot be scored.")
    return batch["label"]


def cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Returns the mean over the batch."""
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def accuracy(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Returns the mean top-1 accuracy over the batch."""
    return tf.reduce_mean(top_k_hits(logits, labels, 1))


def top_k_hits(logits: tf.Tensor, labels: tf.Tensor, k: int) -> tf.Tensor:
    """Returns float32 [batch]: 1 where the label is among the `k` highest of `logits`.

    Ties go to the lower class, as in an arg-max; `tf.math.in_top_k` would count all of them as hits. A row with a NaN
    is a miss.
    """
    labels = tf.cast(labels, tf.int32)[:, None]
    own = tf.gather(logits, labels, batch_dims=1)
    ahead = (logits > own) | ((logits == own) & (tf.range(tf.shape(logits)[1]) < labels))
    within = tf.reduce_sum(tf.cast(ahead, tf.int32), axis=1) < k
    return tf.cast(within & ~tf.reduce_any(tf.math.is_nan(logits), axis=1), tf.float32)


def accuracies(logits: tf.Tensor, labels: tf.Tensor) -> Features:
    """Returns the per-example results that average to top-1 and top-5 accuracy."""
    return {f"label_top_{k}_accuracy": top_k_hits(logits, labels, k) for k in (1, 5)}


def predictions(logits: tf.Tensor) -> Features:
    """Returns `logits`, `probabilities` and the int32 `class_id`."""
    return {
        "logits": logits,
        "probabilities": tf.nn.softmax(logits),
        "class_id": tf.argmax(logits, axis=1, output_type=tf.int32),
    }
