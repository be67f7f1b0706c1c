"""The `Loss` interface, and the weighted mean of a loss over a batch that is split across replicas."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf


class Terms(NamedTuple):
    """The per-example losses that a `Loss` returns, and their weights.

    The loss of a batch is Σ(values × weights) / Σ weights, or zero if all weights are zero. `batch_mean` computes it.

    Attributes:
        values: The loss of each example, float32 [batch]. It must be finite even where the weight is 0.
        weights: The weight of each example, float32 [batch], without a gradient. It is 1 for a labelled example and 0
            for one whose label is missing.
    """

    values: tf.Tensor
    weights: tf.Tensor


class Loss(abc.ABC):
    """Base class for a loss that compares one output of a model with its target.

    Register a subclass as `loss.<name>` to select it in gin files. Tasks construct it without arguments.

    The kind of an output determines the format of `target` and `prediction`:

    - 'values': Both hold numbers, and have the same shape.
    - 'class': `target` is one-hot [batch, classes], with a row of -1 where the label is missing. `prediction` holds
      logits of the same shape.
    - 'mask': Like 'class', but for each position, with shape [batch, *space, classes].
    - 'survival': `target` is (event, time) [batch, 2], negative where missing. `prediction` is the log risk [batch, 1].

    Attributes:
        kinds: The kinds of output that the loss supports.
        spans_batch: Whether an example's loss depends on the other examples in the batch. A task that uses such a loss
            must set `Task.loss_spans_batch`.
    """

    kinds: tuple[str, ...] = ("values", "class", "mask", "survival")
    spans_batch = False

    @abc.abstractmethod
    def __call__(self, target: tf.Tensor, prediction: tf.Tensor) -> Terms:
        """Returns the loss and weight of each example, from float32 tensors [batch, ...]. Runs in replica context."""

    def weigh_classes(self, weights: Sequence[float]) -> bool:
        """Sets a weight for each class, in index order, and returns whether the loss supports class weights.

        The default ignores the weights and returns False.
        """
        return False


def batch_mean(terms: Terms) -> tf.Tensor:
    """Returns this replica's scalar loss, scaled so that the mean over replicas is the global batch's weighted mean.

    Every replica must call it, in replica context, because it all-reduces the weights. The result is zero if all
    weights are zero.

    If weights differ between examples, the mean of the losses of micro-batches is not the loss of the whole batch. The
    task must then set `Task.loss_spans_batch`, which rules out gradient accumulation.
    """
    weight = tf.stop_gradient(tf.reduce_sum(terms.weights))
    context = tf.distribute.get_replica_context()
    if context.num_replicas_in_sync > 1:
        weight = context.all_reduce("MEAN", weight)
    return tf.math.divide_no_nan(tf.reduce_sum(terms.values * terms.weights), weight)
