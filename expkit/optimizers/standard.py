"""Keras's SGD, Adam and AdamW, with explicit parameters and decay exclusions by path."""

from collections.abc import Sequence
from typing import Annotated, Any

import keras
import tensorflow as tf

from expkit.errors import UsageError
from expkit.optimizers.exclusions import Exclusions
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
    """Gradient descent with momentum; L2 decay joins the gradient.

    The rate is inside the velocity, as in Keras and unlike PyTorch: v = momentum * v - rate * g.

    Args:
        weight_decay: g += weight_decay * w, before momentum and after any clipping.
        exclude_vectors: Biases and normalisation parameters get no decay.
        exclude: Nor do variables whose path matches one of these regular expressions.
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
    """Adam; L2 decay joins the gradient.

    Args:
        epsilon: Added to the root of the second moment before its bias is corrected, as in Keras.
        weight_decay: g += weight_decay * w, before the moments and after any clipping. Keras's argument of this name
            is decoupled instead, which here is `adamw`.
        exclude_vectors: Biases and normalisation parameters get no decay.
        exclude: Nor do variables whose path matches one of these regular expressions.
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
    """Adam with decoupled weight decay, which follows the learning rate.

    Args:
        epsilon: Added to the root of the second moment before its bias is corrected, as in Keras.
        weight_decay: w -= rate * weight_decay * w, before Adam's step.
        exclude_vectors: Biases and normalisation parameters get no decay.
        exclude: Nor do variables whose path matches one of these regular expressions.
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


class _WithL2(keras.optimizers.Optimizer):
    """Adds decay to the gradient in `update_step`, where the replicas' gradients have already been summed."""

    def __init__(self, l2: float, exclusions: Exclusions, **settings: Any) -> None:
        super().__init__(**settings)
        self._l2 = l2
        self._exclusions = exclusions

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if not self.built:
            self._excluded = self._exclusions.select(variables)
            super().build(variables)

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        if self._l2 and not self._excluded[internals.variable_index(self, variable)]:
            gradient = tf.convert_to_tensor(gradient) + self._l2 * variable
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
