"""Traces code into graphs, and tells that code where it will run.

AutoGraph is applied to users' code and not to expkit's, which has no Python control flow on tensors. Rewriting expkit's
own functions would add seconds to every start.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from expkit.runtime import internals

_in_pieces = False  # Not a context variable, since each replica is traced in a thread of its own.


def graph(function: Callable[..., Any], **options: Any) -> Any:
    """Returns a `tf.function` of expkit's own code, without AutoGraph."""
    return tf.function(function, autograph=False, **options)


def user_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """Applies AutoGraph to a user's hook, so that it can branch and loop on tensors as in any `tf.function`."""
    return internals.with_autograph(function)


def hook(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `user_code` for a call in a graph, and in eager execution the function itself, for debuggers' sake."""
    return function if tf.executing_eagerly() else user_code(function)


def op_by_op_on_cpu() -> bool:
    """Whether the ops that are being traced will run one by one on a CPU, and not be compiled by XLA."""
    devices = tf.distribute.get_strategy().extended.worker_devices if tf.distribute.has_strategy() else ()
    has_gpu = tf.config.get_visible_devices("GPU") or any("GPU" in device for device in devices)
    return not (internals.in_xla() or has_gpu)


def sides_of(tensor: tf.Tensor) -> list[Any]:
    """Returns the shape as integers, with a tensor for each side that the graph leaves open."""
    return [tf.shape(tensor)[axis] if side is None else side for axis, side in enumerate(tensor.shape)]


@contextlib.contextmanager
def in_pieces() -> Iterator[None]:
    """Marks the tracing of a step of which XLA compiles pieces, since it cannot compile the whole."""
    global _in_pieces
    before, _in_pieces = _in_pieces, True
    try:
        yield
    finally:
        _in_pieces = before


def is_in_pieces() -> bool:
    return _in_pieces
