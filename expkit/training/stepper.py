"""Runs training steps in compiled blocks."""

import functools
import logging
from typing import Any

import numpy as np
import tensorflow as tf

from expkit import data
from expkit.errors import RunError, UsageError
from expkit.runtime.tracing import graph, user_code
from expkit.session import graph_checks
from expkit.session.session import Session
from expkit.task import Task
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
        self.step = TrainStep(session, update, xla=session.prefers_xla)
        self._iterator = iter(session.distribute(functools.partial(self.batches, first_step)))
        if session.prefers_xla and session.experiment.xla == "auto" and (obstacle := self._xla_obstacle()):
            log.info("XLA is off, since the step has an op that it lacks: %s", obstacle)
            self.step = TrainStep(session, update, xla=False)
        steps = graph(functools.partial(self._steps, self._iterator))
        try:
            self.traced = steps.get_concrete_function(*_arguments(first_step, 1, 1.0))
        except RuntimeError as error:
            if not (session.prefers_xla and "merge_call" in str(error)):
                raise
            raise UsageError(
                "Experiment.xla cannot compile a loss that crosses replicas, as batch norm and shared negatives do."
            ) from None
        self.names = [*self.step.names, "learning_rate"]
        saved = [variable.value for group in update.variables.values() for variable in group]
        graph_checks.require_known_variables(self.traced, session, [*saved, *self.step.buffers])

    def batches(self, first_step: int, context: tf.distribute.InputContext) -> tf.data.Dataset:
        session = self._session
        batches = data.training_batches(
            session.train_source,
            seed=session.experiment.seed,
            batch_size=session.budget.batch_size,
            first_step=first_step,
            context=context,
            prepare=user_code(session.task.prepare),
        )
        numeric = [name for name, spec in batches.element_spec.items() if spec.dtype != tf.string]
        if session.experiment.xla is True and len(numeric) < len(batches.element_spec):
            # XLA has no strings, and refuses them as arguments even if the loss never reads them.
            return batches.map(lambda batch: {name: batch[name] for name in numeric})
        return batches

    def run(self, step: int, count: int, rate_scale: float) -> dict[str, float]:
        """Takes the `count` steps after `step`, and returns the logs of the last, averaged over replicas."""
        with data.reading(self._session.train_source):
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
        specs = self.batches(0, tf.distribute.InputContext()).element_spec
        batch = {name: tf.zeros(spec.shape, spec.dtype) for name, spec in specs.items()}
        programs = []

        def lower() -> None:
            whole: Any = self.step.whole
            programs.append(whole.experimental_get_compiler_ir(batch, tf.constant(0, tf.int64), tf.zeros([]))(stage))

        self._session.strategy.run(lower)
        return programs[0]

    def _xla_obstacle(self) -> str | None:
        try:
            self.lowered("hlo")
        except (ValueError, tf.errors.OpError) as error:
            return str(error).strip().splitlines()[0][:200]
        return None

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


def _arguments(step: int, count: int, rate_scale: float) -> tuple[tf.Tensor, ...]:
    return tf.constant(step, tf.int64), tf.constant(step + count, tf.int64), tf.constant(rate_scale, tf.float32)
