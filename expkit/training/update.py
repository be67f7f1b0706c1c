"""From gradients to new weights."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from expkit.errors import UsageError
from expkit.tracing import user_code
from expkit.training.building import expect, fresh_names
from expkit.training.session import Session

# Keras applies these to each replica's share of the gradient, or keeps their result where no export would see it.
_UNSOUND = ("use_ema", "gradient_accumulation_steps")
_UNSOUND_ON_REPLICAS = ("clipnorm", "clipvalue", "global_clipnorm")


class Update:
    """Owns the optimizer, its rate and the loss scale."""

    def __init__(self, session: Session) -> None:
        experiment = session.experiment
        self._replicas = session.replicas
        self._weights = session.model.trainable_variables
        self._schedule = experiment.schedule(experiment.learning_rate, session.budget)
        self._scaled = experiment.precision == "mixed_float16"
        with session.strategy.scope(), fresh_names():
            optimizer = expect(experiment.optimizer, keras.optimizers.Optimizer, experiment.learning_rate)
            for option in (*_UNSOUND, *_UNSOUND_ON_REPLICAS * (self._replicas > 1)):
                if getattr(optimizer, option):
                    raise UsageError(f"{experiment.optimizer!r}: Keras's '{option}' would give wrong results here.")
            self._optimizer = keras.optimizers.LossScaleOptimizer(optimizer) if self._scaled else optimizer
            self._optimizer.build(self._weights)

    @property
    def variables(self) -> list[keras.Variable]:
        return self._optimizer.variables

    def objective(self, loss: tf.Tensor) -> tf.Tensor:
        """Returns what to differentiate for one replica's mean loss, given that gradients are summed."""
        return self._optimizer.scale_loss(loss / self._replicas)

    def rate(self, step: tf.Tensor) -> tf.Tensor:
        return tf.cast(user_code(self._schedule)(step), tf.float32)

    def apply(self, gradients: Sequence[tf.Tensor | None], rate: tf.Tensor) -> None:
        """Takes one step with this replica's gradients of the objective. Runs in replica context."""
        if self._scaled and self._replicas > 1:
            # Keras looks for an overflow on the first replica alone.
            gradients = self._mean_over_replicas(gradients)
        self._optimizer.learning_rate = rate
        self._optimizer.apply(gradients, self._weights)

    def unscaled(self, gradient: tf.Tensor) -> tf.Tensor:
        return gradient / self._optimizer.scale_loss(tf.ones([], gradient.dtype))

    def _mean_over_replicas(self, gradients: Sequence[tf.Tensor | None]) -> list[tf.Tensor | None]:
        present = [tf.convert_to_tensor(gradient) for gradient in gradients if gradient is not None]
        means = iter(tf.distribute.get_replica_context().all_reduce("MEAN", present))
        return [None if gradient is None else next(means) for gradient in gradients]
