"""Trains batch and instance normalisation on a CPU with one fused op for the forward and for the backward pass.

Keras makes a dozen passes over the activations, which only XLA would fuse. They take three times as long.
"""

import functools
from typing import Any

import keras
import tensorflow as tf

from expkit.runtime.tracing import op_by_op_on_cpu

_LEAST_CHANNELS = 8  # On fewer the op is no faster.
_MOST_VOLUMES = 8  # Each gets an op of its own.


def fuse(layer: keras.Layer, in_bfloat16: bool = False) -> None:
    """Changes how a normalisation computes, and leaves other layers alone. Its function and weights stay."""
    if type(layer) is keras.layers.GroupNormalization and layer.scale and layer.center:
        layer.call = functools.partial(_call_on_volumes, layer)
    if type(layer) is keras.layers.BatchNormalization and not layer.renorm:
        layer.call = functools.partial(_call, layer, in_bfloat16)


def _call(
    layer: keras.layers.BatchNormalization, in_bfloat16: bool, inputs: Any, training: Any = None, mask: Any = None
) -> Any:
    if not (training is True and layer.trainable and mask is None and _suits(layer, inputs, in_bfloat16)):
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


def _call_on_volumes(layer: keras.layers.GroupNormalization, inputs: Any) -> Any:
    """With a group for each channel, it is a batch normalisation of each example's slices."""
    is_few_volumes = len(inputs.shape) == 5 and 0 < (inputs.shape[0] or 0) <= _MOST_VOLUMES
    if not (is_few_volumes and layer.groups == inputs.shape[-1] and _suits(layer, inputs)):
        return keras.layers.GroupNormalization.call(layer, inputs)
    normalize = functools.partial(tf.compat.v1.nn.fused_batch_norm, scale=layer.gamma, offset=layer.beta)
    return tf.stack([normalize(volume, epsilon=layer.epsilon)[0] for volume in tf.unstack(inputs)])


def _suits(layer: keras.Layer, inputs: Any, in_bfloat16: bool = False) -> bool:
    rank = len(inputs.shape)
    types = [("float32", tf.float32), *([("mixed_bfloat16", tf.bfloat16)] if in_bfloat16 else [])]
    return (
        rank >= 4
        and layer.axis in (-1, rank - 1)
        and (inputs.shape[-1] or 0) >= _LEAST_CHANNELS
        and (layer.dtype_policy.name, inputs.dtype) in types
        and not getattr(layer, "synchronized", False)
        and op_by_op_on_cpu()
    )
