"""From gradients to new weights: replica and loss scaling, clipping, the optimizer, the moving average."""

import contextlib
from collections.abc import Iterator, Sequence

import keras
import tensorflow as tf

from expkit.errors import UsageError
from expkit.runtime import internals
from expkit.runtime.tracing import user_code
from expkit.session.building import expect
from expkit.session.checkpoint import AVERAGE, Variables
from expkit.session.session import Session

Gradients = Sequence[tf.Tensor | None]

# Keras applies these to each replica's share of the gradient, or keeps their result where no export would see it.
_OURS_INSTEAD = {"use_ema": "ema_decay", "gradient_accumulation_steps": "accumulation_steps"}
_OURS_ON_REPLICAS = {"clipnorm": "clip_norm", "clipvalue": "clip_norm", "global_clipnorm": "global_clip_norm"}


class Update:
    """Owns the optimizer, the learning rate, the loss scale and the moving average of the weights."""

    def __init__(self, session: Session) -> None:
        self._experiment = experiment = session.experiment
        self._replicas = session.replicas
        self._model = session.model
        self._weights = session.model.trainable_variables
        self._schedule = experiment.schedule(session.learning_rate, session.budget)
        self._scaled = session.precision == "mixed_float16"
        with session.strategy.scope(), internals.fresh_names():
            optimizer = expect(experiment.optimizer, keras.optimizers.Optimizer, session.learning_rate)
            for theirs, ours in (_OURS_INSTEAD | (_OURS_ON_REPLICAS if self._replicas > 1 else {})).items():
                if getattr(optimizer, theirs):
                    raise UsageError(
                        f"{experiment.optimizer!r}: Keras's '{theirs}' would give wrong results. Use Experiment.{ours}."
                    )
            self._optimizer = keras.optimizers.LossScaleOptimizer(optimizer) if self._scaled else optimizer
            self._optimizer.build(self._weights)
            self._averages = [_shadow(variable) for variable in self._model.variables if experiment.ema_decay]

    @property
    def variables(self) -> Variables:
        return {"optimizer": self._optimizer.variables} | ({AVERAGE: self._averages} if self._averages else {})

    def objective(self, loss: tf.Tensor) -> tf.Tensor:
        """Returns what to differentiate for the mean loss of one pass, given that gradients are summed over all."""
        return self._optimizer.scale_loss(loss / (self._replicas * self._experiment.accumulation_steps))

    def rate(self, step: tf.Tensor) -> tf.Tensor:
        return tf.cast(user_code(self._schedule)(step), tf.float32)

    def apply(self, gradients: Gradients, rate: tf.Tensor) -> None:
        """Takes one step with this replica's gradients of the objective. Runs in replica context."""
        pairs = [(gradient, weight) for gradient, weight in zip(gradients, self._weights, strict=True)]
        present = [gradient for gradient, _ in pairs if gradient is not None]
        clips = self._experiment.clip_norm or self._experiment.global_clip_norm
        if clips or (self._scaled and self._replicas > 1):
            # Clipping and the overflow check need the summed gradient: Keras looks for an overflow on the first replica
            # alone. The optimizer then sums over the replicas once more.
            whole = tf.distribute.get_replica_context().all_reduce("SUM", list(map(tf.convert_to_tensor, present)))
            present = [gradient / self._replicas for gradient in self._clipped(whole)]
        self._optimizer.learning_rate = rate
        self._optimizer.apply(present, [weight for gradient, weight in pairs if gradient is not None])

    def unscaled(self, value: tf.Tensor) -> tf.Tensor:
        return value / self._optimizer.scale_loss(tf.ones([], value.dtype))

    def _clipped(self, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
        if limit := self._experiment.clip_norm:
            gradients = [g * limit / tf.maximum(tf.norm(self.unscaled(g)), limit) for g in gradients]
        if limit := self._experiment.global_clip_norm:
            norm = tf.linalg.global_norm([self.unscaled(gradient) for gradient in gradients])
            gradients = [gradient * limit / tf.maximum(norm, limit) for gradient in gradients]
        return gradients

    def average(self, step: tf.Tensor) -> None:
        """Moves the average towards the weights after the step with this number. Runs in replica context."""
        # The decay starts lower, or the initial weights would dominate for 1 / (1 - decay) steps.
        count = tf.cast(step, tf.float32)
        decay = tf.minimum(self._experiment.ema_decay or 0.0, count / (count + 9))
        for average, variable in zip(self._averages, self._model.variables, strict=False):
            if keras.backend.is_float_dtype(variable.dtype):
                average.assign(variable + tf.cast(decay, variable.dtype) * (average - variable))
            else:
                average.assign(variable)

    def adopt_average(self) -> None:
        """Gives the model the averaged weights, if there are any. Training cannot go on from them."""
        for average, variable in zip(self._averages, self._model.variables, strict=False):
            variable.assign(average.value.read_value())

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Gives the model the averaged weights for the length of the block."""
        trained = [variable.value.read_value() for variable in self._model.variables if self._averages]
        self.adopt_average()
        try:
            yield
        finally:
            for variable, value in zip(self._model.variables, trained, strict=False):
                variable.assign(value)


def _shadow(variable: keras.Variable) -> keras.Variable:
    shadow = keras.Variable(variable.numpy(), dtype=variable.dtype, trainable=False, name=variable.name)
    internals.set_path(shadow, variable.path)  # So that a checkpoint's averages can be restored into the model.
    return shadow
