"""All that changes the weights in a run: the task's updates, the learning rate, and the moving average."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from expkit import task
from expkit.config.factory import Factory
from expkit.data import Source
from expkit.errors import UsageError
from expkit.optimizers import schedules
from expkit.optimizers.groups import Groups
from expkit.protocols import HasRateMultipliers, TakesStatistics
from expkit.runtime import internals
from expkit.runtime.tracing import hook
from expkit.session.builder import BuiltModel
from expkit.session.checkpoint import AVERAGE, Variables
from expkit.training.descent import Descent


class Updater:
    """Owns a `Descent` for each update that the task declares, the schedule, and the moving average of the weights.

    Attributes:
        inputs: The variables that hold the seed and the learning rate. No checkpoint has them.
        constant_rate: The learning rate, if the schedule makes a constant of it.
    """

    def __init__(self, built: BuiltModel, training: Source) -> None:
        self._experiment = experiment = built.experiment
        self._model = built.model
        if isinstance(built.task, TakesStatistics):
            built.task.take_statistics(training)
        rate = built.devices.learning_rate
        target = experiment.schedule.component.target if isinstance(experiment.schedule, Factory) else None
        self.constant_rate = None if target in schedules.PROPORTIONAL else rate
        self._schedule = experiment.schedule(1.0 if self.constant_rate is None else rate, built.budget)
        multipliers = built.task.rate_multipliers(self._model) if isinstance(built.task, HasRateMultipliers) else ()
        groups = Groups(experiment.variable_groups, self._model, multipliers)
        with built.devices.strategy.scope(), internals.fresh_names():
            self.descents = [Descent(built, declared, groups) for declared in _declared(built)]
            self._averages = [_shadow(variable) for variable in self._model.variables if experiment.ema_decay]
            factor = np.float32(rate if self.constant_rate is None else 1)
            self._factor = keras.Variable(factor, dtype="float32", trainable=False, name="rate")
        self.inputs = [*built.keys.values(), self._factor]
        groups.require_effect()

    @property
    def variables(self) -> Variables:
        optimizers = {"optimizer" + (d.declared.name and f".{d.declared.name}"): d.optimizer for d in self.descents}
        averages = {AVERAGE: self._averages} if self._averages else {}
        return {group: optimizer.variables for group, optimizer in optimizers.items()} | averages

    def rates(self) -> schedules.Schedule:
        """Returns the rate as a function of the step. It reads its variable now, and not at each step."""
        factor = tf.convert_to_tensor(self._factor.value)
        return lambda step: tf.cast(hook(self._schedule)(step), tf.float32) * factor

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


def _declared(built: BuiltModel) -> Sequence[task.Update]:
    updates, where = built.task.declare_updates(built.model), f"{type(built.task).__name__}.declare_updates"
    if not (isinstance(updates, list | tuple) and updates and all(isinstance(one, task.Update) for one in updates)):
        raise UsageError(f"{where} must return a list of expkit.Update.")
    names = [update.name for update in updates]
    if names != [""] and (len(set(names)) < len(names) or "total" in names or not all(map(str.isidentifier, names))):
        raise UsageError(f"{where}: each update needs its own name of letters, digits and _, other than 'total'.")
    for update in updates:
        if not (isinstance(update.every, int) and update.every >= 1 and 0 <= update.rate_multiplier < math.inf):
            raise UsageError(f"{where}: '{update.name}' needs a whole `every` from 1, and a `rate_multiplier` from 0.")
    if all(update.every > 1 for update in updates):
        raise UsageError(f"{where}: one update must run in every step, or some batches would train nothing.")
    return updates


def _shadow(variable: keras.Variable) -> keras.Variable:
    shadow = keras.Variable(variable.numpy(), dtype=variable.dtype, trainable=False, name=variable.name)
    internals.set_path(shadow, variable.path)  # So that a checkpoint's averages can be restored into the model.
    return shadow
