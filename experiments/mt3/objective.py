"""The self-supervised loss."""

import tensorflow as tf


def byol_loss(predictions: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """BYOL's loss (Grill et al., 2020): 2 − 2 × cosine between each view's prediction and its partner's target.

    Both arguments are [2 × pairs, width]: all first views, then all second views. The two directions are summed and
    pairs are averaged, so the loss is from 0 to 8. No derivative of any order reaches `targets`.
    """
    first, second = tf.split(tf.stop_gradient(targets), 2)
    partners = tf.concat([second, first], axis=0)
    cosines = tf.reduce_sum(tf.math.l2_normalize(predictions, axis=1) * tf.math.l2_normalize(partners, axis=1), axis=1)
    return 2 * tf.reduce_mean(2 - 2 * cosines)
