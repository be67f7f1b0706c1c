"""Layer-wise adaptive rate scaling (You, Gitman and Ginsburg, 2017), in the form that SimCLR uses."""

from collections.abc import Sequence
from typing import Annotated

import keras
import tensorflow as tf

from expkit.optimizers.weight_decay import Exclusions, WithL2
from expkit.parameters import NonNegativeFloat, PositiveFloat, Range
from expkit.registry import register
from expkit.runtime import internals


@register("optimizer")
def lars(
    learning_rate: float,
    /,
    momentum: Annotated[float, Range(at_least=0, below=1)] = 0.9,
    trust_coefficient: PositiveFloat = 0.001,
    weight_decay: NonNegativeFloat = 0.0,
    exclude_vectors: bool = True,
    exclude: Sequence[str] = (),
) -> keras.optimizers.Optimizer:
    """LARS: momentum SGD for large batches, with each variable's step scaled to its norm, and L2 weight decay.

    For each variable w with gradient g:

        g += weight_decay * w
        ratio = trust_coefficient * |w| / |g|, or 1 if either norm is zero
        v = momentum * v + learning_rate * ratio * g
        w -= v

    Args:
        trust_coefficient: Scales the ratio of the weight norm to the gradient norm.
        weight_decay: The coefficient of the L2 term that is added to the gradient.
        exclude_vectors: Whether variables of rank 0 or 1, such as biases and normalisation parameters, get no weight
            decay and a ratio of 1.
        exclude: Regular expressions. Variables whose path matches one get no weight decay and a ratio of 1.
    """
    exclusions = Exclusions("optimizer.lars", exclude_vectors, exclude)
    return _Lars(float(learning_rate), momentum, trust_coefficient, weight_decay, exclusions)


class _Lars(WithL2):
    def __init__(self, rate: float, momentum: float, trust: float, l2: float, exclusions: Exclusions) -> None:
        super().__init__(l2, exclusions, learning_rate=rate, name="lars")
        self._momentum = momentum
        self._trust = trust

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        self._velocities = self.add_optimizer_variables(variables, "velocity")

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        index = internals.variable_index(self, variable)
        gradient = tf.cast(tf.convert_to_tensor(gradient), variable.dtype)
        rate = tf.cast(learning_rate, variable.dtype)
        if (l2 := self.l2[index]) is not None:
            gradient += l2 * variable
            weight_norm, gradient_norm = tf.norm(variable), tf.norm(gradient)
            rate *= tf.where((weight_norm > 0) & (gradient_norm > 0), self._trust * weight_norm / gradient_norm, 1.0)
        velocity = self._momentum * self._velocities[index].value + rate * gradient
        self.assign(self._velocities[index], velocity)
        self.assign_sub(variable, velocity)
