"""Batch normalisation on several replicas: over the global batch, or over each replica's own examples."""

import functools

import keras
import tensorflow as tf

from expkit.runtime import internals, process_state


def layers(model: keras.Model) -> list[keras.layers.BatchNormalization]:
    return [layer for layer in internals.all_layers(model) if isinstance(layer, keras.layers.BatchNormalization)]


def set_synchronized(model: keras.Model, synchronized: bool, packed: bool) -> None:
    """Decides whether statistics are taken over all replicas, until the run ends.

    Args:
        packed: Use one all-reduce in the forward pass and one in the backward pass. Keras uses three and two.
    """
    for layer in layers(model):
        process_state.set_attribute(layer, "synchronized", synchronized)
        if synchronized and packed:
            internals.replace_moments(layer, functools.partial(_global_moments, layer.axis))


def _global_moments(axis: int, inputs: tf.Tensor, mask: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
    """Keras's arithmetic, and so its bits. Unlike Keras, it also takes a masked batch over all replicas."""
    rank, channels = inputs.shape.rank, inputs.shape[axis]
    axes = [other for other in range(rank) if other != axis % rank]
    count = tf.size(inputs, tf.int64) // channels
    if mask is not None:
        inputs = tf.where(tf.cast(mask, tf.bool)[..., None], inputs, tf.zeros_like(inputs))
        count = tf.math.count_nonzero(mask)
    own = [tf.reduce_sum(inputs, axes), tf.reduce_sum(tf.square(inputs), axes), tf.cast(count, inputs.dtype)[None]]
    totals = tf.concat(own, 0)
    if context := tf.distribute.get_replica_context():
        totals = context.all_reduce("SUM", totals)
    sums, squares, count = tf.split(totals, [channels, channels, 1])
    mean = tf.math.divide_no_nan(sums, count)
    return mean, tf.maximum(tf.math.divide_no_nan(squares, count) - tf.square(mean), 0.0)


def local_statistics(model: keras.Model) -> list[keras.Variable]:
    """Returns the moving averages that each replica updates from its own examples."""
    own = (layer for layer in layers(model) if layer.trainable and not layer.synchronized)
    return [variable for layer in own for variable in layer.non_trainable_variables]
