"""Feeds an export, in whatever runtime, with the examples of a data set, and scores its outputs."""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from expkit import data
from expkit.data.source import examples_of, untuned
from expkit.evaluation import unbatched
from expkit.evaluation.evaluator import Evaluator, Results
from expkit.experiment import MAIN_SET
from expkit.prediction import serving
from expkit.protocols import EvaluatesServed, EvaluatesWhole, Serve, heads_of
from expkit.randomness import Purpose, fold
from expkit.runtime import console, signals
from expkit.runtime.tracing import graph, user_code
from expkit.session.builder import BuiltModel
from expkit.session.datasets import DataSets
from expkit.task import Metric, Task


def inputs(built: BuiltModel, source: data.Source, count: int, serve: Serve) -> list[Results]:
    """Returns the export's inputs for up to `count` random examples, each as a batch of one.

    For a task that evaluates whole examples, they are what it passes to `serve`, such as the windows of scans.
    """
    found: list[Results] = []

    def record(**arrays: np.ndarray) -> Results:
        found.append(arrays)
        return serve(**arrays)

    references = source.shuffled(fold(built.experiment.seed, Purpose.ORDER), 0, 1).unbatch()
    with data.reading(source):
        for example in untuned(references.take(min(count, source.info.examples)).map(source.load)).as_numpy_iterator():
            signals.check()
            if isinstance(built.task, EvaluatesWhole):
                built.task.evaluate_whole(example, record, 1)
            else:
                found.append(_raw_inputs(built, example))
            if len(found) >= count:
                break
    return found[:count]


def scores(built: BuiltModel, datasets: DataSets, task: Task, serve: Serve, title: str) -> dict[str, float]:
    """Returns the task's scores of `serve` on the main evaluation set, or none if there is no such set or score.

    Args:
        task: The task whose `serve` was exported, which may be the result of `without_adaptation`.
    """
    if not (isinstance(task, EvaluatesServed | EvaluatesWhole) and datasets.evaluation):
        return {}
    return _ExportEvaluator(built, datasets).score(task, serve, title)


class _ExportEvaluator(Evaluator):
    def score(self, task: Task, serve: Serve, title: str) -> dict[str, float]:
        sources = self._datasets.evaluation
        name = MAIN_SET if MAIN_SET in sources else next(iter(sources))
        source = self._datasets.scored(name).source
        examples = self._examples(source)
        metrics: list[Metric] = list(task.metrics())
        self._heads = heads_of(task)
        with self._reading(source):
            values = self._aggregate(self._export_results(task, source, examples, serve, title), metrics, from_config=0)
        return {f"{name}/{metric}": value for metric, value in values.items()}

    def _export_results(
        self, task: Task, source: data.Source, examples: int, serve: Serve, title: str
    ) -> Iterator[Results]:
        if isinstance(task, EvaluatesWhole):
            batches = unbatched.results_of(task, source, examples, serve, 1)
        else:
            batches = self._one_by_one(task, source, examples, serve)
        with console.progress(f"Evaluating {title}", 0, examples) as show:
            for done, results in enumerate(batches, start=1):
                signals.check()
                yield results
                show(completed=done)

    def _one_by_one(self, task: Task, source: data.Source, examples: int, serve: Serve) -> Iterator[Results]:
        assert isinstance(task, EvaluatesServed)
        built, evaluate = self._built, graph(user_code(task.evaluate_served))
        prepared = self._datasets.evaluation_batches(source, examples, 1, tf.distribute.InputContext())
        for example, batch in zip(examples_of(source, examples), prepared, strict=True):
            outputs = {name: tf.constant(values) for name, values in serve(**_raw_inputs(built, example)).items()}
            results = {name: values.numpy() for name, values in evaluate(outputs, batch).items()}
            for head in (head for head in self._heads if head.name in built.decisions):
                # The export has applied the temperature, which the scores must not do a second time.
                logits = serving.logits_of(head, outputs[head.named("probabilities")]).numpy()
                results[head.inputs[1]] = logits * built.decisions[head.name].temperature
            yield results


def _raw_inputs(built: BuiltModel, example: Results) -> Results:
    batch = {name: tf.constant(values)[None] for name, values in example.items()}
    specs = built.task.serving_inputs(built.data)
    return {
        name: tf.cast(values, specs[name].dtype).numpy()
        for name, values in built.task.raw_inputs(batch, built.data).items()
    }
