"""Runs training steps in compiled blocks."""

import functools
import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from expkit import data
from expkit.errors import RunError, UsageError
from expkit.runtime import device_memory, heap
from expkit.runtime.tracing import graph
from expkit.session import graph_checks
from expkit.session.session import Session
from expkit.task import Task
from expkit.training import compiling, divergence
from expkit.training.step import LOSS, TrainStep
from expkit.training.update import Update
from expkit.training.update_step import Outcome

log = logging.getLogger(__name__)


class Stepper:
    """Trains on from `first_step`. How the steps are grouped into blocks never changes the result.

    Args:
        logs: Those of the step before, from which an update that is not due keeps its own.

    Attributes:
        names: The logs of a step. In eager execution, the task's are unknown.
        traced: The concrete function of a block, or None in eager execution.
        graph: The graph of one step, likewise.
        gradients: With `Experiment.histograms`, the latest of the last block, one for each variable in `watched`.
    """

    def __init__(
        self, session: Session, update: Update, first_step: int, logs: Mapping[str, float] | None = None
    ) -> None:
        self._session, self._update, self._logs = session, update, dict(logs or {})
        self.graph: Any = None
        self.traced: Any = None
        self.gradients: list[tf.Tensor] = []
        self.watched: list[Any] = []
        self._last: list[Outcome] = []
        self.step, self._is_compiled = self._compiled_step()
        try:
            self._trace(first_step)
        except (TypeError, RuntimeError) as error:
            if not self._is_compiled:
                raise
            # A layer that leaves a tensor behind, as `add_loss` does, cannot be compiled apart from the loss.
            self.step, self._is_compiled = self._uncompiled_step(str(error).strip().partition("\n")[0])
            self._trace(first_step)
        self.names = list(dict.fromkeys([LOSS, *self.step.names, "learning_rate"]))
        if self.traced:
            saved = [variable.value for group in update.variables.values() for variable in group]
            graph_checks.require_known_variables(self.traced, session, [*saved, *self.step.buffers])

    def _compiled_step(self) -> tuple[TrainStep, bool]:
        """Returns the step with as much of XLA as the config wants and the step allows, and whether that is any."""
        session, step = self._session, TrainStep(self._session, self._update, xla=self._session.prefers_xla)
        if not session.prefers_xla or "TPU" in session.devices[0]:
            return step, session.prefers_xla
        verdict = compiling.judge(session, step, compiling.batch_specs(session))
        # On GPUs alone, TensorFlow can compile an all-reduce. That has not been tested, so 'auto' does not try it.
        if verdict.needs_all_reduce and session.experiment.xla is True and "CPU" not in session.devices[0]:
            return step, True
        if verdict.extent is compiling.Extent.NOTHING:
            return self._uncompiled_step(verdict.obstacle)
        log.info("XLA compiles %s.", verdict.extent.value)
        if verdict.extent is compiling.Extent.MODEL:
            return TrainStep(session, self._update, xla=True, model_only=True), True
        return step, True

    def _uncompiled_step(self, obstacle: str) -> tuple[TrainStep, bool]:
        if self._session.experiment.xla is True:
            raise UsageError(f"Experiment.xla is True, but XLA cannot compile the step: {obstacle}.")
        log.info("XLA is off: %s.", obstacle)
        return TrainStep(self._session, self._update, xla=False), False

    def _trace(self, first_step: int) -> None:
        def batches(context: tf.distribute.InputContext) -> tf.data.Dataset:
            dataset = self.batches(first_step, context)
            has_strings = len(compiling.numeric(dataset.element_spec)) < len(dataset.element_spec)
            return dataset.map(compiling.numeric) if self._is_compiled and has_strings else dataset

        self._iterator = iter(self._session.distribute(batches))
        self._block = functools.partial(self._steps, self._iterator)
        if not self._session.experiment.eager:
            self._block = self.traced = graph(self._block).get_concrete_function(*_arguments(first_step, 1, 1.0))

    def batches(self, first_step: int, context: tf.distribute.InputContext) -> tf.data.Dataset:
        return self._session.training_batches(first_step, context)

    def run(self, step: int, count: int, rate_scale: float) -> dict[str, float]:
        """Takes the `count` steps after `step`, and returns the latest logs of each update, averaged over replicas."""
        with data.reading(self._session.train_source), device_memory.explained(*_memory_advice(self._session)):
            reached, rate, before, last = self._block(*_arguments(step, count, rate_scale))
            logs = self._latest_logs(last) | {"learning_rate": float(rate)}
        if not self._session.train_source.only_copies:
            heap.trim()
        if not math.isfinite(logs[LOSS]):
            before = self._last if self._last and int(reached) == step + 1 else before
            raise RunError(
                f"The loss is {logs[LOSS]} at step {int(reached)}, so training has stopped; earlier checkpoints are "
                f"untouched. {divergence.explain(self.step.parts, before, last, int(reached))} Look for a learning "
                "rate that is too high, or NaN in the data. With Experiment.eager = True, you can step through it."
            )
        ran = [(part, outcome) for part, outcome in zip(self.step.parts, last, strict=True) if len(outcome.logs)]
        self.watched = [variable for part, _ in ran for variable in part.watched]
        self.gradients = [gradient for _, outcome in ran for gradient in outcome.gradients]
        self._logs, self._last = logs, last
        return logs

    def _latest_logs(self, outcomes: list[Outcome]) -> dict[str, float]:
        logs, losses = {LOSS: 0.0}, []
        for part, outcome in zip(self.step.parts, outcomes, strict=True):
            if values := outcome.logs.numpy().tolist():
                logs.update(zip(part.names, values, strict=True))
            else:  # An update that has not yet run eagerly in this process has no names.
                names = part.names or [name for name in self._logs if name not in (*self.step.names, "learning_rate")]
                logs.update({name: self._logs[name] for name in names if name in self._logs})
            losses.append(logs.get(part.loss_name, 0.0))
        return logs | {LOSS: sum(losses[1:], losses[0])}

    def preview(self) -> dict[str, np.ndarray]:
        """Returns the task's pictures of the first batch."""
        session = self._session
        if type(session.task).preview is Task.preview:
            return {}
        # Eagerly: it runs once, and tracing it would take longer.
        context = self.step.context(tf.constant(0, tf.int64), tf.range(session.budget.batch_size, dtype=tf.int64))
        with data.reading(session.train_source):
            batch = next(iter(session.training_batches(0, tf.distribute.InputContext(), raw=True)))
        return {name: np.asarray(images) for name, images in session.task.preview(batch, context).items()}

    def lowered(self, stage: str) -> str:
        """Returns the whole step of one replica as a single XLA program, at a stage such as 'stablehlo'."""
        return compiling.lowered(self._session, self.step, compiling.batch_specs(self._session), stage)

    def _steps(self, iterator: Any, first: tf.Tensor, end: tf.Tensor, rate_scale: tf.Tensor) -> Any:
        """Returns the step that it reached, the last rate, and the outcomes of the last two steps."""

        def unfinished(number: tf.Tensor, _rate: tf.Tensor, _before: Any, last: list[Outcome]) -> tf.Tensor:
            losses = [tf.reduce_sum(outcome.logs[:1]) for outcome in last]
            return tf.logical_and(number < end, tf.math.is_finite(sum(losses[1:], losses[0])))

        def take_step(number: tf.Tensor, _rate: tf.Tensor, _before: Any, last: list[Outcome]) -> Any:
            self.graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
            rate = self._update.rate(number) * rate_scale
            before = [outcome._replace(gradients=[]) for outcome in last]
            return number + 1, rate, before, self.step.advance(next(iterator), number, rate, last)

        # The logs are vectors of unknown length, since learning their names in advance would take a second trace.
        last = [part.not_run() for part in self.step.parts]
        start = (first, tf.zeros([]), [outcome._replace(gradients=[]) for outcome in last], last)
        shapes = tf.nest.map_structure(lambda one: tf.TensorShape([None]) if one.shape == [0] else one.shape, start)
        return tf.while_loop(unfinished, take_step, start, shapes, parallel_iterations=1)


def _memory_advice(session: Session) -> tuple[str, str]:
    size, passes = session.budget.batch_size, session.experiment.accumulation_steps
    work = f"training on a batch of {size}, of which a device holds {size // session.replicas // passes} at a time"
    accumulate = "Raise Experiment.accumulation_steps, which splits the batch into parts."
    if session.task.loss_spans_batch:
        accumulate = "Experiment.accumulation_steps cannot help, since this loss needs the whole batch. More GPUs can."
    halve = "Mixed precision (Experiment.precision = 'auto') about halves the activations."
    if session.precision != "float32":
        halve = "Mixed precision is on already."
    return work, f"{accumulate} {halve} Otherwise lower Experiment.batch_size."


def _arguments(step: int, count: int, rate_scale: float) -> tuple[tf.Tensor, ...]:
    return tf.constant(step, tf.int64), tf.constant(step + count, tf.int64), tf.constant(rate_scale, tf.float32)
