"""Trains batch normalisation on a CPU with one fused op for each of the forward and backward passes.

Keras makes a dozen passes over the activations, which only XLA would fuse. They take three times as long.
"""

import functools
from typing import Any

import keras
import tensorflow as tf

from expkit.runtime.tracing import op_by_op_on_cpu

_LEAST_CHANNELS = 8  # On fewer the op is no faster.


def fuse(layer: keras.Layer) -> None:
    """Changes how a `BatchNormalization` computes, and leaves other layers alone. Its function and weights stay."""
    if type(layer) is keras.layers.BatchNormalization and not layer.renorm:
        layer.call = functools.partial(_call, layer)


def _call(layer: keras.layers.BatchNormalization, inputs: Any, training: Any = None, mask: Any = None) -> Any:
    if not (training is True and layer.trainable and mask is None and _suits(layer, inputs)):
        return keras.layers.BatchNormalization.call(layer, inputs, training, mask)
    shape, channels = tf.shape(inputs), inputs.shape[-1]
    outputs, mean, unbiased = tf.compat.v1.nn.fused_batch_norm(
        inputs if inputs.shape.rank == 4 else tf.reshape(inputs, [-1, shape[-3], shape[-2], channels]),
        layer.gamma if layer.scale else tf.ones([channels]),
        layer.beta if layer.center else tf.zeros([channels]),
        epsilon=layer.epsilon,
    )
    # Keras keeps the average of the biased variance.
    count = tf.cast(tf.size(inputs, tf.int64) // channels, tf.float32)
    for average, value in ((layer.moving_mean, mean), (layer.moving_variance, unbiased * ((count - 1) / count))):
        average.assign(average * layer.momentum + value * (1.0 - layer.momentum))
    return outputs if inputs.shape.rank == 4 else tf.ensure_shape(tf.reshape(outputs, shape), inputs.shape)


def _suits(layer: keras.layers.BatchNormalization, inputs: Any) -> bool:
    rank = len(inputs.shape)
    return (
        rank >= 4
        and layer.axis in (-1, rank - 1)
        and (inputs.shape[-1] or 0) >= _LEAST_CHANNELS
        and inputs.dtype == tf.float32
        and layer.dtype_policy.name == "float32"
        and not layer.synchronized
        and op_by_op_on_cpu()
    )
