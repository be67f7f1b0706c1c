"""Compiles pieces of augmentation with XLA where the step as a whole is not compiled, as on a CPU.

Op by op, each of the dozens of passes over a large batch goes through main memory.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from expkit.runtime import internals
from expkit.runtime.tracing import graph, op_by_op_on_cpu

_LEAST_VALUES = 2**17  # A smaller batch stays in the cache, and would not repay the half second of compiling.


def fused(function: Callable[..., tf.Tensor], instead: Callable[..., tf.Tensor] | None = None) -> Callable[..., Any]:
    """Returns `function`, which takes a batch first and then tensors or hashable values, compiled where that pays.

    Args:
        instead: Gives the same result, and is compiled in its place.
    """
    compiled = graph(instead or function, jit_compile=True)

    @functools.wraps(function)
    def call(batch: tf.Tensor, *arguments: Any, **keywords: Any) -> tf.Tensor:
        pays = (tf.TensorShape(batch.shape).num_elements() or 0) >= _LEAST_VALUES and op_by_op_on_cpu()
        # XLA cannot differentiate the loops of `one_by_one`.
        pays = pays and not (tf.is_tensor(batch) and internals.is_differentiated(batch))
        return (compiled if pays else function)(batch, *arguments, **keywords)

    return call


def one_by_one(change: Callable[..., tf.Tensor], planes: tf.Tensor, *draws: tf.Tensor) -> tf.Tensor:
    """Calls `change` with each example, as a batch of one, and its row of each of `draws`, [batch or 1, ...].

    An example then stays in the cache, and can branch past what it does not need. An accelerator would crawl.
    """
    rows = [tf.broadcast_to(draw, [planes.shape[0], *draw.shape[1:]]) for draw in draws]
    return tf.map_fn(lambda row: change(row[0][None], *row[1:])[0], [planes, *rows], fn_output_signature=planes.dtype)
