"""The graphs that evaluate one batch."""

import functools
from typing import Any

import tensorflow as tf

from expkit import data
from expkit.data.pipeline import IS_EXAMPLE
from expkit.errors import UsageError
from expkit.evaluation import unbatched
from expkit.evaluation.heads import ScoreOfHead
from expkit.evaluation.scores import Score
from expkit.protocols import EvaluatesWhole, heads_of
from expkit.randomness import Purpose, Random
from expkit.runtime import replica
from expkit.runtime.tracing import graph, hook
from expkit.session.builder import BuiltModel
from expkit.task import Metric, Task


class BatchStep:
    """Traces a model's evaluation once for each batch size. It holds no data.

    Attributes:
        serve: Replaces the evaluation graphs for a task that evaluates whole examples.
        has_results: Whether the task itself evaluates anything.
    """

    def __init__(self, built: BuiltModel) -> None:
        self._built = built
        self.serve = unbatched.DistributedServe(built) if isinstance(built.task, EvaluatesWhole) else None
        self.has_results = bool(self.serve) or type(built.task).evaluate is not Task.evaluate
        self._steps: dict[int, Any] = {}

    def of_size(self, batch_size: int) -> Any:
        if batch_size not in self._steps:
            # TensorFlow counts a method's traces over all instances, and would warn after a few runs in one process.
            step = functools.partial(BatchStep._global_step, self, batch_size // self._built.devices.replicas)
            self._steps[batch_size] = step if self._built.experiment.eager else graph(step)
        return self._steps[batch_size]

    def metrics(self, set_name: str = "") -> list[Metric]:
        """Returns fresh metrics: the task's, and then those that the config adds."""
        experiment = self._built.experiment
        metrics = [*self._built.task.metrics(), *map(self._added, experiment.metrics)]
        if strangers := [metric for metric in metrics if not hasattr(metric, "inputs")]:
            raise UsageError(f"The metric {type(strangers[0]).__name__} must be an expkit.Metric that has `inputs`.")
        for metric in metrics:
            vars(metric)["evaluation_set"] = set_name  # The metric may be a frozen dataclass.
        if idle := (experiment.reference_data or {}).keys() - {metric.reference_set for metric in metrics}:
            raise UsageError(
                f"Experiment.reference_data: no metric reads '{min(idle)}'. For k-NN, set metric.knn.reference to it."
            )
        return metrics

    def _added(self, factory: Any) -> Metric:
        if isinstance(made := factory(), Score):
            return ScoreOfHead(made, heads_of(self._built.task))
        if not isinstance(made, Metric):
            raise UsageError(f"{factory!r} must return a Metric, but it returned a {type(made).__name__}.")
        return made

    def _global_step(self, share: int, batch: data.Features, first: tf.Tensor, reference: str | None) -> data.Features:
        strategy = self._built.devices.strategy
        results = strategy.run(functools.partial(self._replica_step, share, reference), (batch, first))
        return {name: replica.gather(strategy, values) for name, values in results.items()}

    def _replica_step(self, share: int, reference: str | None, batch: data.Features, first: tf.Tensor) -> data.Features:
        """For a `reference` set, it computes only what that set's metrics read."""
        task, model, key = self._built.task, self._built.model, self._built.key
        is_exact = IS_EXAMPLE in batch
        rows = None if is_exact else share
        batch = {name: tf.ensure_shape(values, [rows, *values.shape[1:]]) for name, values in batch.items()}
        replica.reseed_layers(model, key(Purpose.LAYERS, Purpose.EVALUATION), first)
        count = tf.size(batch[IS_EXAMPLE], tf.int64) if is_exact else share
        random = Random(key(Purpose.EVALUATION), replica.positions(first, count))
        metrics = [metric for metric in self.metrics() if reference in (None, metric.reference_set)]
        read = {name for metric in metrics for name in metric.inputs}
        results: data.Features = {}
        for metric in metrics:
            results |= hook(metric.compute_inputs)(task, model, batch)
        if self.has_results and (not reference or read - set(results)):
            results = {**hook(task.evaluate)(model, batch, random), **results}
        if missing := read - set(results):
            raise UsageError(
                f"A metric reads {', '.join(sorted(missing))}, which {type(task).__name__}.evaluate lacks."
            )
        results = {name: values for name, values in results.items() if name in read or not reference}
        read |= {name for head in heads_of(task) for name in head.inputs}
        for name, values in results.items():
            expected = [rows, *values.shape[1:]] if name in read and values.shape.rank else [rows]
            if not values.shape.is_compatible_with(expected):
                raise UsageError(
                    f"{type(task).__name__}.evaluate must return one number per example, but '{name}' has shape "
                    f"{values.shape} for {share} examples. A mean over the batch would count the padding."
                )
            results[name] = tf.identity(tf.ensure_shape(values, expected))
        return results | {IS_EXAMPLE: batch[IS_EXAMPLE]} if is_exact else results
