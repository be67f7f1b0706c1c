"""A gradient of max pooling that XLA compiles with op determinism on. It refuses TensorFlow's own."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from expkit.runtime import internals, tracing


def use_compilable_gradient() -> None:
    """Applies to every max pooling, in a layer or not, until the run ends."""
    for op_type in ("MaxPool", "MaxPool3D"):
        internals.replace_gradient(op_type, lambda original: functools.partial(_gradient, original))


def _gradient(original: Callable[..., tf.Tensor], op: Any, upstream: tf.Tensor) -> tf.Tensor:
    is_refused = internals.is_op_determinism_enabled() and (internals.in_xla() or tracing.is_in_pieces())
    if not is_refused or op.get_attr("padding") == b"EXPLICIT":
        return original(op, upstream)
    return _to_first_maxima(op.inputs[0], op.outputs[0], upstream, op.get_attr("ksize"), op.get_attr("strides"))


def _to_first_maxima(
    inputs: tf.Tensor, maxima: tf.Tensor, upstream: tf.Tensor, window: list[int], strides: list[int]
) -> tf.Tensor:
    """Sends each window's gradient to its first maximum in row-major order, as TensorFlow does.

    It handles one place of all windows at a time. That takes only slices and pads, which XLA fuses, and no scatter.
    """
    sides, counts = tracing.sides_of(inputs), tracing.sides_of(maxima)
    spans = [(count - 1) * stride + 1 for count, stride in zip(counts, strides, strict=True)]
    missing = [tf.maximum(span + size - 1 - side, 0) for span, size, side in zip(spans, window, sides, strict=True)]
    before = [count // 2 for count in missing]
    margins = [[first, count - first] for first, count in zip(before, missing, strict=True)]
    padded = tf.pad(inputs, margins, constant_values=float("-inf"))
    taken, parts = tf.zeros_like(maxima, tf.bool), []
    for begin in itertools.product(*map(range, window)):
        end = [first + span for first, span in zip(begin, spans, strict=True)]
        is_maximum = tf.equal(tf.strided_slice(padded, begin, end, strides), maxima)
        share = tf.where(is_maximum & ~taken, upstream, tf.zeros_like(upstream))
        parts.append(
            tf.raw_ops.StridedSliceGrad(shape=tracing.sides_of(padded), begin=begin, end=end, strides=strides, dy=share)
        )
        taken |= is_maximum
    return tf.ensure_shape(tf.slice(tf.add_n(parts), before, sides), inputs.shape)
