"""Builds a task's model so that its variables have the same names in any process, whatever was built before."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import keras
import tensorflow as tf

from expkit.data import DataInfo
from expkit.errors import UsageError
from expkit.experiment import Experiment
from expkit.optimizers.groups import Groups
from expkit.runtime import batch_norm, patches, process_state
from expkit.runtime.internals import fresh_names
from expkit.session import adapted
from expkit.session.build_facts import Memory, has_new_arithmetic, recalling
from expkit.task import Task

T = TypeVar("T")


def build(experiment: Experiment, data: DataInfo, memory: Memory) -> tuple[Task, keras.Model]:
    """Returns a new task and its model, under the current strategy and dtype policy."""
    with fresh_names(), recalling(memory):
        task = expect(experiment.task, Task)
        vars(task)["experiment_seed"] = experiment.seed  # Also if it is a frozen dataclass.
        model = task.build(data)
    if not isinstance(model, keras.Model) or not model.built:
        raise UsageError(
            f"{type(task).__name__}.build must return a keras.Model that is built: make it from keras.Input, "
            "or call it once on an example."
        )
    with recalling(memory):
        adapted.pin(model)
    Groups(experiment.variable_groups, model).freeze()
    patches.apply_to_layers(model, patches_of(experiment, memory))
    _configure_batch_norm(experiment, model)
    return task, model


def patches_of(experiment: Experiment, memory: Memory) -> list[patches.Patch]:
    return [patch for patch in experiment.patches if patch not in patches.FOR_NEW_RUNS or has_new_arithmetic(memory)]


def _configure_batch_norm(experiment: Experiment, model: keras.Model) -> None:
    layers, momentum = batch_norm.layers(model), experiment.batch_norm_momentum
    if not any(layer.trainable for layer in layers) and (momentum is not None or not experiment.global_batch_norm):
        setting = "global_batch_norm" if momentum is None else "batch_norm_momentum"
        raise UsageError(f"Experiment.{setting} has no effect, since the model trains no BatchNormalization layer.")
    for layer in layers if momentum is not None else ():
        process_state.set_attribute(layer, "momentum", momentum)


def expect(factory: Any, kind: Callable[..., T], *arguments: Any) -> T:
    """Calls a factory from the config, and checks that it returns an instance of the class `kind`."""
    made = factory(*arguments)
    if not isinstance(made, cast(type, kind)):
        hint = " Bind it to dataset.from_tf_data.function." if isinstance(made, tf.data.Dataset) else ""
        raise UsageError(f"{factory!r} must return a {kind.__name__}, but it returned a {type(made).__name__}.{hint}")
    return cast(T, made)


@contextlib.contextmanager
def policy(name: str) -> Iterator[None]:
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous)
