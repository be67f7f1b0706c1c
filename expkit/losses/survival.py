"""The loss for times to an event, some of them censored."""

import tensorflow as tf

from expkit.losses.loss import Loss, Terms
from expkit.registry import register


@register("loss", "cox")
class Cox(Loss):
    """Cox's negative partial log-likelihood within the global batch, with Breslow's treatment of ties.

    For example i it is −eventᵢ (hᵢ − ln Σ exp hⱼ), summed over the labelled j whose time is at least that of i.
    """

    kinds = ("survival",)
    spans_batch = True

    def __call__(self, target: tf.Tensor, prediction: tf.Tensor) -> Terms:
        labelled = tf.reduce_all(target >= 0, axis=1)
        # A negative time keeps an example without a label out of every risk set that counts.
        time = tf.where(labelled, target[:, 1], -1.0)
        risk = tf.where(labelled, prediction[:, 0], 0.0)
        times, risks = time, risk
        context = tf.distribute.get_replica_context()
        if context and context.num_replicas_in_sync > 1:
            times, risks = tf.unstack(context.all_gather(tf.stack([time, risk], axis=1), axis=0), 2, axis=1)
        # Sorted, since a matrix of pairs would not fit for a whole evaluation set.
        order = tf.argsort(-times)
        at_risk = tf.math.cumulative_logsumexp(tf.gather(risks, order))
        last = tf.searchsorted(tf.gather(-times, order), -time, side="right") - 1
        event = tf.where(labelled, target[:, 0], 0.0)
        return Terms(event * (tf.gather(at_risk, last) - risk), tf.cast(labelled, tf.float32))
