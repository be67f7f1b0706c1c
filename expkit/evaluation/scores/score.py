"""The `Score` interface for metrics of one model output, and `Scored`, which turns a score into a `Metric`."""

import abc
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from expkit.task import Metric


class Score(abc.ABC):
    """Base class for a metric that compares one output of a model with its target.

    A score has two parts. `measure` runs in the evaluation step and reduces each example to a few numbers. `summarize`
    runs on the host and computes the final values from those numbers for the whole set. A score holds only its
    settings: a task wraps it in `Scored`, which accumulates the results.

    Register a subclass as `metric.<name>` to select it in gin files. Tasks construct it without arguments.

    Attributes:
        name: The name under which the score is reported.
        parts: The keys of the dict that `measure` returns.
        kinds: The kinds of output that the score supports. `Loss.kinds` defines them.
        higher_is_better: As for a `Metric`.
        is_per_example: Whether it also makes sense for one example, such as one mask. It is then stored for each.
    """

    name: str
    parts: tuple[str, ...]
    kinds: tuple[str, ...] = ("values", "class", "mask", "survival")
    higher_is_better: bool | Mapping[str, bool] | None = None
    is_per_example = False

    @abc.abstractmethod
    def measure(self, target: tf.Tensor, prediction: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns a tensor [batch, ...] for each key in `parts`, from a float32 `target` and `prediction`.

        It runs in replica context. The results for the whole set are held in memory, so keep them small.
        """

    @abc.abstractmethod
    def summarize(self, parts: Mapping[str, np.ndarray]) -> dict[str, float]:
        """Returns the scores of a set, under the key `name` and optionally under keys `<name>/<detail>`.

        `parts` holds the results of `measure` for the whole set, as float64 arrays [examples, ...]. The returned keys
        must not depend on the values. Return NaN for a score that is undefined on these examples.
        """


class Scored(Metric):
    """A `Metric` that accumulates a `Score` for one model output over one pass through an evaluation set.

    Include the result of `measure` in the results of `Task.evaluate`, and return a new instance with the same arguments
    from `Task.metrics`.

    Args:
        score: The score to compute.
        prefix: Prepended to the names of the scores, as in 'tumour/', to distinguish the outputs of a model.
    """

    def __init__(self, score: Score, prefix: str = "") -> None:
        self._score, self._prefix = score, prefix
        self._keys = {part: f"{prefix}{score.name}:{part}" for part in score.parts}
        self._batches: dict[str, list[np.ndarray]] = {part: [] for part in score.parts}
        self.inputs = tuple(self._keys.values())
        rises = score.higher_is_better
        self.higher_is_better = {prefix + name: rises[name] for name in rises} if isinstance(rises, Mapping) else rises

    def measure(self, target: tf.Tensor, prediction: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns the results of `Score.measure` under the keys that `update` reads. Call it in `Task.evaluate`."""
        return {self._keys[part]: values for part, values in self._score.measure(target, prediction).items()}

    def update(self, results: Mapping[str, np.ndarray]) -> None:
        """Stores the measurements of one batch."""
        for part, key in self._keys.items():
            self._batches[part].append(np.array(results[key], np.float64))

    def result(self) -> dict[str, float]:
        """Returns `Score.summarize` of all stored measurements, with `prefix` added to the names."""
        figures = self._score.summarize({part: np.concatenate(rows) for part, rows in self._batches.items()})
        return {self._prefix + name: float(value) for name, value in figures.items()}

    def per_example(self, results: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns the score of each example by itself, if it has one."""
        if not self._score.is_per_example:
            return {}
        parts = {part: np.array(results[key], np.float64) for part, key in self._keys.items()}
        rows = range(len(next(iter(parts.values()))))
        each = (self._score.summarize({part: own[row : row + 1] for part, own in parts.items()}) for row in rows)
        return {self._prefix + self._score.name: np.array([own[self._score.name] for own in each], np.float64)}
