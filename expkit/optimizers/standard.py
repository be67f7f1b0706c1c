"""Keras's SGD, Adam and AdamW, with explicit parameters and decay exclusions by path."""

from collections.abc import Sequence
from typing import Annotated, Any

import keras
import tensorflow as tf

from expkit.errors import UsageError
from expkit.optimizers.weight_decay import Exclusions, WithL2
from expkit.parameters import NonNegativeFloat, PositiveFloat, Range
from expkit.registry import register
from expkit.runtime import internals

_Momentum = Annotated[float, Range(at_least=0, below=1)]


@register("optimizer")
def sgd(
    learning_rate: float,
    /,
    momentum: _Momentum = 0.9,
    nesterov: bool = False,
    weight_decay: NonNegativeFloat = 0.0,
    exclude_vectors: bool = True,
    exclude: Sequence[str] = (),
) -> keras.optimizers.Optimizer:
    """SGD with momentum, and L2 weight decay that is added to the gradient.

    The learning rate is part of the velocity, as in Keras and unlike in PyTorch:
    `v = momentum * v - learning_rate * g`.

    Args:
        weight_decay: The L2 coefficient. `g += weight_decay * w` is applied after any clipping and before momentum.
        exclude_vectors: Whether variables of rank 0 or 1, such as biases and normalisation parameters, get no weight
            decay.
        exclude: Regular expressions. Variables whose path matches one get no weight decay.
    """
    if nesterov and not momentum:
        raise UsageError("optimizer.sgd.nesterov has no effect while optimizer.sgd.momentum is 0.")
    return _Sgd(
        weight_decay,
        Exclusions("optimizer.sgd", exclude_vectors, exclude),
        learning_rate=float(learning_rate),
        momentum=float(momentum),
        nesterov=nesterov,
        name="sgd",
    )


@register("optimizer")
def adam(
    learning_rate: float,
    /,
    beta_1: _Momentum = 0.9,
    beta_2: _Momentum = 0.999,
    epsilon: PositiveFloat = 1e-7,
    weight_decay: NonNegativeFloat = 0.0,
    exclude_vectors: bool = True,
    exclude: Sequence[str] = (),
) -> keras.optimizers.Optimizer:
    """Adam, with L2 weight decay that is added to the gradient.

    Args:
        epsilon: Added to the square root of the second moment before bias correction, as in Keras.
        weight_decay: The L2 coefficient. `g += weight_decay * w` is applied after any clipping and before the moments
            are updated. Keras's argument of this name is decoupled decay; for that, use `optimizer.adamw`.
        exclude_vectors: Whether variables of rank 0 or 1, such as biases and normalisation parameters, get no weight
            decay.
        exclude: Regular expressions. Variables whose path matches one get no weight decay.
    """
    return _Adam(
        weight_decay,
        Exclusions("optimizer.adam", exclude_vectors, exclude),
        learning_rate=float(learning_rate),
        beta_1=beta_1,
        beta_2=beta_2,
        epsilon=epsilon,
        name="adam",
    )


@register("optimizer")
def adamw(
    learning_rate: float,
    /,
    beta_1: _Momentum = 0.9,
    beta_2: _Momentum = 0.999,
    epsilon: PositiveFloat = 1e-7,
    weight_decay: NonNegativeFloat = 0.004,
    exclude_vectors: bool = True,
    exclude: Sequence[str] = (),
) -> keras.optimizers.Optimizer:
    """Adam with decoupled weight decay, which is scaled by the learning rate.

    Args:
        epsilon: Added to the square root of the second moment before bias correction, as in Keras.
        weight_decay: The decay coefficient. `w -= learning_rate * weight_decay * w` is applied before Adam's update.
        exclude_vectors: Whether variables of rank 0 or 1, such as biases and normalisation parameters, get no weight
            decay.
        exclude: Regular expressions. Variables whose path matches one get no weight decay.
    """
    return _AdamW(
        Exclusions("optimizer.adamw", exclude_vectors, exclude),
        learning_rate=float(learning_rate),
        beta_1=beta_1,
        beta_2=beta_2,
        epsilon=epsilon,
        weight_decay=weight_decay,
        name="adamw",
    )


class _WithL2(WithL2):
    """Adds decay to the gradient in `update_step`, where the replicas' gradients have already been summed."""

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        if l2 := self.l2[internals.variable_index(self, variable)]:
            gradient = tf.convert_to_tensor(gradient) + l2 * variable
        super().update_step(gradient, variable, learning_rate)


class _Sgd(_WithL2, keras.optimizers.SGD):
    pass


class _Adam(_WithL2, keras.optimizers.Adam):
    pass


class _AdamW(keras.optimizers.AdamW):
    def __init__(self, exclusions: Exclusions, **settings: Any) -> None:
        super().__init__(**settings)
        self._exclusions = exclusions

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if not self.built:
            selection = zip(variables, self._exclusions.select(variables), strict=True)
            self.exclude_from_weight_decay(var_list=[variable for variable, excluded in selection if excluded])
            super().build(variables)
