"""Runs training steps in compiled blocks."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from expkit import data
from expkit.errors import RunError, UsageError
from expkit.randomness import Purpose
from expkit.task import Step
from expkit.tracing import user_code
from expkit.training import audit, replica
from expkit.training.session import Session
from expkit.training.update import Update

LOSS = "train/total_loss"
RATE = "learning_rate"


class Stepper:
    """Trains on from `first_step`. How the steps are grouped into blocks never changes the result.

    Attributes:
        names: The logs of a step.
        graph: The graph of one step.
        gradients: With `Experiment.histograms`, those of the last step, one per trainable variable.
    """

    def __init__(self, session: Session, update: Update, first_step: int) -> None:
        experiment = session.experiment
        if experiment.batch_size % session.replicas:
            raise UsageError(
                f"Experiment.batch_size is {experiment.batch_size}, which {session.replicas} replicas cannot share."
            )
        self._session = session
        self._update = update
        self._share = experiment.batch_size // session.replicas
        self.names: list[str] = []
        self.graph: Any = None
        self.gradients: list[tf.Tensor] = []
        dataset = session.distribute(functools.partial(self.batches, first_step))
        self._iterator = iter(dataset)
        self._block = tf.function(self._steps)
        self.traced = self._block.get_concrete_function(self._iterator, *_arguments(first_step, 1, 1.0))
        audit.require_known_variables(self.traced, session, update.variables)

    def batches(self, first_step: int, context: tf.distribute.InputContext) -> tf.data.Dataset:
        session = self._session
        return data.training_batches(
            session.train_source,
            seed=session.experiment.seed,
            batch_size=session.experiment.batch_size,
            first_step=first_step,
            context=context,
            prepare=user_code(session.task.prepare),
        )

    def run(self, step: int, count: int, rate_scale: float) -> dict[str, float]:
        """Takes the `count` steps after `step`, and returns the logs of the last, averaged over replicas."""
        with data.reading(self._session.train_source):
            reached, values, self.gradients = self._block(self._iterator, *_arguments(step, count, rate_scale))
            logs = dict(zip(self.names, values.numpy().tolist(), strict=True))
        if not np.isfinite(logs[LOSS]):
            raise RunError(
                f"The loss is {logs[LOSS]} at step {int(reached)}, so training has stopped; earlier checkpoints are "
                "untouched. Look for a rate that is too high, or NaN in the data."
            )
        return logs

    def preview(self) -> dict[str, np.ndarray]:
        """Returns the task's pictures of the first batch."""
        session = self._session

        @tf.function
        def pictures(batch: data.Features) -> data.Features:
            return user_code(session.task.preview)(
                batch, self._context(tf.constant(0, tf.int64), session.experiment.batch_size)
            )

        batches = self.batches(0, tf.distribute.InputContext())
        if not pictures.get_concrete_function(batches.element_spec).structured_outputs:
            return {}
        with data.reading(session.train_source):
            return {name: images.numpy() for name, images in pictures(next(iter(batches))).items()}

    def _steps(self, iterator: Any, first: tf.Tensor, end: tf.Tensor, rate_scale: tf.Tensor) -> Any:
        strategy = self._session.strategy

        def unfinished(step: tf.Tensor, values: tf.Tensor, _: Any) -> tf.Tensor:
            return tf.logical_and(step < end, tf.math.is_finite(values[0]))

        def take_step(step: tf.Tensor, *_: Any) -> Any:
            self.graph = tf.compat.v1.get_default_graph()
            rate = self._update.rate(step) * rate_scale
            values, gradients = strategy.run(self._replica_step, (next(iterator), step, rate))
            values = tf.concat([strategy.reduce("MEAN", values, axis=None), [rate]], 0)
            return step + 1, values, [strategy.reduce("SUM", gradient, axis=None) for gradient in gradients]

        # Logs travel as one vector of unknown length. Their names would take a second trace of the step to learn.
        gradients = [tf.zeros(variable.shape, variable.dtype) for variable in self._watched()]
        shapes = (tf.TensorShape([]), tf.TensorShape([None]), [gradient.shape for gradient in gradients])
        return tf.while_loop(unfinished, take_step, (first, tf.zeros([1]), gradients), shapes, parallel_iterations=1)

    def _replica_step(self, batch: data.Features, step: tf.Tensor, rate: tf.Tensor) -> Any:
        task, model = self._session.task, self._session.model
        replica.reseed_layers(model, self._session.experiment.seed, Purpose.TRAINING, step)
        context = self._context(step, self._share)
        with tf.GradientTape() as tape:
            loss, logs = _checked(user_code(task.loss)(model, batch, context), type(task).__name__)
            loss = sum((tf.cast(penalty, loss.dtype) for penalty in model.losses), loss)
            objective = self._update.objective(loss)
        gradients = tape.gradient(objective, model.trainable_variables)
        if all(gradient is None for gradient in gradients):
            raise UsageError(f"The loss of {type(task).__name__} depends on no trainable variable of its model.")
        watched = [
            tf.zeros_like(variable) if gradient is None else self._update.unscaled(tf.convert_to_tensor(gradient))
            for variable, gradient in zip(self._watched(), gradients, strict=False)
        ]
        self._update.apply(gradients, rate)
        user_code(task.after_update)(model, context)
        self.names = [LOSS, *(f"train/{name}" for name in logs), RATE]
        return tf.stack([tf.cast(value, tf.float32) for value in (loss, *logs.values())]), watched

    def _context(self, step: tf.Tensor, examples: int) -> Step:
        random = replica.training_random(self._session.experiment.seed, step, examples)
        return Step(step, self._session.budget.total_steps, random)

    def _watched(self) -> list[Any]:
        return self._session.model.trainable_variables if self._session.experiment.histograms else []


def _arguments(step: int, count: int, rate_scale: float) -> tuple[tf.Tensor, ...]:
    return tf.constant(step, tf.int64), tf.constant(step + count, tf.int64), tf.constant(rate_scale, tf.float32)


def _checked(returned: Any, task: str) -> tuple[tf.Tensor, data.Features]:
    if not (isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], dict)):
        raise UsageError(f"{task}.loss must return the loss and a dict of logs, as in `return loss, {{}}`.")
    loss, logs = returned
    if "total_loss" in logs:
        raise UsageError(f"{task}.loss cannot log 'total_loss': the loop logs the loss under that name.")
    for name, value in {"the loss": loss, **logs}.items():
        if (shape := tf.convert_to_tensor(value).shape).rank:
            raise UsageError(f"{task}.loss: {name} has shape {shape}. Return its mean over the batch.")
    return tf.cast(loss, tf.float64 if loss.dtype == tf.float64 else tf.float32), logs
