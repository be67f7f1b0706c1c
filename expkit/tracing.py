"""Applies AutoGraph to users' code and not to expkit's, which has no Python control flow on tensors.

Rewriting expkit's own functions would add seconds to every start.
"""

from collections.abc import Callable
from typing import Any

from tensorflow.python.autograph.core import config
from tensorflow.python.autograph.impl import api

config.CONVERSION_RULES = (config.DoNotConvert("expkit"), *config.CONVERSION_RULES)


def user_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a hook branch and loop on tensors as in any `tf.function`, although its caller is not rewritten."""
    return api.convert(recursive=True, user_requested=False)(function)
