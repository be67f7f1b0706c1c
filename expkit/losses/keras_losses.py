"""Computes a Keras loss for each example, so that replicas, micro-batches and padding leave its value unchanged."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from expkit.errors import UsageError, suggest
from expkit.losses.loss import Loss, Terms, batch_mean
from expkit.runtime import internals


class OutputLoss:
    """The loss of one output of a model, with the value that Keras gives it on a whole batch.

    Args:
        loss: A Keras loss or its name, a function of `(y_true, y_pred)`, or an expkit `Loss`.

    Attributes:
        spans_batch: Whether the loss of a batch differs from the mean of those of its parts, because the loss is
            masked, divided by sample weights or a single number. It is known once `terms` has been traced.
    """

    def __init__(self, loss: Any) -> None:
        if isinstance(loss, str):
            try:
                loss = keras.losses.get(loss)
            except ValueError:
                raise UsageError(f"Keras has no loss {loss!r}.{suggest(loss, dir(keras.losses))}") from None
        self._reduction = getattr(loss, "reduction", "mean")
        if self._reduction not in ("mean", "sum_over_batch_size", "mean_with_sample_weight"):
            raise UsageError(
                f"{type(loss).__name__} has the reduction {self._reduction!r}, but the loop takes a mean over the "
                "batch. Keep the default reduction, and scale the loss with loss_weights."
            )
        if isinstance(loss, Loss) and loss.spans_batch:
            raise UsageError(f"{type(loss).__name__} compares examples with each other, so it needs a task of its own.")
        self.loss = loss
        self._function: Callable[..., Any] = loss.call if isinstance(loss, keras.losses.Loss) else loss
        self.spans_batch = self._is_scalar = False

    def mean(self, target: tf.Tensor, output: tf.Tensor, weight: tf.Tensor | None) -> tf.Tensor:
        """Returns this replica's scalar loss. Every replica must call it."""
        if self._is_scalar:
            context = tf.distribute.get_replica_context()
            parts = self._comparable(target, output)
            return self._function(*(_gathered(context, tf.cast(part, tf.float32)) for part in parts))
        terms = self.terms(target, output, weight)
        return batch_mean(terms) if self.spans_batch else tf.reduce_mean(terms.values)

    def terms(self, target: tf.Tensor, output: tf.Tensor, weight: tf.Tensor | None) -> Terms:
        """`weight` is a Keras sample weight: [batch], or one for each value that the loss returns."""
        mask, target, output = output_mask(output), tf.cast(target, tf.float32), tf.cast(output, tf.float32)
        if isinstance(self.loss, Loss):
            self.spans_batch = True
            terms = self.loss(as_expkit_target(target, output, self.loss.kinds), output)
            return terms if weight is None else Terms(terms.values * _aligned(weight, terms.values), terms.weights)
        target, output = self._comparable(target, output)
        values = self._function(target, output)
        if values.shape.rank == 0:
            if weight is not None or mask is not None:
                raise UsageError("A loss that returns one number cannot be weighted or masked. Return one per example.")
            self.spans_batch = self._is_scalar = True
            values = tf.map_fn(
                lambda one: self._function(one[0][None], one[1][None]), (target, output), fn_output_signature=tf.float32
            )
        counted = tf.ones_like(values)
        for own in (mask, output_mask(values)):
            if own is not None:
                self.spans_batch, counted = True, counted * _aligned(own, values)
        weights = counted if weight is None else counted * _aligned(weight, values)
        if weight is not None and self._reduction == "mean_with_sample_weight":
            self.spans_batch, counted = True, weights
        axes = list(range(1, values.shape.rank))
        count = tf.reduce_sum(counted, axes)
        return Terms(tf.math.divide_no_nan(tf.reduce_sum(values * weights, axes), count), count)

    def _comparable(self, target: tf.Tensor, output: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Keras aligns the ranks for a function, and leaves that to the `call` of a class."""
        return (target, output) if isinstance(self.loss, keras.losses.Loss) else _same_rank(target, output)


def output_mask(output: tf.Tensor) -> tf.Tensor | None:
    """Returns the mask that Keras has attached to a tensor, as `Embedding(mask_zero=True)` does, or None."""
    return internals.keras_mask(output)


def as_expkit_target(target: tf.Tensor, output: tf.Tensor, kinds: tuple[str, ...]) -> tf.Tensor:
    """Makes class indices one-hot, which is how a `Loss` and a `Score` take them."""
    if "class" in kinds and target.shape.rank == output.shape.rank - 1 and output.shape[-1] > 1:
        return tf.one_hot(tf.cast(target, tf.int32), output.shape[-1])
    if "values" not in kinds and output.shape[-1] == 1:
        raise UsageError("expkit's losses and metrics for classes need a logit for each class. Use those of Keras.")
    return tf.cast(_same_rank(target, output)[0], tf.float32)


def _same_rank(target: tf.Tensor, output: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Adds a last axis of 1 to whichever lacks it. [batch] against [batch, 1] would otherwise broadcast to a square."""
    if target.shape.rank == output.shape.rank - 1 and output.shape[-1] == 1:
        return target[..., None], output
    if output.shape.rank == target.shape.rank - 1 and target.shape[-1] == 1:
        return target, output[..., None]
    return target, output


def _gathered(context: tf.distribute.ReplicaContext, part: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(context.all_gather(part, 0), [None, *part.shape[1:]])  # The collective loses the shape.


def _aligned(weight: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    weight = tf.cast(weight, tf.float32)
    while weight.shape.rank > values.shape.rank:
        weight = tf.squeeze(weight, -1)
    while weight.shape.rank < values.shape.rank:
        weight = weight[..., None]
    return weight
