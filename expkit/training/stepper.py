"""Runs training steps in compiled blocks."""

import functools
import logging
from typing import Any

import numpy as np
import tensorflow as tf

from expkit import data
from expkit.errors import RunError, UsageError
from expkit.runtime import device_memory
from expkit.runtime.tracing import graph
from expkit.session import graph_checks
from expkit.session.session import Session
from expkit.task import Task
from expkit.training import compiling
from expkit.training.step import LOSS, TrainStep
from expkit.training.update import Update

log = logging.getLogger(__name__)


class Stepper:
    """Trains on from `first_step`. How the steps are grouped into blocks never changes the result.

    Attributes:
        names: The logs of a step.
        graph: The graph of one step.
        gradients: With `Experiment.histograms`, those of the last step, one per trainable variable.
    """

    def __init__(self, session: Session, update: Update, first_step: int) -> None:
        self._session, self._update = session, update
        self.graph: Any = None
        self.gradients: list[tf.Tensor] = []
        self.step, self._is_compiled = self._compiled_step()
        try:
            self._trace(first_step)
        except (TypeError, RuntimeError) as error:
            if not self._is_compiled:
                raise
            # A layer that leaves a tensor behind, as `add_loss` does, cannot be compiled apart from the loss.
            self.step, self._is_compiled = self._uncompiled_step(str(error).strip().partition("\n")[0])
            self._trace(first_step)
        self.names = [*self.step.names, "learning_rate"]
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
        steps = graph(functools.partial(self._steps, self._iterator))
        self.traced = steps.get_concrete_function(*_arguments(first_step, 1, 1.0))

    def batches(self, first_step: int, context: tf.distribute.InputContext) -> tf.data.Dataset:
        return self._session.training_batches(first_step, context)

    def run(self, step: int, count: int, rate_scale: float) -> dict[str, float]:
        """Takes the `count` steps after `step`, and returns the logs of the last, averaged over replicas."""
        with data.reading(self._session.train_source), device_memory.explained(*_memory_advice(self._session)):
            reached, values, self.gradients = self.traced(*_arguments(step, count, rate_scale))
            logs = dict(zip(self.names, values.numpy().tolist(), strict=True))
        if not np.isfinite(logs[LOSS]):
            raise RunError(
                f"The loss is {logs[LOSS]} at step {int(reached)}, so training has stopped; earlier checkpoints are "
                "untouched. Look for a learning rate that is too high, or NaN in the data."
            )
        return logs

    def preview(self) -> dict[str, np.ndarray]:
        """Returns the task's pictures of the first batch."""
        session = self._session
        if type(session.task).preview is Task.preview:
            return {}
        # Eagerly: it runs once, and tracing it would take longer.
        context = self.step.context(tf.constant(0, tf.int64), tf.range(session.budget.batch_size, dtype=tf.int64))
        with data.reading(session.train_source):
            batch = next(iter(self.batches(0, tf.distribute.InputContext())))
        return {name: np.asarray(images) for name, images in session.task.preview(batch, context).items()}

    def lowered(self, stage: str) -> str:
        """Returns the whole step of one replica as a single XLA program, at a stage such as 'stablehlo'."""
        return compiling.lowered(self._session, self.step, compiling.batch_specs(self._session), stage)

    def _steps(self, iterator: Any, first: tf.Tensor, end: tf.Tensor, rate_scale: tf.Tensor) -> Any:
        def unfinished(number: tf.Tensor, logs: tf.Tensor, _: Any) -> tf.Tensor:
            return tf.logical_and(number < end, tf.math.is_finite(logs[0]))

        def take_step(number: tf.Tensor, *_: Any) -> Any:
            self.graph = tf.compat.v1.get_default_graph()
            rate = self._update.rate(number) * rate_scale
            logs, gradients = self.step(next(iterator), number, rate)
            return number + 1, tf.concat([logs, [rate]], 0), gradients

        # The logs are one vector of unknown length, since learning their names in advance would take a second trace.
        gradients = [tf.zeros(variable.shape, variable.dtype) for variable in self.step.watched]
        shapes = (tf.TensorShape([]), tf.TensorShape([None]), [gradient.shape for gradient in gradients])
        return tf.while_loop(unfinished, take_step, (first, tf.zeros([1]), gradients), shapes, parallel_iterations=1)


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
