"""What a loss is, and its mean over a batch that several replicas share."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf


class Terms(NamedTuple):
    """The loss of some examples is Σ(values × weights) / Σ weights, and zero if no example counts.

    Attributes:
        values: Finite float32 [batch].
        weights: Float32 [batch], without a gradient: 1 for an example that counts, 0 for one whose label is missing.
    """

    values: tf.Tensor
    weights: tf.Tensor


class Loss(abc.ABC):
    """Compares one output of a model with its target. A `loss.<name>` factory takes no arguments from its caller.

    Attributes:
        kinds: The kinds of output that it suits, which say what `target` and `prediction` hold:

            - 'values': numbers of any one shape, in both.
            - 'class': one-hot [batch, classes], all -1 where the label is missing; and logits.
            - 'mask': the same at each position, [batch, *space, classes].
            - 'survival': (event, time) [batch, 2], negative where missing; and the log of the risk [batch, 1].
        spans_batch: An example's value depends on the others. A task that uses it must set `loss_spans_batch`.
    """

    kinds: tuple[str, ...] = ("values", "class", "mask", "survival")
    spans_batch = False

    @abc.abstractmethod
    def __call__(self, target: tf.Tensor, prediction: tf.Tensor) -> Terms:
        """Takes float32 tensors with a batch axis. Runs in replica context."""

    def weigh_classes(self, weights: Sequence[float]) -> bool:
        """Adopts a weight for each class, or returns False if this loss has no use for them."""
        return False


def batch_mean(terms: Terms) -> tf.Tensor:
    """Returns this replica's part of the loss, such that the mean over replicas is the loss of the global batch.

    Where weights differ between examples, parts of a batch cannot be averaged afterwards, so the task must set
    `loss_spans_batch`.
    """
    weight = tf.stop_gradient(tf.reduce_sum(terms.weights))
    context = tf.distribute.get_replica_context()
    if context.num_replicas_in_sync > 1:
        weight = context.all_reduce("MEAN", weight)
    return tf.math.divide_no_nan(tf.reduce_sum(terms.values * terms.weights), weight)
