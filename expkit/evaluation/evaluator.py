"""Scores the model on the evaluation sets, each example once."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from expkit import data
from expkit.errors import UsageError
from expkit.evaluation.metrics import Metric
from expkit.randomness import Purpose, Random, fold
from expkit.runtime import console, device_memory, replica
from expkit.runtime.tracing import graph, user_code
from expkit.session.session import Session
from expkit.task import Task


class Evaluation(NamedTuple):
    """`<set>/<metric>` and `<set>/examples` for every set, and the metrics' files as `<set>/<file name>`."""

    scores: dict[str, float]
    files: dict[str, bytes]


class Evaluator:
    """Evaluates the session's model with the weights that it has at the time."""

    def __init__(self, session: Session) -> None:
        if session.eval_sources and type(session.task).evaluate is Task.evaluate:
            raise UsageError(f"Experiment.eval_data is set, but {type(session.task).__name__} has no `evaluate`.")
        self._session = session
        # Rounded up, since padding never changes a result.
        self._share = math.ceil(session.experiment.eval_batch_size / session.replicas)
        self._batch_size = self._share * session.replicas
        # TensorFlow counts the traces of a method over all instances, and would warn after a few runs in one process.
        self._step = graph(functools.partial(Evaluator._global_step, self))
        self._dataset = functools.cache(self._distribute)

    def run(self, most_examples: int | None = None) -> Evaluation:
        experiment = self._session.experiment
        limits = [most_examples, experiment.eval_steps and experiment.eval_steps * experiment.eval_batch_size]
        work = f"evaluating batches of {self._batch_size}"
        scores: dict[str, float] = {}
        files: dict[str, bytes] = {}
        for name, source in self._session.eval_sources.items():
            examples = min(limit for limit in (source.info.examples, *limits) if limit)
            metrics = self._session.task.metrics()
            with data.reading(source), device_memory.explained(work, "Lower Experiment.eval_batch_size."):
                values = _aggregate(self._results(name, examples), metrics)
            scores |= {f"{name}/{metric}": value for metric, value in {**values, "examples": examples}.items()}
            if most_examples is None:  # Drawing plots takes time, and a sample's files would be discarded.
                files |= {f"{name}/{file}": content for metric in metrics for file, content in metric.files().items()}
        summary, more_files = self._session.task.summarize(scores)
        return Evaluation(scores | summary, files | more_files)

    def sample(self) -> dict[str, float]:
        """Evaluates one batch of each set, which shows the names of the scores and any error."""
        with console.muted():
            return self.run(self._batch_size).scores

    def _results(self, name: str, examples: int) -> Iterator[dict[str, np.ndarray]]:
        with console.progress(f"Evaluating {name}", 0, examples) as show:
            for index, batch in enumerate(self._dataset(name, examples)):
                self._session.workers.check_signals()
                first = index * self._batch_size
                results = self._step(batch, tf.constant(first, tf.int64))
                yield {key: values.numpy()[: examples - first] for key, values in results.items()}
                show(completed=min(examples, first + self._batch_size))

    def traced(self, name: str) -> Any:
        """Returns the concrete function of one step on the set `name`, without running it."""
        context = tf.distribute.InputContext(num_replicas_in_sync=self._session.replicas)
        specs = self._batches(name, self._session.eval_sources[name].info.examples, context).element_spec
        return self._step.get_concrete_function(specs, tf.constant(0, tf.int64))

    def _distribute(self, name: str, examples: int) -> Iterable[data.Features]:
        return self._session.distribute(functools.partial(self._batches, name, examples))

    def _batches(self, name: str, examples: int, context: tf.distribute.InputContext) -> tf.data.Dataset:
        session = self._session
        return data.evaluation_batches(
            session.eval_sources[name],
            seed=session.experiment.seed,
            batch_size=self._batch_size,
            context=context,
            prepare=user_code(session.task.prepare),
            examples=examples,
        )

    def _global_step(self, batch: data.Features, first: tf.Tensor) -> data.Features:
        strategy = self._session.strategy
        results = strategy.run(self._replica_step, (batch, first))
        return {name: _gather(strategy, values) for name, values in results.items()}

    def _replica_step(self, batch: data.Features, first: tf.Tensor) -> data.Features:
        task, model, seed = self._session.task, self._session.model, self._session.experiment.seed
        batch = {name: tf.ensure_shape(values, [self._share, *values.shape[1:]]) for name, values in batch.items()}
        replica.reseed_layers(model, seed, Purpose.EVALUATION, first)
        random = Random(fold(seed, Purpose.EVALUATION), replica.positions(first, self._share))
        results = user_code(task.evaluate)(model, batch, random)
        read = {name for metric in task.metrics() for name in metric.inputs}
        if missing := read - set(results):
            raise UsageError(
                f"A metric reads {', '.join(sorted(missing))}, which {type(task).__name__}.evaluate lacks."
            )
        for name, values in results.items():
            expected = [self._share, *values.shape[1:]] if name in read and values.shape.rank else [self._share]
            if not values.shape.is_compatible_with(expected):
                raise UsageError(
                    f"{type(task).__name__}.evaluate must return one number per example, but '{name}' has shape "
                    f"{values.shape} for {self._share} examples. A mean over the batch would count the padding."
                )
            results[name] = tf.identity(tf.ensure_shape(values, expected))
        return results


def _gather(strategy: tf.distribute.Strategy, values: Any) -> tf.Tensor:
    dtype = strategy.experimental_local_results(values)[0].dtype
    if strategy.num_replicas_in_sync == 1 or dtype in (tf.float32, tf.float64, tf.int32, tf.int64):
        return strategy.gather(values, axis=0)
    # Collective ops between workers support only a few dtypes.
    wide = strategy.run(lambda part: tf.cast(part, tf.float32 if dtype.is_floating else tf.int64), (values,))
    return tf.cast(strategy.gather(wide, axis=0), dtype)


def _aggregate(batches: Iterator[dict[str, np.ndarray]], metrics: Sequence[Metric]) -> dict[str, float]:
    read = {name for metric in metrics for name in metric.inputs}
    sums: dict[str, float] = {}
    count = 0
    for results in batches:
        count += len(next(iter(results.values()), ()))
        for name in results.keys() - read:
            sums[name] = sums.get(name, 0.0) + float(results[name].astype(np.float64).sum())
        for metric in metrics:
            metric.update(results)
    means = {name: total / count for name, total in sorted(sums.items())}
    return means | {name: float(value) for metric in metrics for name, value in metric.result().items()}
