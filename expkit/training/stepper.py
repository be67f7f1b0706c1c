"""Runs training steps in compiled blocks."""

import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from expkit import data
from expkit.errors import Diverged, UsageError
from expkit.protocols import Previews
from expkit.runtime import device_memory, machine
from expkit.runtime.tracing import graph
from expkit.session.builder import BuiltModel
from expkit.session.datasets import DataSets
from expkit.training import compiling
from expkit.training.step import TrainStep
from expkit.training.update_step import LOSS, Outcome, UpdateStep
from expkit.training.updater import Updater

log = logging.getLogger(__name__)

USE_RANDOM = "Draw from the `Random` that the task is given, or from a Keras layer in the model."


class Block:
    """The function that takes a block of steps, on the batches of any iterator like those that `batches` makes.

    Args:
        batches: Takes whether XLA compiles the step, and returns an iterator.

    Attributes:
        traced: The concrete function, or None in eager execution.
        graph: The graph of one step, or None in eager execution.
    """

    def __init__(self, built: BuiltModel, datasets: DataSets, updater: Updater, batches: Callable[[bool], Any]) -> None:
        self._built, self._updater = built, updater
        self.graph: Any = None
        self.traced: Any = None
        self.step, self.is_compiled = self._compiled_step(datasets)
        try:
            self._trace(batches(self.is_compiled))
        except (TypeError, RuntimeError) as error:
            if not self.is_compiled:
                raise
            # A layer that leaves a tensor behind, as `add_loss` does, cannot be compiled apart from the loss.
            self.step, self.is_compiled = self._uncompiled_step(str(error).strip().partition("\n")[0])
            self._trace(batches(self.is_compiled))
        if self.traced:
            saved = [variable.value for group in (*updater.variables.values(), updater.inputs) for variable in group]
            _require_known_variables(self.traced, built, [*saved, *self.step.buffers])

    def __call__(self, iterator: Any, step: int, count: int, rate_scale: float) -> Any:
        """Returns the step that it reached, the last rate, and the outcomes of the last two steps."""
        return (self.traced or self._steps)(iterator, *_arguments(step, count, rate_scale))

    def _compiled_step(self, datasets: DataSets) -> tuple[TrainStep, bool]:
        """Returns the step with as much of XLA as the config wants and the step allows, and whether that is any."""
        built, step = self._built, TrainStep(self._built, self._updater, xla=self._built.devices.prefers_xla)
        if not built.devices.prefers_xla or built.devices.kind == "TPU":
            return step, built.devices.prefers_xla
        verdict = compiling.judge(built, step, datasets.batch_specs())
        # On GPUs alone, TensorFlow can compile an all-reduce. That has not been tested, so 'auto' does not try it.
        if verdict.needs_all_reduce and built.experiment.xla is True and built.devices.kind != "CPU":
            return step, True
        if verdict.extent is compiling.Extent.NOTHING:
            return self._uncompiled_step(verdict.obstacle)
        log.info("XLA compiles %s.", verdict.extent.value)
        if verdict.extent is compiling.Extent.MODEL:
            return TrainStep(built, self._updater, xla=True, model_only=True), True
        return step, True

    def _uncompiled_step(self, obstacle: str) -> tuple[TrainStep, bool]:
        if self._built.experiment.xla is True:
            raise UsageError(f"Experiment.xla is True, but XLA cannot compile the step: {obstacle}.")
        log.info("XLA is off: %s.", obstacle)
        return TrainStep(self._built, self._updater, xla=False), False

    def _trace(self, iterator: Any) -> None:
        self.element_spec = iterator.element_spec
        if not self._built.experiment.eager:
            steps = functools.partial(Block._steps, self)
            self.traced = graph(steps).get_concrete_function(iterator, *_arguments(0, 1, 1.0))

    def _steps(self, iterator: Any, first: tf.Tensor, end: tf.Tensor, rate_scale: tf.Tensor) -> Any:
        rate_at = self._updater.rates()

        def unfinished(number: tf.Tensor, _rate: tf.Tensor, _before: Any, last: list[Outcome]) -> tf.Tensor:
            losses = [tf.reduce_sum(outcome.logs[:1]) for outcome in last]
            return tf.logical_and(number < end, tf.math.is_finite(sum(losses[1:], losses[0])))

        def take_step(number: tf.Tensor, _rate: tf.Tensor, _before: Any, last: list[Outcome]) -> Any:
            self.graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
            rate = rate_at(number) * rate_scale
            before = [outcome._replace(gradients=[]) for outcome in last]
            return number + 1, rate, before, self.step.advance(next(iterator), number, rate, last)

        # The logs are vectors of unknown length, since learning their names in advance would take a second trace.
        last = [part.not_run() for part in self.step.parts]
        start = (first, tf.zeros([]), [outcome._replace(gradients=[]) for outcome in last], last)
        shapes = tf.nest.map_structure(lambda one: tf.TensorShape([None]) if one.shape == [0] else one.shape, start)
        return tf.while_loop(unfinished, take_step, start, shapes, parallel_iterations=1)


class Stepper:
    """Trains on from `first_step`. How the steps are grouped into blocks never changes the result.

    Args:
        logs: The logs of the step before, from which an update that is not due keeps its own.
        block: One that was traced for the same variables, if there is one.

    Attributes:
        names: The logs of a step. In eager execution, the task's are unknown.
        gradients: With `Experiment.histograms`, the latest of the last block, one for each variable in `watched`.
    """

    def __init__(
        self,
        built: BuiltModel,
        datasets: DataSets,
        updater: Updater,
        first_step: int,
        logs: Mapping[str, float],
        block: Block | None = None,
    ) -> None:
        self._built, self._datasets, self._logs = built, datasets, dict(logs)
        self.gradients: list[tf.Tensor] = []
        self.watched: list[Any] = []
        self._last: list[Outcome] = []
        batches = functools.cache(functools.partial(self._batches, first_step))
        if not (block and block.element_spec == batches(block.is_compiled).element_spec):
            block = Block(built, datasets, updater, batches)
        self.block, self._iterator = block, batches(block.is_compiled)
        self.step, self.traced, self.graph = block.step, block.traced, block.graph
        self.names = list(dict.fromkeys([LOSS, *self.step.names, "learning_rate"]))

    def _batches(self, first_step: int, is_compiled: bool) -> Any:
        def batches(context: tf.distribute.InputContext) -> tf.data.Dataset:
            dataset = self._datasets.training_batches(first_step, context)
            has_strings = len(compiling.numeric(dataset.element_spec)) < len(dataset.element_spec)
            return dataset.map(compiling.numeric) if is_compiled and has_strings else dataset

        return iter(self._built.devices.distribute(batches))

    def run(self, step: int, count: int, rate_scale: float) -> dict[str, float]:
        """Takes the `count` steps after `step`, and returns the latest logs of each update, averaged over replicas."""
        with data.reading(self._datasets.training), device_memory.explained(*_memory_advice(self._built)):
            reached, rate, before, last = self.block(self._iterator, step, count, rate_scale)
            logs = self._latest_logs(last) | {"learning_rate": float(rate)}
        if not self._datasets.training.only_copies:
            machine.trim_heap()
        if not math.isfinite(logs[LOSS]):
            before = self._last if self._last and int(reached) == step + 1 else before
            raise Diverged(
                f"The loss is {logs[LOSS]} at step {int(reached)}, so training has stopped; earlier checkpoints are "
                f"untouched. {_explain_divergence(self.step.parts, before, last, int(reached))} Look for a learning "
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
        built = self._built
        if not isinstance(built.task, Previews):
            return {}
        # Eagerly: it runs once, and tracing it would take longer.
        context = self.step.context(tf.constant(0, tf.int64), tf.range(built.budget.batch_size, dtype=tf.int64))
        with data.reading(self._datasets.training):
            batch = next(iter(self._datasets.training_batches(0, tf.distribute.InputContext(), raw=True)))
        return {name: np.asarray(images) for name, images in built.task.preview(batch, context).items()}

    def lowered(self, stage: str) -> str:
        """Returns the whole step of one replica as a single XLA program, at a stage such as 'stablehlo'."""
        return compiling.lowered(self._built, self.step, self._datasets.batch_specs(), stage)


def _memory_advice(built: BuiltModel) -> tuple[str, str]:
    size, passes = built.budget.batch_size, built.experiment.accumulation_steps
    work = (
        f"training on a batch of {size}, of which a device holds {size // built.devices.replicas // passes} at a time"
    )
    accumulate = "Raise Experiment.accumulation_steps, which splits the batch into parts."
    if built.task.loss_spans_batch:
        accumulate = "Experiment.accumulation_steps cannot help, since this loss needs the whole batch. More GPUs can."
    halve = "Mixed precision (Experiment.precision = 'auto') about halves the activations."
    if built.devices.precision != "float32":
        halve = "Mixed precision is on already."
    return work, f"{accumulate} {halve} Otherwise lower Experiment.batch_size."


def _arguments(step: int, count: int, rate_scale: float) -> tuple[tf.Tensor, ...]:
    return tf.constant(step, tf.int64), tf.constant(step + count, tf.int64), tf.constant(rate_scale, tf.float32)


def _require_known_variables(function: Any, built: BuiltModel, others: Sequence[tf.Variable]) -> None:
    """Refuses a step that uses variables which would be neither trained nor saved."""
    container = built.devices.strategy.extended.value_container
    known = {id(variable.value) for variable in built.model.variables} | set(map(id, others))
    strangers = sorted({v.name.removesuffix(":0") for v in function.variables if id(container(v)) not in known})
    task = type(built.task).__name__
    if any("seed_generator" in name for name in strangers):
        raise UsageError(f"{task}.loss draws from a Keras seed generator that is not part of its model. {USE_RANDOM}")
    if strangers:
        raise UsageError(
            f"{task}.loss uses variables that are not in the model which `build` returns, so they would be neither "
            f"trained nor saved: {', '.join(strangers[:10])}."
        )


def _explain_divergence(
    parts: Sequence[UpdateStep], before: Sequence[Outcome], last: Sequence[Outcome], step: int
) -> str:
    """Names the first value that was not finite, in `step` (counted from 1) or in the step `before` it.

    Within an update the logs come before the gradients. A log that was already not finite beside a finite loss and
    finite gradients is no cause.
    """
    idle: set[str] = set()
    for outcomes, when in ((before, f"at step {step - 1}"), (last, "at that step")):
        for part, outcome in zip(parts, outcomes, strict=True):
            values = dict(zip(part.names, np.asarray(outcome.logs).tolist(), strict=False))
            wrong = [name for name, value in values.items() if not np.isfinite(value) and name not in idle]
            if wrong and wrong[0] == part.names[0]:
                first = (wrong[1:] or wrong)[0]
                return f"The first value to go wrong was the log {first}, which is {values[first]} {when}."
            sizes = zip(part.descent.weights, np.asarray(outcome.sizes), strict=False)
            if paths := [weight.path for weight, size in sizes if not np.isfinite(size)]:
                # Gradients flow backwards, so the fault lies between the last of these variables and the loss.
                more = f" and of {len(paths) - 1} earlier variable(s)" if paths[1:] else ""
                cause = f"the gradient or update of {paths[-1]}{more}"
                return f"The first value to go wrong was {cause}, {when}, with a finite loss."
            idle.update(wrong)
    return "The losses of the updates are finite, and their sum is not."
