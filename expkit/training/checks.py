"""Checks before the first step, for errors that would otherwise appear only after hours of training."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from expkit.actions import Action, check_metrics
from expkit.errors import UsageError
from expkit.evaluation.evaluator import Evaluation, Evaluator
from expkit.export.writer import ModelWriter
from expkit.runs import directions
from expkit.runtime import internals, onednn, replica
from expkit.session.builder import BuiltModel
from expkit.training.cadence import Cadence
from expkit.training.stepper import USE_RANDOM, Stepper

log = logging.getLogger(__name__)

_STATEFUL_RANDOM = re.compile(
    r"Random(?!Dataset)\w+|\w*(?<!Stateless)(?<!StatelessParameterized)TruncatedNormal|Multinomial"
)
_PYTHON_CALLS = ("PyFunc", "EagerPyFunc")


def check_before_training(
    writer: ModelWriter,
    cadence: Cadence,
    evaluator: Evaluator,
    actions: Mapping[str, Action],
    stepper: Stepper,
    will_evaluate: bool,
) -> directions.Declared:
    """Evaluates one batch, and checks the actions' metrics, the bindings and the traced step. No weight changes.

    Returns the directions that the metrics have declared.
    """
    spec, built = writer.session.provenance.spec, writer.session.built
    needs_scores = will_evaluate or cadence.eval_every or actions or built.experiment.metrics or spec.unconsumed()
    scores, _, declared, _ = _sample(built, evaluator) if needs_scores else Evaluation({}, {}, {})
    # The logs of a step that is not traced are known only once it has run.
    unknown = [a.metric for a in actions.values() if not stepper.traced and a.metric and a.metric.startswith("train/")]
    check_metrics(actions, [*stepper.names, *unknown, *scores], declared)
    for name, action in actions.items():
        if action.metric in scores and not cadence.eval_every and not action.follows_watcher:
            raise UsageError(f"{name[1:]}.metric is {action.metric}, which needs Experiment.eval_every to be set.")
    if not stepper.traced:
        log.warning("Experiment.eager is slow, and skips the checks of the traced step. Turn it off for real runs.")
        return declared
    if spec.unconsumed():  # The export may be the only code that reads those bindings.
        _ = writer.exporter
    if idle := spec.unconsumed():
        raise UsageError("\n".join(idle))
    if idle := stepper.step.unreached():
        log.warning("The loss does not depend on %d trainable variable(s): %s.", len(idle), ", ".join(idle[:5]))
    uses_onednn = internals.uses_onednn() and built.devices.kind == "CPU"
    if uses_onednn and (ops := _faulty_convolutions(stepper.graph)):
        raise UsageError(
            f"oneDNN can give wrong gradients for a strided 1×1 convolution on few channels, as in {ops[0]}. Use "
            "Keras's own Conv layers with the default Experiment.patches, or set TF_ENABLE_ONEDNN_OPTS=0."
        )
    built.devices.workers.check_signals()
    if ops := stateful_random_ops(stepper.traced):
        log.warning("The step uses %s, so a resume will not repeat it exactly. %s", ", ".join(ops), USE_RANDOM)
    return declared


def _sample(built: BuiltModel, evaluator: Evaluator) -> Evaluation:
    statistics = [variable for variable in built.model.non_trainable_variables if not replica.is_seed_state(variable)]
    before = [variable.value.read_value() for variable in statistics]
    sample = evaluator.sample()
    pairs = zip(statistics, before, strict=True)
    if altered := [new.path for new, old in pairs if not np.array_equal(new.numpy(), old)]:
        raise UsageError(
            f"{type(built.task).__name__}.evaluate changes the model ({altered[0]}), so its scores would depend on the "
            "batches, and training on when it is evaluated. Call the model with training=False."
        )
    return sample


def stateful_random_ops(function: Any) -> list[str]:
    """Names the ops in a concrete function whose random stream starts over in a new process."""
    return [name for name in _op_types(function) if _STATEFUL_RANDOM.fullmatch(name)]


def _faulty_convolutions(graph: tf.Graph) -> list[str]:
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
