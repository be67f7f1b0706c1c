"""Scores the model on the evaluation sets, each example once."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np
import tensorflow as tf

from expkit import data
from expkit.data.leakage import ScoredSet
from expkit.data.pipeline import IS_EXAMPLE
from expkit.errors import UsageError
from expkit.evaluation import unbatched
from expkit.evaluation.batch_step import BatchStep
from expkit.evaluation.heads import HeadScores, Rows, ScoreOfHead
from expkit.evaluation.knn import Knn
from expkit.evaluation.metrics import Mean
from expkit.experiment import MAIN_SET
from expkit.protocols import EvaluatesWhole, Summarizes, heads_of
from expkit.runs import leaks
from expkit.runs.directions import Direction
from expkit.runtime import console, device_memory
from expkit.session.builder import BuiltModel
from expkit.session.datasets import DataSets
from expkit.statistics.head import UNFITTED
from expkit.storage.spreadsheet import as_text, csv_file
from expkit.task import Metric

Results = dict[str, np.ndarray]

_MOST_LISTED = 10_000


class Evaluation(NamedTuple):
    """The result of one pass over every set.

    Attributes:
        scores: `<set>/<metric>`, and the `leaks.COUNTS` of every set.
        files: The metrics' files, as `<set>/<file name>`.
        directions: What the metrics have declared, by the name of the score without its set.
        predictions: An open Parquet file for each set, if they were asked for.
    """

    scores: dict[str, float]
    files: dict[str, bytes]
    directions: dict[str, Direction]
    predictions: Mapping[str, IO[bytes]] = {}


class Evaluator:
    """Evaluates the model with the weights that it has at the time, on its sets in their listed order.

    Args:
        draws: False leaves out the metrics' `pictures`.
    """

    def __init__(self, built: BuiltModel, datasets: DataSets, draws: bool = True) -> None:
        self._built, self._datasets, experiment = built, datasets, built.experiment
        self.step, self._draws = BatchStep(built), draws
        if self._datasets.evaluation and not (self.step.has_results or experiment.metrics or built.task.metrics()):
            raise UsageError(f"Experiment.eval_data is set, but {type(built.task).__name__} has no `evaluate`.")
        if not self._datasets.evaluation and (experiment.metrics or experiment.reference_data):
            setting = "metrics" if experiment.metrics else "reference_data"
            raise UsageError(f"Experiment.{setting} has no effect without Experiment.eval_data.")
        self._heads = heads_of(built.task)
        experiment.fitting.check(self._heads)
        self._validation = self._validation_set() if experiment.fitting else None
        self._directions: dict[str, Direction] = {}
        self._batches: dict[tuple[int, int], Iterable[data.Features]] = {}

    def _validation_set(self) -> str:
        usable = [name for name, is_test in self._datasets.test_splits.items() if not is_test]
        if not usable:
            raise UsageError(
                "A threshold or temperature is fitted on validation data, and Experiment.eval_data has no set that is "
                "not a test split. Evaluate a slice of the training split that is not trained on as 'eval'."
            )
        return MAIN_SET if MAIN_SET in usable else usable[0]

    def fit(self, most_examples: int | None = None) -> None:
        """Fits the temperature and thresholds that the config asks for to the present weights, on validation data."""
        if not (name := self._validation):
            return
        source, fitting = self._datasets.scored(name).source, self._built.experiment.fitting
        heads = list(filter(fitting.applies_to, self._heads))
        keys = {key for head in heads for key in head.inputs}
        with self._reading(source):
            results = self._results(name, source, self._examples(source, most_examples))
            batches = [{key: batch[key] for key in keys & batch.keys()} for batch in results]
        if keys - batches[0].keys():
            raise UsageError(f"{type(self._built.task).__name__}.evaluate lacks the `results` of its heads.")
        for head in heads:
            truth, logits = (np.concatenate([batch[key] for batch in batches]) for key in head.inputs)
            if most_examples:  # A sample need not have every class, and only shows the names of the scores.
                truth = np.full_like(truth, fitting.unfitted(head).positive)
            self._built.decisions[head.name] = fitting.fit(head, truth, logits)

    def _examples(self, source: data.Source, most: int | None = None) -> int:
        steps, size = self._built.experiment.eval_steps, self._built.experiment.eval_batch_size
        return min(limit for limit in (source.info.examples, most, steps and steps * size) if limit)

    def run(self, most_examples: int | None = None, predicts: bool = False) -> Evaluation:
        built, experiment = self._built, self._built.experiment
        self.fit(most_examples)
        predictions: dict[str, IO[bytes]] = {}
        references = functools.cache(functools.partial(self._reference_results, most_examples))
        scores: dict[str, float] = {}
        files: dict[str, bytes] = {}
        for name in self._datasets.evaluation:
            scored = self._datasets.scored(name)
            source = scored.source
            examples = self._examples(source, most_examples)
            metrics = self.step.metrics(name)
            for metric in metrics:
                for results in references(metric.reference_set) if metric.reference_set else ():
                    metric.update_reference(results)
            with self._reading(source):
                rows = Rows(scored) if predicts and built.devices.workers.is_chief else None
                values = self._aggregate(self._results(name, source, examples), metrics, len(experiment.metrics), rows)
                if rows and "." not in name:  # A suite has too many sets for pictures of each.
                    files |= {f"{name}/{file}": content for file, content in rows.files().items()}
            predictions |= {name: rows.finish()} if rows else {}
            for head in filter(experiment.fitting.applies_to, self._heads) if name == self._validation else ():
                values |= experiment.fitting.as_scores(head, built.decisions[head.name])
            values |= {leaks.EXAMPLES: examples, leaks.LEFT_OUT: len(scored.left_out)}
            if experiment.score_seen != "nothing":
                values[leaks.SEEN] = int(scored.was_seen[:examples].sum())
            if self._datasets.exposure.seen.unknown:
                values[leaks.SEEN] = math.nan
            scores |= {f"{name}/{metric}": value for metric, value in values.items()}
            if most_examples is None:  # Drawing plots takes time, and a sample's files would be discarded.
                for metric in metrics:
                    own = (metric.pictures() if self._draws else {}) | metric.files()
                    files |= {f"{name}/{file}": content for file, content in own.items()}
                if scored.left_out.size:
                    files[f"{name}/{leaks.FILE}"] = _list_of_left_out(self._datasets.evaluation[name], scored)
        summary, more_files = built.task.summarize(scores) if isinstance(built.task, Summarizes) else ({}, {})
        return Evaluation(scores | summary, files | more_files, dict(self._directions), predictions)

    def sample(self) -> Evaluation:
        """Evaluates one batch of each set, which shows the names of the scores and any error."""
        with console.muted():
            return self.run(1 if self.step.serve else self._batch_size())

    def traced(self, name: str) -> Any:
        """Returns the concrete function of one step on the set `name`, without running it."""
        if self.step.serve:
            return self.step.serve.step.get_concrete_function()
        source = self._datasets.scored(name).source
        context = tf.distribute.InputContext(num_replicas_in_sync=self._built.devices.replicas)
        size = self._batch_size(source.info.examples)
        specs = self._datasets.evaluation_batches(source, source.info.examples, size, context).element_spec
        return self.step.of_size(size).get_concrete_function(specs, tf.constant(0, tf.int64), None)

    def _batch_size(self, examples: int | None = None) -> int:
        """Returns `eval_batch_size`, at most `examples`, rounded up for the replicas. Padding changes no result."""
        wanted, replicas = self._built.experiment.eval_batch_size, self._built.devices.replicas
        return math.ceil(min(wanted, examples or wanted) / replicas) * replicas

    def _aggregate(
        self, batches: Iterator[Results], metrics: list[Metric], from_config: int, rows: Rows | None = None
    ) -> dict[str, float]:
        """Feeds the metrics and returns their scores. The last `from_config` come from `Experiment.metrics`."""
        first, built = next(batches), self._built
        decisions = {head.name: built.experiment.fitting.unfitted(head) for head in self._heads} | built.decisions
        # A subclass of a built-in task may evaluate in its own way, without its parent's heads.
        heads = [HeadScores(head, decisions[head.name]) for head in self._heads if head.inputs[0] in first]
        read = {name for metric in (*metrics, *heads) for name in metric.inputs}
        if missing := read - first.keys():
            raise UsageError(f"A metric reads {', '.join(sorted(missing))}, which the task's results lack.")
        metrics = [*map(Mean, sorted(first.keys() - read)), *metrics]
        for metric in metrics:
            vars(metric)["head_decisions"] = decisions
        for results in itertools.chain([first], batches):
            for head in heads:
                results = results | head.decided(results)
            for metric in (*metrics, *heads):
                metric.update(results)
            if rows:
                rows.add(results, [*metrics, *heads])
        scores: dict[str, float] = {}
        added = len(metrics) - from_config
        for place, metric in enumerate(metrics):
            own = {name: float(value) for name, value in metric.result().items()}
            taken = own.keys() & scores.keys()
            if place >= added and taken and not isinstance(metric, ScoreOfHead):
                raise UsageError(f"Experiment.metrics: two scores are named '{min(taken)}'. Give one another name.")
            scores |= own
            self._directions |= _directions(metric, own)
        for head in heads:  # A score that the task reports itself stays, unless it would ignore what has been fitted.
            own = head.result()
            scores |= {name: own[name] for name in own if name not in scores or head.decision != UNFITTED}
            self._directions |= _directions(head, own)
        return scores

    def _reference_results(self, most_examples: int | None, name: str) -> list[Results]:
        source = self._datasets.reference(name)
        examples = min(source.info.examples, most_examples or source.info.examples)
        with self._reading(source):
            return list(self._results(name, source, examples, reference=name))

    @contextlib.contextmanager
    def _reading(self, source: data.Source) -> Iterator[None]:
        work = f"evaluating batches of {self._batch_size(None if self.step.serve else source.info.examples)}"
        with data.reading(source), device_memory.explained(work, "Lower Experiment.eval_batch_size."):
            yield

    def _results(
        self, name: str, source: data.Source, examples: int, reference: str | None = None
    ) -> Iterator[Results]:
        built, done = self._built, 0
        if self.step.serve and isinstance(built.task, EvaluatesWhole):
            batches = unbatched.results_of(built.task, source, examples, self.step.serve, self._batch_size())
        else:
            batches = self._batch_results(self._fastest(name, source, examples), examples, reference)
        with console.progress(f"Evaluating {name}", 0, examples, shown=not built.experiment.eager) as show:
            for results in batches:
                yield results
                done += len(next(iter(results.values()), ()))
                show(completed=min(examples, done))

    def _fastest(self, name: str, source: data.Source, examples: int) -> data.Source:
        """Returns cached features in place of the examples, unless a user's own metric may read the examples."""
        readers = {type(metric).compute_inputs for metric in self.step.metrics()}
        return (
            source
            if readers - {Metric.compute_inputs, Knn.compute_inputs}
            else self._datasets.cached(source, examples, name)
        )

    def _batch_results(self, source: data.Source, examples: int, reference: str | None) -> Iterator[Results]:
        built, size = self._built, self._batch_size(examples)
        if (id(source), examples) not in self._batches:
            self._batches[id(source), examples] = built.devices.distribute(
                functools.partial(self._datasets.evaluation_batches, source, examples, size), "eval_batch_size"
            )
        first = 0
        batches: Any = self._batches[id(source), examples]
        step = self.step.of_size(size)
        if IS_EXAMPLE in batches.element_spec and not built.experiment.eager:  # One trace serves all their shapes.
            step = step.get_concrete_function(batches.element_spec, tf.TensorSpec([], tf.int64), reference)
        for batch in batches:
            built.devices.workers.check_signals()
            with built.devices.workers.timed():
                results = step(batch, tf.constant(first, tf.int64), reference)
                is_example = results.pop(IS_EXAMPLE, None)
                count = min(size, examples - first) if is_example is None else int(is_example.numpy().sum())
                arrays = {key: values.numpy()[:count] for key, values in results.items()}
            first += count
            yield arrays


def _list_of_left_out(source: data.Source, scored: ScoredSet) -> bytes:
    names = source.example_names() or range(source.info.examples)
    pairs = zip(scored.left_out[:_MOST_LISTED].tolist(), scored.is_copy.tolist(), strict=False)
    rows = [[as_text(str(names[row])), "itself or a copy" if is_copy else "its group"] for row, is_copy in pairs]
    return csv_file([["example", "seen"], *rows])


def _directions(metric: Metric, names: Iterable[str]) -> dict[str, Direction]:
    declared = metric.higher_is_better
    rises = declared if isinstance(declared, Mapping) else dict.fromkeys(names, declared)
    return {name: "max" if value else "min" for name, value in rises.items() if isinstance(value, bool)}
