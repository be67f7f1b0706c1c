"""The loss, metrics and export outputs of a classifier, computed from its logits [batch, classes]."""

from collections.abc import Sequence

import tensorflow as tf

from expkit.data.source import Features
from expkit.errors import UsageError
from expkit.losses.standard import sparse_cross_entropy
from expkit.prediction import serving
from expkit.statistics.head import Head

CLASSIFIER = "classifier"  # The name of the layer that gives the logits.


def class_head(class_names: Sequence[str]) -> Head:
    """Returns the head of a classifier that reports `accuracies`."""
    return Head("class", tuple(class_names), accuracy="label_top_1_accuracy")


def evaluation_labels(batch: Features) -> tf.Tensor:
    """Returns the batch's `label`. Raises `UsageError` if the evaluation set has no labels."""
    if "label" not in batch:
        raise UsageError("Experiment.eval_data has a set without labels, on which a classifier cannot be scored.")
    return batch["label"]


def cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Returns the scalar mean softmax cross-entropy of `logits` [batch, classes] and integer `labels` [batch].

    In replica context, this is the mean over the replica's own examples, as `Task.loss` requires.
    """
    return tf.reduce_mean(sparse_cross_entropy(labels, logits))


def accuracy(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Returns the scalar mean top-1 accuracy of `logits` [batch, classes] for integer `labels` [batch]."""
    return tf.reduce_mean(top_k_hits(logits, labels, 1))


def top_k_hits(logits: tf.Tensor, labels: tf.Tensor, k: int) -> tf.Tensor:
    """Returns float32 [batch]: 1 where the label is among the `k` highest of `logits`, and otherwise 0.

    Ties go to the lower class index, as in an arg-max, whereas `tf.math.in_top_k` counts every tied class as a hit. A
    row that contains NaN is a miss.
    """
    labels = tf.cast(labels, tf.int32)[:, None]
    own = tf.gather(logits, labels, batch_dims=1)
    ahead = (logits > own) | ((logits == own) & (tf.range(tf.shape(logits)[1]) < labels))
    within = tf.reduce_sum(tf.cast(ahead, tf.int32), axis=1) < k
    return tf.cast(within & ~tf.reduce_any(tf.math.is_nan(logits), axis=1), tf.float32)


def accuracies(logits: tf.Tensor, labels: tf.Tensor) -> Features:
    """Returns each example's top-1 and top-5 hit, for `Task.evaluate` to return.

    `logits` is [batch, classes] and `labels` is integer [batch]. The results, `label_top_1_accuracy` and
    `label_top_5_accuracy`, are float32 [batch] with values 0 or 1, and the evaluation averages them. Ties go to the
    lower class index, and a row that contains NaN is a miss. With five classes or fewer, there is no top-5.
    """
    return {f"label_top_{k}_accuracy": top_k_hits(logits, labels, k) for k in (1, 5) if k == 1 or k < logits.shape[1]}


def predictions(logits: tf.Tensor) -> Features:
    """Returns a classifier's outputs for `Task.serve`, from `logits` [batch, classes].

    They are `logits`, the softmax `probabilities` [batch, classes], and the int32 arg-max `class_id` [batch].
    """
    return {"logits": logits} | serving.outputs(Head("class", ()), logits)
