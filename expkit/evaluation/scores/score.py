"""What a score is: a part that runs in the evaluation step, and a part that sees the whole set on the host."""

import abc
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from expkit.evaluation.metrics import Metric


class Score(abc.ABC):
    """Compares one output of a model with its target. A `metric.<name>` factory takes no arguments from its caller.

    It holds settings and no state. A task uses it through `Scored`.

    Attributes:
        name: Of the figure.
        parts: The keys of what `measure` returns.
        kinds: The kinds of output that it suits, as `Loss.kinds` defines them.
    """

    name: str
    parts: tuple[str, ...]
    kinds: tuple[str, ...] = ("values", "class", "mask", "survival")

    @abc.abstractmethod
    def measure(self, target: tf.Tensor, prediction: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns a few numbers for each example, [batch, ...], from float32 tensors. They are kept for a whole set."""

    @abc.abstractmethod
    def summarize(self, parts: Mapping[str, np.ndarray]) -> dict[str, float]:
        """Returns figures, under `name` and `<name>/<detail>`, from float64 parts [examples, ...].

        The keys must not depend on the values. A figure that the examples leave undefined is NaN.
        """


class Scored(Metric):
    """One pass of a score over one output.

    Return `measure` among the results of `Task.evaluate`, and a fresh instance from `Task.metrics`.

    Args:
        prefix: Goes before the names of the figures, as in 'tumour/'. It keeps the outputs of a model apart.
    """

    def __init__(self, score: Score, prefix: str = "") -> None:
        self._score, self._prefix = score, prefix
        self._keys = {part: f"{prefix}{score.name}:{part}" for part in score.parts}
        self._batches: dict[str, list[np.ndarray]] = {part: [] for part in score.parts}
        self.inputs = tuple(self._keys.values())

    def measure(self, target: tf.Tensor, prediction: tf.Tensor) -> dict[str, tf.Tensor]:
        return {self._keys[part]: values for part, values in self._score.measure(target, prediction).items()}

    def update(self, results: Mapping[str, np.ndarray]) -> None:
        for part, key in self._keys.items():
            self._batches[part].append(np.array(results[key], np.float64))

    def result(self) -> dict[str, float]:
        figures = self._score.summarize({part: np.concatenate(rows) for part, rows in self._batches.items()})
        return {self._prefix + name: float(value) for name, value in figures.items()}
