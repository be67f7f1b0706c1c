"""NT-Xent, the normalised temperature-scaled cross-entropy of Chen et al. (2020)."""

from typing import NamedTuple

import tensorflow as tf

from expkit.vision.classifier import accuracy

_MASK = -1e9


class Contrast(NamedTuple):
    """Float32 scalars, each a mean over this replica's examples.

    Attributes:
        loss: NT-Xent.
        accuracy: How often a first view is nearest to its partner, among all second views.
        entropy: Of the softmax over those second views, in nats.
    """

    loss: tf.Tensor
    accuracy: tf.Tensor
    entropy: tf.Tensor


def nt_xent(view_a: tf.Tensor, view_b: tf.Tensor, temperature: float, normalize: bool = True) -> tf.Tensor:
    """Returns the scalar loss for projections [batch, width], whose rows i are two views of one example.

    Each view must pick out its partner among the other 2B − 1 views of the global batch. The two directions are
    summed, as in google-research/simclr, so chance is 2 ln(2B − 1): twice the figure of the paper's equation.

    In replica context the negatives come from all replicas, which must hold equal shares, and gradients flow back to
    them. The mean of the replicas' losses is then the loss of the global batch.

    Args:
        normalize: Compare by cosine. Otherwise, by dot product.
    """
    return contrast(view_a, view_b, temperature, normalize).loss


def contrast(view_a: tf.Tensor, view_b: tf.Tensor, temperature: float, normalize: bool = True) -> Contrast:
    """Returns `nt_xent` with the figures that are logged beside it."""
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
        return tf.nn.sparse_softmax_cross_entropy_with_logits(places, tf.concat([other_view, same_view + itself], 1))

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
    """Returns both views of the global batch, and the rows of it that are this replica's."""
    count = tf.shape(view_a)[0]
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return view_a, view_b, tf.range(count)
    both = context.all_gather(tf.stack([view_a, view_b], axis=1), axis=0)
    return both[:, 0], both[:, 1], tf.range(count) + tf.cast(context.replica_id_in_sync_group, tf.int32) * count
