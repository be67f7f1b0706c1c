"""Evaluates examples one at a time in Python, for a task that has `evaluate_whole`."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from expkit import data
from expkit.data.source import examples_of
from expkit.protocols import EvaluatesWhole, Serve
from expkit.runtime import replica
from expkit.runtime.tracing import graph, hook
from expkit.session.builder import BuiltModel


def results_of(
    task: EvaluatesWhole, source: data.Source, examples: int, serve: Serve, batch_size: int
) -> Iterator[dict[str, np.ndarray]]:
    """Yields the results of each of the first `examples` examples, as a batch of one."""
    for example in examples_of(source, examples):
        results = task.evaluate_whole(example, serve, batch_size)
        yield {name: np.asarray(value)[None] for name, value in results.items()}


class DistributedServe:
    """Computes `Task.serve` for arrays, with the model's current weights. Every worker must pass the same arrays."""

    def __init__(self, built: BuiltModel) -> None:
        self._built = built
        step = functools.partial(DistributedServe._global_step, self)
        signature = [built.task.serving_inputs(built.data)]
        self.step: Any = step if built.experiment.eager else graph(step, input_signature=signature)

    def __call__(self, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        self._built.devices.workers.check_signals()
        count, replicas = len(next(iter(inputs.values()))), self._built.devices.replicas
        rows = np.minimum(np.arange(math.ceil(count / replicas) * replicas), count - 1)
        with self._built.devices.workers.timed():
            outputs = self.step({name: tf.constant(values[rows]) for name, values in inputs.items()})
            return {name: values.numpy()[:count] for name, values in outputs.items()}

    def _global_step(self, inputs: data.Features) -> data.Features:
        strategy = self._built.devices.strategy
        outputs = strategy.run(self._replica_step, (inputs,))
        return {name: replica.gather(strategy, values) for name, values in outputs.items()}

    def _replica_step(self, inputs: data.Features) -> data.Features:
        built = self._built
        share = tf.shape(next(iter(inputs.values())))[0] // built.devices.replicas
        first = share * tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.int32)
        own = {name: values[first : first + share] for name, values in inputs.items()}
        return hook(built.task.serve)(built.model, own)
