"""Applies AutoGraph to users' code and not to expkit's, which has no Python control flow on tensors.

Rewriting expkit's own functions would add seconds to every start.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx, config
from tensorflow.python.autograph.impl import api
from tensorflow.python.ops import control_flow_util

config.CONVERSION_RULES = (config.DoNotConvert("expkit"), *config.CONVERSION_RULES)


def graph(function: Callable[..., Any], **options: Any) -> Any:
    """Is `tf.function` for expkit's own code, whose outermost function would be rewritten in spite of the rule."""
    return tf.function(function, autograph=False, **options)


def user_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a hook branch and loop on tensors as in any `tf.function`, although its caller is not rewritten."""
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    return api.convert(recursive=True, user_requested=False, conversion_ctx=enabled)(function)


def op_by_op_on_cpu() -> bool:
    """Whether the ops that are being made will run as they are: not compiled by XLA, and not on a GPU."""
    compiled = control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())
    return not compiled and not tf.config.get_visible_devices("GPU")
