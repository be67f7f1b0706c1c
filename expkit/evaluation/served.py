"""Feeds an export, in whatever runtime, with the examples of a data set, and scores its outputs."""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from expkit import data
from expkit.data.source import examples_of, untuned
from expkit.evaluation import whole
from expkit.evaluation.evaluator import Evaluator, Results
from expkit.evaluation.metrics import Metric
from expkit.experiment import MAIN_SET
from expkit.randomness import Purpose, fold
from expkit.runtime import console, signals
from expkit.runtime.tracing import graph, user_code
from expkit.session.session import Session
from expkit.task import Serve, Task, overrides


def inputs(session: Session, source: data.Source, count: int, serve: Serve) -> list[Results]:
    """Returns the export's inputs for up to `count` random examples, each as a batch of one.

    For a task that evaluates whole examples, they are what it passes to `serve`, such as the windows of scans.
    """
    found: list[Results] = []

    def record(**arrays: np.ndarray) -> Results:
        found.append(arrays)
        return serve(**arrays)

    references = source.shuffled(fold(session.experiment.seed, Purpose.ORDER), 0, 1).unbatch()
    with data.reading(source):
        for example in untuned(references.take(min(count, source.info.examples)).map(source.load)).as_numpy_iterator():
            signals.check()
            if overrides(session.task, "evaluate_whole"):
                session.task.evaluate_whole(example, record, 1)
            else:
                found.append(_raw_inputs(session, example))
            if len(found) >= count:
                break
    return found[:count]


def scores(session: Session, task: Task, serve: Serve, title: str) -> dict[str, float]:
    """Returns the task's scores of `serve` on the main evaluation set, or none if there is no such set or score.

    Args:
        task: The one whose `serve` was exported, which may be the session's `without_adaptation`.
    """
    can_score = overrides(task, "evaluate_served") or overrides(task, "evaluate_whole")
    return _Evaluator(session).score(task, serve, title) if can_score and session.eval_sources else {}


class _Evaluator(Evaluator):
    def score(self, task: Task, serve: Serve, title: str) -> dict[str, float]:
        sources, experiment = self._session.eval_sources, self._session.experiment
        name = MAIN_SET if MAIN_SET in sources else next(iter(sources))
        source = self._session.scored(name).source
        most = experiment.eval_steps and experiment.eval_steps * experiment.eval_batch_size
        examples = min(source.info.examples, most or source.info.examples)
        metrics: list[Metric] = list(task.metrics())
        with self._reading(source):
            values = self._aggregate(self._served(task, source, examples, serve, title), metrics, from_config=0)
        return {f"{name}/{metric}": value for metric, value in values.items()}

    def _served(self, task: Task, source: data.Source, examples: int, serve: Serve, title: str) -> Iterator[Results]:
        if self._server:
            batches = whole.results_of(task, source, examples, serve, 1)
        else:
            batches = self._one_by_one(task, source, examples, serve)
        with console.progress(f"Evaluating {title}", 0, examples) as show:
            for done, results in enumerate(batches, start=1):
                signals.check()
                yield results
                show(completed=done)

    def _one_by_one(self, task: Task, source: data.Source, examples: int, serve: Serve) -> Iterator[Results]:
        session = self._session
        evaluate = graph(user_code(task.evaluate_served))
        prepared = data.evaluation_batches(
            source,
            seed=session.experiment.seed,
            batch_size=1,
            context=tf.distribute.InputContext(),
            prepare=user_code(session.task.prepare),
            examples=examples,
            always_prepare=session.task.always_prepare,
        )
        for example, batch in zip(examples_of(source, examples), prepared, strict=True):
            outputs = {name: tf.constant(values) for name, values in serve(**_raw_inputs(session, example)).items()}
            yield {name: values.numpy() for name, values in evaluate(outputs, batch).items()}


def _raw_inputs(session: Session, example: Results) -> Results:
    batch = {name: tf.constant(values)[None] for name, values in example.items()}
    specs = session.task.serving_inputs(session.data)
    return {
        name: tf.cast(values, specs[name].dtype).numpy()
        for name, values in session.task.raw_inputs(batch, session.data).items()
    }
