"""Looks in a traced step for state that a checkpoint would miss, and for ops that are known to be wrong."""

import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from expkit.errors import UsageError
from expkit.runtime import onednn
from expkit.session.session import Session

_STATEFUL_RANDOM = re.compile(
    r"Random(?!Dataset)\w+|\w*(?<!Stateless)(?<!StatelessParameterized)TruncatedNormal|Multinomial"
)
_PYTHON_CALLS = ("PyFunc", "EagerPyFunc")
USE_RANDOM = "Draw from the `Random` that the task is given, or from a Keras layer in the model."


def require_known_variables(function: Any, session: Session, others: Sequence[tf.Variable]) -> None:
    """Refuses a step that uses variables which would be neither trained nor saved."""
    container = session.strategy.extended.value_container
    known = {id(variable.value) for variable in session.model.variables} | set(map(id, others))
    strangers = sorted({v.name.removesuffix(":0") for v in function.variables if id(container(v)) not in known})
    task = type(session.task).__name__
    if any("seed_generator" in name for name in strangers):
        raise UsageError(f"{task}.loss draws from a Keras seed generator that is not part of its model. {USE_RANDOM}")
    if strangers:
        raise UsageError(
            f"{task}.loss uses variables that are not in the model which `build` returns, so they would be neither "
            f"trained nor saved: {', '.join(strangers[:10])}."
        )


def stateful_random_ops(function: Any) -> list[str]:
    """Names the ops in a concrete function whose random stream starts over in a new process."""
    return [name for name in _op_types(function) if _STATEFUL_RANDOM.fullmatch(name)]


def faulty_convolutions(graph: tf.Graph) -> list[str]:
    """Names the gradient ops that the bug in `expkit.runtime.onednn` affects."""
    gradients = (op for op in graph.get_operations() if re.fullmatch(r"Conv\dDBackpropFilter\w*", op.type))
    known = (op for op in gradients if op.outputs[0].shape.is_fully_defined())
    return [op.name for op in known if onednn.is_at_fault(op.outputs[0].shape, op.get_attr("strides"))]


def calls_python(function: Any) -> bool:
    return any(name in _PYTHON_CALLS for name in _op_types(function))


def _op_types(function: Any) -> list[str]:
    if function is None:  # The step runs eagerly.
        return []
    graph = function.graph.as_graph_def()
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    return sorted({node.op for node in nodes})
