"""Compiles parts of the augmentation with XLA when the step as a whole is not compiled, as on a CPU.

Without fusion, each of the dozens of ops reads and writes the whole batch in main memory.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from expkit.runtime import internals
from expkit.runtime.tracing import graph, is_in_pieces, op_by_op_on_cpu

# A smaller batch fits in the CPU cache, so fusing it would not repay the half second that compilation takes.
_LEAST_VALUES = 2**17


def fused(function: Callable[..., tf.Tensor], instead: Callable[..., tf.Tensor] | None = None) -> Callable[..., Any]:
    """Wraps `function` so that it is compiled with XLA for large batches in an uncompiled step on a CPU.

    It is also compiled in a step on accelerators of which XLA compiles only pieces.

    Args:
        function: Takes a batch, followed by tensors or hashable values.
        instead: An equivalent function to compile for a CPU in place of `function`.
    """
    compiled = graph(instead or function, jit_compile=True)

    @functools.wraps(function)
    def call(batch: tf.Tensor, *arguments: Any, **keywords: Any) -> tf.Tensor:
        if is_in_pieces() and not op_by_op_on_cpu():
            return graph(function, jit_compile=True)(batch, *arguments, **keywords)
        pays = (tf.TensorShape(batch.shape).num_elements() or 0) >= _LEAST_VALUES and op_by_op_on_cpu()
        # XLA cannot differentiate the loops of `one_by_one`.
        pays = pays and not (tf.is_tensor(batch) and internals.is_differentiated(batch))
        return (compiled if pays else function)(batch, *arguments, **keywords)

    return call


def one_by_one(change: Callable[..., tf.Tensor], planes: tf.Tensor, *draws: tf.Tensor) -> tf.Tensor:
    """Calls `change` on each example, as a batch of one, with its row of each of `draws`, [batch or 1, ...].

    On a CPU this keeps the example in the cache and lets it skip operations that it does not need. It would be very
    slow on an accelerator.
    """
    rows = [tf.broadcast_to(draw, [planes.shape[0], *draw.shape[1:]]) for draw in draws]
    return tf.map_fn(lambda row: change(row[0][None], *row[1:])[0], [planes, *rows], fn_output_signature=planes.dtype)
