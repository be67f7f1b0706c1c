"""NT-Xent, the normalised temperature-scaled cross-entropy of Chen et al. (2020)."""

from typing import NamedTuple

import tensorflow as tf

from expkit.losses.standard import sparse_cross_entropy
from expkit.vision.classifier import accuracy

_MASK = -1e9


class Contrast(NamedTuple):
    """Float32 scalars, each a mean over this replica's examples.

    Attributes:
        loss: The NT-Xent loss.
        accuracy: The fraction of first views whose most similar second view is their own partner.
        entropy: The entropy of the softmax over the second views, in nats.
    """

    loss: tf.Tensor
    accuracy: tf.Tensor
    entropy: tf.Tensor


def nt_xent(view_a: tf.Tensor, view_b: tf.Tensor, temperature: float, normalize: bool = True) -> tf.Tensor:
    """Returns SimCLR's contrastive loss, NT-Xent, as a float32 scalar.

    For a global batch of B examples, each view must identify its partner among the other 2B − 1 views. The two
    directions are summed, as in google-research/simclr, so the loss is twice that of the paper's equation, and is 2
    ln(2B − 1) at chance.

    In replica context, negatives are gathered from all replicas, and gradients flow back to them. Every replica must
    call it with the same batch size. The mean of the replicas' losses is then the loss of the global batch. A task that
    uses it must set `Task.loss_spans_batch`.

    Raises `ValueError` if the views do not both have the shape [batch, width], or if `temperature` is not positive.

    Args:
        view_a: The projections of each example's first view, [batch, width].
        view_b: The projections of the second views, in the same order.
        temperature: The number by which similarities are divided before the softmax.
        normalize: Whether to use cosine similarity. False uses the dot product.
    """
    return contrast(view_a, view_b, temperature, normalize).loss


def contrast(view_a: tf.Tensor, view_b: tf.Tensor, temperature: float, normalize: bool = True) -> Contrast:
    """Returns the loss of `nt_xent`, together with the contrastive accuracy and entropy for logging."""
    view_a, view_b = tf.cast(view_a, tf.float32), tf.cast(view_b, tf.float32)
    if view_a.shape.rank != 2 or not view_a.shape.is_compatible_with(view_b.shape):
        raise ValueError(f"The views must both be [batch, width], and are {view_a.shape} and {view_b.shape}.")
    if not tf.is_tensor(temperature) and not temperature > 0:
        raise ValueError(f"The temperature must be positive, and is {temperature}.")
    if normalize:
        view_a, view_b = tf.math.l2_normalize(view_a, axis=1), tf.math.l2_normalize(view_b, axis=1)
    all_a, all_b, places = _gather(view_a, view_b)
    itself = _MASK * tf.one_hot(places, tf.shape(all_a)[0])

    def similarity(rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
        return tf.matmul(rows, columns, transpose_b=True) / temperature

    def cross_entropy(other_view: tf.Tensor, same_view: tf.Tensor) -> tf.Tensor:
        return sparse_cross_entropy(places, tf.concat([other_view, same_view + itself], 1))

    a_to_b = similarity(view_a, all_b)
    losses = cross_entropy(a_to_b, similarity(view_a, all_a))
    losses += cross_entropy(similarity(view_b, all_a), similarity(view_b, all_b))
    chances = tf.nn.softmax(a_to_b)
    return Contrast(
        loss=tf.reduce_mean(losses),
        accuracy=accuracy(a_to_b, places),
        entropy=-tf.reduce_mean(tf.reduce_sum(chances * tf.math.log(chances + 1e-8), axis=1)),
    )


def _gather(view_a: tf.Tensor, view_b: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns both views of the global batch, and the indices of this replica's rows in it."""
    count = tf.shape(view_a)[0]
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return view_a, view_b, tf.range(count)
    both = context.all_gather(tf.stack([view_a, view_b], axis=1), axis=0)
    return both[:, 0], both[:, 1], tf.range(count) + tf.cast(context.replica_id_in_sync_group, tf.int32) * count
