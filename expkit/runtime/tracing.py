"""Applies AutoGraph to users' code and not to expkit's, which has no Python control flow on tensors.

Rewriting expkit's own functions would add seconds to every start.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from expkit.runtime import internals


def graph(function: Callable[..., Any], **options: Any) -> Any:
    """Returns a `tf.function` of expkit's own code, without AutoGraph."""
    return tf.function(function, autograph=False, **options)


def user_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """Applies AutoGraph to a user's hook, so that it can branch and loop on tensors as in any `tf.function`."""
    return internals.with_autograph(function)


def op_by_op_on_cpu() -> bool:
    """Whether the ops that are being traced will run one by one on a CPU, and not be compiled by XLA."""
    return not internals.in_xla() and not tf.config.get_visible_devices("GPU")
