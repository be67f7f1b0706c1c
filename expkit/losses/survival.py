"""The Cox loss for right-censored survival data."""

import tensorflow as tf

from expkit.losses.loss import Loss, Terms
from expkit.registry import register
from expkit.runtime.tracing import op_by_op_on_cpu

_MOST_PAIRED = 2048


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
