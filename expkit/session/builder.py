"""Builds a task's model so that its variables have the same names in any process, whatever was built before."""

import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from expkit.build_facts import Memory, recalling, remembered
from expkit.data import DataInfo
from expkit.errors import UsageError
from expkit.experiment import Experiment, instantiate
from expkit.optimizers.budget import Budget
from expkit.optimizers.groups import Groups
from expkit.randomness import Purpose, fold
from expkit.runtime import batch_norm, internals, patches, process_state
from expkit.runtime.internals import fresh_names
from expkit.session.checkpoint import Checkpoint, collecting_parents
from expkit.session.devices import Devices
from expkit.statistics.head import Decision
from expkit.task import Task

_STREAMS: list[tuple[Purpose, ...]] = [
    (Purpose.TRAINING,),
    (Purpose.LATER_UPDATES,),
    (Purpose.EVALUATION,),
    (Purpose.LAYERS, Purpose.TRAINING),
    (Purpose.LAYERS, Purpose.EVALUATION),
]


@dataclasses.dataclass(frozen=True)
class BuiltModel:
    """A task and its model, built for `devices`. Only the values of the model's variables change.

    Attributes:
        data: Describes the training set that the model was built for.
        memory: What the task has asked to be `remembered`.
        parents: The other runs that were loaded to build the model.
        keys: The variables behind `key`.
        decisions: What has been fitted to the present weights, by the head's name. The evaluator fills it in.
    """

    devices: Devices
    task: Task
    model: keras.Model
    data: DataInfo
    memory: Memory
    parents: tuple[Checkpoint, ...]
    keys: Mapping[tuple[Purpose, ...], keras.Variable]
    decisions: dict[str, Decision] = dataclasses.field(default_factory=dict)

    @classmethod
    def on(cls, devices: Devices, data: DataInfo, memory: Memory) -> "BuiltModel":
        experiment = devices.experiment
        keras.utils.set_random_seed(experiment.seed)
        with collecting_parents() as parents, policy(devices.precision), devices.strategy.scope():
            task, model = build(experiment, data, memory)
            keys = {stream: _key_variable(experiment.seed, stream) for stream in _STREAMS}
        if devices.replicas > 1:
            batch_norm.set_synchronized(model, experiment.global_batch_norm, "packed_batch_norm" in experiment.patches)
        return cls(devices, task, model, data, memory, tuple(parents), keys)

    @property
    def experiment(self) -> Experiment:
        return self.devices.experiment

    @functools.cached_property
    def budget(self) -> Budget:
        return self.devices.budget(self.data)

    def key(self, *stream: Purpose) -> tf.Tensor:
        """Returns `fold(seed, *stream)`. It is no constant, so that a graph can serve other seeds."""
        return tf.cast(tf.convert_to_tensor(self.keys[stream].value), tf.uint64)

    def for_export(self) -> tuple[Task, keras.Model]:
        """Returns a second task and an untrained model, in float32 and outside any strategy."""
        keras.utils.set_random_seed(self.experiment.seed)
        with policy("float32"):
            return build(self.experiment, self.data, self.memory)


def _key_variable(seed: int, stream: tuple[Purpose, ...]) -> keras.Variable:
    bits = fold(seed, *stream).numpy().astype(np.int64)  # A GPU has no variables of uint64.
    return keras.Variable(bits, dtype="int64", trainable=False, name="key")


def build(experiment: Experiment, data: DataInfo, memory: Memory) -> tuple[Task, keras.Model]:
    """Returns a new task and its model, under the current strategy and dtype policy."""
    with fresh_names(), recalling(memory):
        task = instantiate(experiment.task, Task)
        vars(task)["_experiment_seed"] = experiment.seed  # The task may be a frozen dataclass.
        model = task.build(data)
    if not isinstance(model, keras.Model) or not model.built:
        raise UsageError(
            f"{type(task).__name__}.build must return a keras.Model that is built: make it from keras.Input, "
            "or call it once on an example."
        )
    with recalling(memory):
        _pin_preprocessing(model)
    Groups(experiment.variable_groups, model).freeze()
    patches.apply_to_layers(model, experiment.patches)
    _configure_batch_norm(experiment, model)
    return task, model


def _configure_batch_norm(experiment: Experiment, model: keras.Model) -> None:
    layers, momentum = batch_norm.layers(model), experiment.batch_norm_momentum
    if not any(layer.trainable for layer in layers) and (momentum is not None or not experiment.global_batch_norm):
        setting = "global_batch_norm" if momentum is None else "batch_norm_momentum"
        raise UsageError(f"Experiment.{setting} has no effect, since the model trains no BatchNormalization layer.")
    for layer in layers if momentum is not None else ():
        process_state.set_attribute(layer, "momentum", momentum)


@contextlib.contextmanager
def policy(name: str) -> Iterator[None]:
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous)


def _pin_preprocessing(model: keras.Model) -> None:
    """Gives Keras preprocessing layers what they learnt in `adapt` during the run's first build.

    A model is built again for a resume, an export and `expkit.load`. Each build runs the user's `adapt` anew, perhaps
    on data in another order, and restoring the variables would not undo that: these layers keep their state elsewhere.
    """
    for place, layer in enumerate(internals.all_layers(model)):
        key = f"adapted/{place}/{layer.name}"
        if isinstance(layer, keras.layers.Normalization) and layer.weights:
            _pin_moments(key, layer)
        elif isinstance(layer, keras.layers.Discretization) and layer.bin_boundaries is not None:
            layer.bin_boundaries = _first(key, np.asarray(layer.bin_boundaries).tolist())
        elif hasattr(layer, "lookup_table") and hasattr(layer, "get_vocabulary"):
            digest = hashlib.sha256(json.dumps([str(word) for word in layer.get_vocabulary()]).encode()).hexdigest()
            if _first(key, digest) != digest:
                raise UsageError(
                    f"The layer {layer.name} has another vocabulary than when this run's model was first built, so the "
                    "weights no longer fit it. Adapt it on the same data every time, or pass it a fixed vocabulary."
                )


def _pin_moments(key: str, layer: keras.layers.Normalization) -> None:
    own = [values.tolist() for values in layer.get_weights()]
    if (first := _first(key, own)) != own:
        layer.set_weights([np.array(values) for values in first])
        layer.finalize_state()


def _first(key: str, value: Any) -> Any:
    return remembered(key, lambda: value)
