"""From the gradients of one of a task's updates to new weights: replica and loss scaling, clipping, the optimizer."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from expkit import task
from expkit.errors import UsageError
from expkit.experiment import instantiate
from expkit.optimizers.groups import Groups
from expkit.session.builder import BuiltModel

Gradients = Sequence[tf.Tensor | None]

# Arguments of Keras's optimizers, and the settings of `Experiment` that replace them. Keras would clip each replica's
# share of the gradient, and keep its average where no export would see it.
_OURS_INSTEAD = {"use_ema": "ema_decay", "gradient_accumulation_steps": "accumulation_steps"}
_OURS_ON_REPLICAS = {"clipnorm": "clip_norm", "clipvalue": "clip_norm", "global_clipnorm": "global_clip_norm"}


class Descent:
    """Owns one update's optimizer and loss scale. Make it in the strategy's scope.

    Attributes:
        title: Names the update's loss function in messages.
        weights: The variables that it trains.
    """

    def __init__(self, built: BuiltModel, declared: task.Update, groups: Groups) -> None:
        self.declared = declared
        self.title = f"{type(built.task).__name__}.{getattr(declared.loss, '__name__', declared.name)}"
        self._experiment, self._replicas = built.experiment, built.devices.replicas
        self.is_scaled = built.devices.precision == "mixed_float16"
        self._parts = list(declared.trains) if isinstance(declared.trains, list | tuple) else [declared.trains]
        self.weights = self._trainable(built.model)
        factory = declared.optimizer or built.experiment.optimizer
        optimizer = instantiate(factory, keras.optimizers.Optimizer, built.devices.learning_rate)
        for theirs, ours in (_OURS_INSTEAD | (_OURS_ON_REPLICAS if self._replicas > 1 else {})).items():
            if getattr(optimizer, theirs):
                raise UsageError(f"{factory!r}: Keras's '{theirs}' would give wrong results. Use Experiment.{ours}.")
        self.optimizer = keras.optimizers.LossScaleOptimizer(optimizer) if self.is_scaled else optimizer
        self.optimizer.build(self.weights)
        groups.adjust(optimizer, self.weights)

    def _trainable(self, model: keras.Model) -> list[keras.Variable]:
        found: dict[int, keras.Variable] = {}
        for part in self._parts:
            if not isinstance(part, keras.Layer | keras.Variable):
                raise UsageError(
                    f"The update '{self.declared.name}' must train Keras layers or variables, not {part!r}."
                )
            variables = part.trainable_variables if isinstance(part, keras.Layer) else [part]
            found |= {id(variable): variable for variable in variables if variable.trainable}
        if strangers := found.keys() - set(map(id, model.variables)):
            raise UsageError(
                f"The update '{self.declared.name}' trains {found[min(strangers)].path}, which is not in the model "
                "that `build` returns, so it would not be saved."
            )
        return list(found.values())

    def penalties(self) -> list[tf.Tensor]:
        """Returns the regularizers of what it trains, and what those layers have passed to `add_loss`."""
        layers = [part for part in self._parts if isinstance(part, keras.Layer)]
        lone = [part for part in self._parts if isinstance(part, keras.Variable) and part.trainable]
        return [penalty for layer in layers for penalty in layer.losses] + [
            variable.regularizer(variable) for variable in lone if variable.regularizer
        ]

    def objective(self, loss: tf.Tensor) -> tf.Tensor:
        """Returns what to differentiate for the mean loss of one pass, given that gradients are summed over all."""
        return self.optimizer.scale_loss(loss / (self._replicas * self._experiment.accumulation_steps))

    def apply(self, gradients: Gradients, rate: tf.Tensor) -> None:
        """Takes one step with this replica's gradients of the objective. Runs in replica context."""
        pairs = list(zip(gradients, self.weights, strict=True))
        present = [gradient for gradient, _ in pairs if gradient is not None]
        clips = self._experiment.clip_norm or self._experiment.global_clip_norm
        if clips or (self.is_scaled and self._replicas > 1):
            # Clipping and the overflow check need the summed gradient: Keras looks for an overflow on the first replica
            # alone. The optimizer then sums over the replicas once more.
            summed = tf.distribute.get_replica_context().all_reduce("SUM", list(map(tf.convert_to_tensor, present)))
            present = [gradient / self._replicas for gradient in self._clipped(summed)]
        multiplier = self.declared.rate_multiplier
        self.optimizer.learning_rate = rate if multiplier == 1 else rate * multiplier
        self.optimizer.apply(present, [weight for gradient, weight in pairs if gradient is not None])

    def unscaled(self, value: tf.Tensor) -> tf.Tensor:
        return value / self.optimizer.scale_loss(tf.ones([], value.dtype))

    def _clipped(self, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
        if limit := self._experiment.clip_norm:
            gradients = [g * limit / tf.maximum(tf.norm(self.unscaled(g)), limit) for g in gradients]
        if limit := self._experiment.global_clip_norm:
            norm = tf.linalg.global_norm([self.unscaled(gradient) for gradient in gradients])
            gradients = [gradient * limit / tf.maximum(norm, limit) for gradient in gradients]
        return gradients
