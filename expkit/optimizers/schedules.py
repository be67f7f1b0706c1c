"""Learning rates as pure functions of the step, so that a resumed run needs no state for them."""

import itertools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Literal

import tensorflow as tf

from expkit.errors import UsageError
from expkit.optimizers.budget import Budget
from expkit.parameters import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from expkit.registry import register

log = logging.getLogger(__name__)

# Maps the int64 number of completed steps to the float32 learning rate of the next step.
Schedule = Callable[[tf.Tensor], tf.Tensor]


@register("schedule")
def constant(learning_rate: float, budget: Budget, /) -> Schedule:
    """The same learning rate at every step."""
    return lambda step: tf.constant(learning_rate, tf.float32)


@register("schedule")
def warmup_cosine(
    learning_rate: float,
    budget: Budget,
    /,
    warmup_epochs: NonNegativeFloat = 0.0,
    scaling: Literal["none", "linear", "sqrt"] = "none",
) -> Schedule:
    """A linear warm-up from zero to the peak learning rate, then cosine decay to zero at the end of the run.

    Args:
        warmup_epochs: The length of the warm-up. If the run is shorter, the warm-up ends at its last step.
        scaling: How the peak depends on the global batch size. The peak is the learning rate times 1 ('none'), batch
            size / 256 ('linear'), or the square root of the batch size ('sqrt').
    """
    peak = learning_rate * {"none": 1, "linear": budget.batch_size / 256, "sqrt": math.sqrt(budget.batch_size)}[scaling]
    total = max(budget.total_steps, 1)
    warmup = min(budget.steps(warmup_epochs), total - 1)
    if 0 < budget.total_steps <= budget.steps(warmup_epochs):
        log.info("The run ends within its warm-up of %g epoch(s), so the learning rate only rises.", warmup_epochs)

    def rate(step: tf.Tensor) -> tf.Tensor:
        rise = tf.cast(step, tf.float32) / max(warmup, 1)
        progress = tf.minimum(tf.cast(step - warmup, tf.float32) / (total - warmup), 1.0)
        return peak * tf.where(step < warmup, rise, (1 + tf.cos(math.pi * progress)) / 2)

    return rate


@register("schedule")
def piecewise(
    learning_rate: float,
    budget: Budget,
    /,
    epochs: Sequence[PositiveFloat] = (30, 60, 80),
    factors: Sequence[NonNegativeFloat] = (1.0, 0.1, 0.01, 0.001),
) -> Schedule:
    """The learning rate times a factor that changes after given numbers of epochs.

    Args:
        epochs: The numbers of completed epochs at which the factor changes, in increasing order.
        factors: The factor for each interval, so one more value than `epochs` has. Each multiplies the base learning
            rate; they are not cumulative.
    """
    if len(factors) != len(epochs) + 1:
        raise UsageError(
            f"schedule.piecewise.factors needs {len(epochs) + 1} values, one more than schedule.piecewise.epochs, "
            f"and has {len(factors)}."
        )
    if any(earlier >= later for earlier, later in itertools.pairwise(epochs)):
        raise UsageError(f"schedule.piecewise.epochs must increase, and is {list(epochs)}.")
    boundaries = [budget.steps(epoch) for epoch in epochs]
    rates = [learning_rate * factor for factor in factors]

    def rate(step: tf.Tensor) -> tf.Tensor:
        passed = tf.reduce_sum(tf.cast(tf.constant(boundaries, tf.int64) <= step, tf.int32))
        return tf.gather(tf.constant(rates, tf.float32), passed)

    return rate


# The schedules whose rate is a multiple of the learning rate at every step.
PROPORTIONAL = (constant, warmup_cosine, piecewise)


@register("schedule")
def halving(
    learning_rate: float,
    budget: Budget,
    /,
    start_step: NonNegativeInt = 10_000,
    every_steps: PositiveInt = 10_000,
    floor: NonNegativeFloat = 1e-5,
) -> Schedule:
    """Halves the learning rate at `start_step` and every `every_steps` after it, down to `floor`.

    Args:
        floor: The lowest learning rate.
    """
    if floor > learning_rate:
        raise UsageError(f"schedule.halving.floor ({floor}) is above the learning rate ({learning_rate}).")

    def rate(step: tf.Tensor) -> tf.Tensor:
        halvings = tf.maximum((step - start_step) // every_steps + 1, 0)
        return tf.maximum(learning_rate * 0.5 ** tf.cast(halvings, tf.float32), floor)

    return rate
