"""One training step, over all replicas, as a graph."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from expkit.data import Features
from expkit.errors import UsageError
from expkit.randomness import Purpose, Random, fold
from expkit.runtime import batch_norm, process_state, replica
from expkit.runtime.tracing import graph, in_pieces, user_code
from expkit.session.session import Session
from expkit.task import Step
from expkit.training.update import Gradients, Update

LOSS = "train/total_loss"


class TrainStep:
    """Builds the ops of a step.

    Args:
        xla: Compile the whole step, or with several replicas or accumulation, each replica's loss and gradients.
        model_only: With `xla`, compile only the calls of the model, since the rest of the loss crosses replicas.

    Attributes:
        names: The logs, once the step has been traced.
        buffers: The gradient accumulators. They are zero between steps, so no checkpoint has them.
    """

    def __init__(self, session: Session, update: Update, xla: bool, model_only: bool = False) -> None:
        self._session, self._update = session, update
        self._passes = session.experiment.accumulation_steps
        self._share = session.budget.batch_size // session.replicas
        self._model_only = xla and model_only
        self._statistics = batch_norm.local_statistics(session.model) if session.replicas > 1 else []
        self._check()
        self.names: list[str] = []
        self.watched = session.model.trainable_variables if session.experiment.histograms else []
        self._reached: list[bool] = []
        with session.strategy.scope():
            self.buffers = [_buffer(weight) for weight in session.model.trainable_variables if self._passes > 1]

        def compiled(function: Callable[..., Any], wanted: bool) -> Callable[..., Any]:
            return graph(function, jit_compile=True) if wanted else function

        # XLA cannot compile communication between replicas, which the optimizer needs.
        self.is_alone = session.replicas == 1 and self._passes == 1
        self.whole = compiled(self._whole, xla and self.is_alone)
        self.differentiate = compiled(self._gradients, xla and not (self.is_alone or model_only))

    def _check(self) -> None:
        session = self._session
        require_even_shares(session.budget.batch_size, session.replicas, self._passes)
        if self._passes > 1 and session.task.loss_spans_batch:
            raise UsageError(
                f"Experiment.accumulation_steps would change the loss of {type(session.task).__name__}, in which the "
                "examples of a batch depend on each other. Use more replicas or mixed precision to fit the batch."
            )

    def __call__(self, batch: Any, number: tf.Tensor, rate: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Returns the logs as one vector, and the gradients of `watched`. Runs in cross-replica context."""
        strategy = self._session.strategy
        with _model_compiled(self._session.model) if self._model_only else contextlib.nullcontext():
            if self._passes == 1:
                logs, gradients = strategy.run(self.whole, (batch, number, rate))
                logs = strategy.experimental_local_results(logs)[0]
            else:
                logs = self._accumulate(batch, number)
                gradients = strategy.run(self._apply_accumulated, (number, rate))
        return logs, [strategy.reduce("SUM", gradient, axis=None) for gradient in gradients]

    def context(self, number: tf.Tensor, positions: tf.Tensor) -> Step:
        random = Random(fold(self._session.experiment.seed, Purpose.TRAINING, number), positions)
        return Step(number, self._session.budget.total_steps, random)

    def _whole(self, batch: Features, number: tf.Tensor, rate: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        logs, gradients = self._pass(batch, number, 0)
        return logs, self._apply(gradients, number, rate)

    def _pass(self, batch: Features, number: tf.Tensor, index: tf.Tensor | int) -> tuple[tf.Tensor, Gradients]:
        """Returns the mean logs of all replicas, and this one's gradients, for one part of each replica's share."""
        session, rows = self._session, self._share // self._passes
        positions = replica.positions(0, self._share)

        def part(values: tf.Tensor) -> tf.Tensor:
            # Neither `tf.gather` nor `tf.slice` has a GPU kernel for uint8.
            return tf.reshape(values, [self._passes, rows, *values.shape[1:]])[index]

        if self._passes > 1:
            batch, positions = tf.nest.map_structure(part, (batch, positions))
        replica.reseed_layers(session.model, session.experiment.seed, Purpose.TRAINING, fold(number, index))
        logs, gradients = self.differentiate(batch, number, positions)
        return self._averaged(logs) if session.replicas > 1 else logs, gradients

    def _averaged(self, logs: tf.Tensor) -> tf.Tensor:
        """Averages the logs over replicas and, in the same all-reduce, the statistics of per-replica batch norm."""
        own = [logs, *(tf.cast(variable.value, tf.float32) for variable in self._statistics)]
        means = tf.distribute.get_replica_context().all_reduce("MEAN", tf.concat(own, 0))
        logs, *statistics = tf.split(means, [part.shape[0] for part in own])
        for variable, mean in zip(self._statistics, statistics, strict=True):
            variable.assign(mean)
        return logs

    def _gradients(self, batch: Features, number: tf.Tensor, positions: tf.Tensor) -> tuple[tf.Tensor, Gradients]:
        task, model = self._session.task, self._session.model
        with tf.GradientTape() as tape:
            returned = user_code(task.loss)(model, batch, self.context(number, positions))
            loss, logs = _checked(returned, type(task).__name__)
            loss = sum((tf.cast(penalty, loss.dtype) for penalty in model.losses), loss)
            objective = self._update.objective(loss)
        gradients = tape.gradient(objective, model.trainable_variables)
        self._reached = [gradient is not None for gradient in gradients]
        if not any(self._reached):
            raise UsageError(f"The loss of {type(task).__name__} depends on no trainable variable of its model.")
        self.names = [LOSS, *(f"train/{name}" for name in logs)]
        return tf.stack([tf.cast(value, tf.float32) for value in (loss, *logs.values())]), gradients

    def unreached(self) -> list[str]:
        """Names the trainable variables on which the loss does not depend."""
        weights = self._session.model.trainable_variables
        return [weight.path for weight, reached in zip(weights, self._reached, strict=True) if not reached]

    def _apply(self, gradients: Gradients, number: tf.Tensor, rate: tf.Tensor) -> list[tf.Tensor]:
        watched = [
            tf.zeros_like(variable) if gradient is None else self._update.unscaled(tf.convert_to_tensor(gradient))
            for variable, gradient in zip(self.watched, gradients, strict=False)
        ]
        self._update.apply(gradients, rate)
        context = self.context(number, replica.positions(0, self._share))
        user_code(self._session.task.after_update)(self._session.model, context)
        self._update.average(number)
        return watched

    def _accumulate(self, batch: Any, number: tf.Tensor) -> tf.Tensor:
        strategy = self._session.strategy

        def add(batch: Features, index: tf.Tensor) -> tf.Tensor:
            logs, gradients = self._pass(batch, number, index)
            for buffer, gradient in zip(self.buffers, gradients, strict=True):
                if gradient is not None:
                    buffer.assign_add(tf.convert_to_tensor(gradient))
            return logs

        def one_pass(index: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return index + 1, total + strategy.experimental_local_results(strategy.run(add, (batch, index)))[0]

        # The loop is outside `strategy.run`, since batch norm cannot be synchronised inside a replica's own loop.
        shapes = (tf.TensorShape([]), tf.TensorShape([None]))
        start = (tf.constant(0), tf.zeros([1]))
        _, total = tf.while_loop(lambda index, _: index < self._passes, one_pass, start, shapes, parallel_iterations=1)
        return total / self._passes

    def _apply_accumulated(self, number: tf.Tensor, rate: tf.Tensor) -> list[tf.Tensor]:
        sums = [tf.identity(buffer) if used else None for buffer, used in zip(self.buffers, self._reached, strict=True)]
        for buffer in self.buffers:
            buffer.assign(tf.zeros(buffer.shape, buffer.dtype))
        return self._apply(sums, number, rate)


def require_even_shares(batch_size: int, replicas: int, passes: int) -> None:
    """Refuses a global batch that replicas and accumulation steps cannot share, and names what would work."""
    if batch_size % (parts := replicas * passes):
        below = batch_size // parts * parts
        sizes = " or ".join(str(size) for size in (below, below + parts) if size)
        fewer = next((count for count in range(replicas, 0, -1) if not batch_size % (count * passes)), None)
        raise UsageError(
            f"Experiment.batch_size is {batch_size}, which cannot be divided among {replicas} replica(s) and {passes} "
            f"accumulation step(s). Set it to {sizes}" + (f", or use {fewer} replica(s)." if fewer else ".")
        )


@contextlib.contextmanager
def _model_compiled(model: keras.Model) -> Iterator[None]:
    """Has XLA compile each call of `model` within the block, and its gradient."""
    call = user_code(model.call)

    def compiled(*arguments: Any, **options: Any) -> Any:
        # A new function for each call, since the task may change the model between two.
        return graph(lambda: call(*arguments, **options), jit_compile=True)()

    with process_state.restored(), in_pieces():
        process_state.set_attribute(model, "call", compiled)
        yield


def _buffer(like: Any) -> tf.Variable:
    """Returns a variable of zeros, with a separate copy on each replica."""
    return tf.Variable(
        tf.zeros(like.shape, like.dtype),
        trainable=False,
        synchronization=tf.VariableSynchronization.ON_READ,
        aggregation=tf.VariableAggregation.SUM,
    )


def _checked(returned: Any, task: str) -> tuple[tf.Tensor, Features]:
    if not (isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], dict)):
        raise UsageError(f"{task}.loss must return the loss and a dict of logs, as in `return loss, {{}}`.")
    loss, logs = returned
    if "total_loss" in logs:
        raise UsageError(f"{task}.loss cannot log 'total_loss': the loop logs the loss under that name.")
    for name, value in {"the loss": loss, **logs}.items():
        if (shape := tf.convert_to_tensor(value).shape).rank:
            raise UsageError(f"{task}.loss: {name} has shape {shape}. Return its mean over the batch.")
    return tf.cast(loss, tf.float64 if loss.dtype == tf.float64 else tf.float32), logs
