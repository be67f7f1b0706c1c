"""The built-in losses. A position whose label is missing adds nothing to a loss or to its gradient."""

from collections.abc import Sequence

import tensorflow as tf

from expkit.losses.loss import Loss, Terms
from expkit.registry import register
from expkit.runtime import internals
from expkit.runtime.tracing import op_by_op_on_cpu

_MOST_PAIRED = 2048


@register("loss", "l1")
class L1(Loss):
    """The mean absolute difference over all values of an example."""

    kinds = ("values",)

    def __call__(self, target: tf.Tensor, prediction: tf.Tensor) -> Terms:
        errors = tf.abs(tf.ensure_shape(prediction, target.shape) - target)  # Other shapes must not broadcast.
        values = tf.reduce_mean(errors, axis=list(range(1, errors.shape.rank)))
        return Terms(values, tf.ones_like(values))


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
    positions = values.shape[1:-1].num_elements() or tf.reduce_prod(tf.shape(values)[1:-1])
    return tf.reshape(values, [-1, positions, values.shape[-1]])


@register("loss", "cox")
class Cox(Loss):
    """Cox's negative partial log-likelihood within the global batch, with Breslow's treatment of ties.

    The loss of example i is −eventᵢ (hᵢ − ln Σⱼ exp hⱼ), where h is the predicted log risk. The sum runs over the
    labelled examples j whose time is at least that of i.
    """

    kinds = ("survival",)
    spans_batch = True

    def __call__(self, target: tf.Tensor, prediction: tf.Tensor) -> Terms:
        labelled = tf.reduce_all(target >= 0, axis=1)
        # A negative time keeps an unlabelled example out of the risk sets of all labelled examples.
        time = tf.where(labelled, target[:, 1], -1.0)
        risk = tf.where(labelled, prediction[:, 0], 0.0)
        times, risks = time, risk
        context = tf.distribute.get_replica_context()
        if context and context.num_replicas_in_sync > 1:
            times, risks = tf.unstack(context.all_gather(tf.stack([time, risk], axis=1), axis=0), 2, axis=1)
        event = tf.where(labelled, target[:, 0], 0.0)
        return Terms(event * (_log_risk_sets(time, times, risks) - risk), tf.cast(labelled, tf.float32))


def _log_risk_sets(time: tf.Tensor, times: tf.Tensor, risks: tf.Tensor) -> tf.Tensor:
    """Returns ln Σ exp(risks) over the examples that lasted at least as long as each `time`."""
    # The gradient of a gather is a scatter, which XLA makes slowly on a GPU if it has to be deterministic.
    if not op_by_op_on_cpu() and 0 < (times.shape[0] or 0) <= _MOST_PAIRED:
        return tf.reduce_logsumexp(tf.where(times >= time[:, None], risks, risks.dtype.min), axis=1)
    # Sorting avoids a matrix of all pairs, which would not fit in memory for a whole evaluation set.
    order = tf.argsort(-times)
    at_risk = tf.math.cumulative_logsumexp(tf.gather(risks, order))
    return tf.gather(at_risk, tf.searchsorted(tf.gather(-times, order), -time, side="right") - 1)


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
