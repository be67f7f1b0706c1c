"""One update of a training step, over all replicas: the gradient tape, accumulation and XLA."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from expkit.data import Features
from expkit.errors import UsageError
from expkit.randomness import Purpose, Random, fold
from expkit.runtime import batch_norm, internals, replica
from expkit.runtime.tracing import graph, hook
from expkit.session.builder import BuiltModel
from expkit.task import Step
from expkit.training.descent import Descent, Gradients

LOSS = "train/total_loss"


class Outcome(NamedTuple):
    """What an update reports. Its vectors are empty if it has not run.

    Attributes:
        logs: The values of `UpdateStep.names`, averaged over all replicas.
        sizes: For each variable, a number that is finite if its gradient and update are, on this worker's replicas.
        gradients: The gradient of each of `UpdateStep.watched`.
    """

    logs: tf.Tensor
    sizes: tf.Tensor
    gradients: list[tf.Tensor]


class UpdateStep:
    """Builds the ops of the update at `place` among those of a step.

    Args:
        xla: Compile the whole update, or with several replicas or accumulation, each replica's loss and gradients.
        finish: Called in replica context after the optimizer, with the step's number, and compiled with it.

    Attributes:
        names: The logs, once it has been traced or run. The loss comes first.
        reached: Whether the loss depends on each of the variables, by then.
        buffers: The gradient accumulators. They are zero between steps, so no checkpoint has them.
    """

    def __init__(
        self, built: BuiltModel, descent: Descent, place: int, xla: bool, finish: Callable[[tf.Tensor], None] | None
    ) -> None:
        self._built, self.descent, self._place, self._finish = built, descent, place, finish
        self._passes = built.experiment.accumulation_steps
        self._share = built.budget.batch_size // built.devices.replicas
        self._statistics = batch_norm.local_statistics(built.model) if built.devices.replicas > 1 else []
        self.loss_name = f"train/{descent.declared.name}_loss" if descent.declared.name else LOSS
        self.names: list[str] = []
        self.watched = descent.weights if built.experiment.histograms else []
        self.reached: list[bool] = []
        with built.devices.strategy.scope():
            self.buffers = [_buffer(weight) for weight in descent.weights if self._passes > 1]

        def compiled(function: Callable[..., Any], wanted: bool) -> Callable[..., Any]:
            return graph(function, jit_compile=True) if wanted else function

        # XLA cannot compile communication between replicas, which the optimizer needs.
        self.is_alone = built.devices.replicas == 1 and self._passes == 1
        self.on_replica = compiled(self._on_replica, xla and self.is_alone)
        self.differentiate = compiled(self._gradients, xla and not self.is_alone)

    def __call__(self, batch: Any, number: tf.Tensor, rate: tf.Tensor) -> Outcome:
        """Runs in cross-replica context."""
        strategy = self._built.devices.strategy
        if self._passes == 1:
            logs, (sizes, gradients) = strategy.run(self.on_replica, (batch, number, rate))
            logs = strategy.experimental_local_results(logs)[0]
        else:
            logs = self._accumulate(batch, number)
            sizes, gradients = strategy.run(self._apply_accumulated, (number, rate))
        first, *others = strategy.experimental_local_results(sizes)
        return Outcome(logs, sum(others, first), [strategy.reduce("SUM", one, axis=None) for one in gradients])

    def not_run(self) -> Outcome:
        return Outcome(tf.zeros([0]), tf.zeros([0]), [tf.zeros(weight.shape, weight.dtype) for weight in self.watched])

    def context(self, number: tf.Tensor, positions: tf.Tensor) -> Step:
        built = self._built
        key = fold(built.key(Purpose.LATER_UPDATES), self._place) if self._place else built.key(Purpose.TRAINING)
        random = Random(fold(key, number), positions)
        return Step(number, self._built.budget.total_steps, random)

    def _on_replica(self, batch: Features, number: tf.Tensor, rate: tf.Tensor) -> Any:
        logs, gradients = self._pass(batch, number, 0)
        return logs, self._apply(gradients, number, rate)

    def _pass(self, batch: Features, number: tf.Tensor, index: tf.Tensor | int) -> tuple[tf.Tensor, Gradients]:
        """Returns the mean logs of all replicas, and this one's gradients, for one part of each replica's share."""
        built, rows = self._built, self._share // self._passes
        positions = replica.positions(0, self._share)

        def part(values: tf.Tensor) -> tf.Tensor:
            # Neither `tf.gather` nor `tf.slice` has a GPU kernel for uint8.
            sizes = [size or tf.shape(values)[axis] for axis, size in enumerate(values.shape[1:], start=1)]
            return tf.reshape(values, [self._passes, rows, *sizes])[index]

        if self._passes > 1:
            batch, positions = tf.nest.map_structure(part, (batch, positions))
        moment = fold(number, index, self._place) if self._place else fold(number, index)
        replica.reseed_layers(built.model, built.key(Purpose.LAYERS, Purpose.TRAINING), moment)
        logs, gradients = self.differentiate(batch, number, positions)
        return self._averaged(logs) if built.devices.replicas > 1 else logs, gradients

    def _averaged(self, logs: tf.Tensor) -> tf.Tensor:
        """Averages the logs over replicas and, in the same all-reduce, the statistics of per-replica batch norm."""
        own = [logs, *(tf.cast(variable.value, tf.float32) for variable in self._statistics)]
        means = tf.distribute.get_replica_context().all_reduce("MEAN", tf.concat(own, 0))
        logs, *statistics = tf.split(means, [part.shape[0] for part in own])
        for variable, mean in zip(self._statistics, statistics, strict=True):
            variable.assign(mean)
        return logs

    def _gradients(self, batch: Features, number: tf.Tensor, positions: tf.Tensor) -> tuple[tf.Tensor, Gradients]:
        model, descent, name = self._built.model, self.descent, self.descent.declared.name
        if name:  # This update may skip submodels, whose added losses would then be the previous update's.
            internals.clear_added_losses(model)
        with tf.GradientTape() as tape:
            returned = hook(descent.declared.loss)(model, batch, self.context(number, positions))
            loss, logs = _checked(returned, descent.title)
            loss = sum((tf.reduce_sum(tf.cast(penalty, loss.dtype)) for penalty in descent.penalties()), loss)
            objective = descent.objective(loss)
        gradients = tape.gradient(objective, descent.weights)
        self.reached = [gradient is not None for gradient in gradients]
        if not any(self.reached):
            task = type(self._built.task).__name__
            raise UsageError(
                f"The loss of {task} depends on no trainable variable of its {f'update {name!r}' if name else 'model'}."
            )
        self.names = [self.loss_name, *(f"train/{log}" for log in logs)]
        return tf.stack([tf.cast(value, tf.float32) for value in (loss, *logs.values())]), gradients

    def _apply(self, gradients: Gradients, number: tf.Tensor, rate: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        watched = [
            tf.zeros_like(variable) if gradient is None else self.descent.unscaled(tf.convert_to_tensor(gradient))
            for variable, gradient in zip(self.watched, gradients, strict=False)
        ]
        self.descent.apply(gradients, rate)
        # With a loss scale, an overflow is routine, and its step is skipped.
        sizes = (
            tf.zeros([0])
            if self.descent.is_scaled
            else tf.stack(list(map(self._size, gradients, self.descent.weights)))
        )
        if self._finish:
            self._finish(number)
        return sizes, watched

    def _size(self, gradient: Any, updated: Any) -> tf.Tensor:
        """Looks at the updated variable where that shows the same.

        A second use of a dense gradient would change the order in which TensorFlow adds up its terms, and so the bits.
        """
        if gradient is None:
            return tf.zeros([])
        if isinstance(gradient, tf.IndexedSlices):
            values = gradient.values
        else:  # Clipping by the global norm spreads one NaN to all variables.
            values = gradient if self._built.experiment.global_clip_norm else updated.value
        return tf.cast(tf.nn.l2_loss(values), tf.float32)

    def _accumulate(self, batch: Any, number: tf.Tensor) -> tf.Tensor:
        strategy = self._built.devices.strategy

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

    def _apply_accumulated(self, number: tf.Tensor, rate: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        sums = [tf.identity(buffer) if used else None for buffer, used in zip(self.buffers, self.reached, strict=True)]
        for buffer in self.buffers:
            buffer.assign(tf.zeros(buffer.shape, buffer.dtype))
        return self._apply(sums, number, rate)


def _buffer(like: Any) -> tf.Variable:
    """Returns a variable of zeros, with a separate copy on each replica."""
    return tf.Variable(
        tf.zeros(like.shape, like.dtype),
        trainable=False,
        synchronization=tf.VariableSynchronization.ON_READ,
        aggregation=tf.VariableAggregation.SUM,
    )


def _checked(returned: Any, title: str) -> tuple[tf.Tensor, Features]:
    if not (isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], dict)):
        raise UsageError(f"{title} must return the loss and a dict of logs, as in `return loss, {{}}`.")
    loss, logs = returned
    if "total_loss" in logs:
        raise UsageError(f"{title} cannot log 'total_loss': the loop logs the loss under that name.")
    for name, value in {"the loss": loss, **logs}.items():
        if (shape := tf.convert_to_tensor(value).shape).rank:
            raise UsageError(f"{title}: {name} has shape {shape}. Return its mean over the batch.")
    return tf.cast(loss, tf.float64 if loss.dtype == tf.float64 else tf.float32), logs
