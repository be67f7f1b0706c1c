"""Turns per-example results into the scores of an evaluation set."""

import abc
from collections.abc import Mapping

import keras
import numpy as np

from expkit.data.source import Features
from expkit.task import Task


class Metric(abc.ABC):
    """Scores over a whole evaluation set, such as F1 or AUC. A task returns them from `metrics`.

    It runs on the host and sees each example once, in order, with padding removed and all replicas gathered. Register
    a subclass as `metric.<name>` to add it to any task with `Experiment.metrics`.

    Attributes:
        inputs: The names, among the results of `Task.evaluate` and `compute_inputs`, that it reads. These are not
            averaged.
        higher_is_better: For all of its scores, or as a dict by the score's name. `keep_best`, early stopping, sweeps
            and the report then need no direction.
        reference_set: A set that `update_reference` receives first: 'train', or a name in `Experiment.reference_data`.
        evaluation_set: The evaluation set that it scores, which is assigned before it receives anything.
    """

    inputs: tuple[str, ...]
    higher_is_better: bool | Mapping[str, bool] | None = None
    reference_set: str | None = None
    evaluation_set: str = ""

    def compute_inputs(self, task: Task, model: keras.Model, batch: Features) -> Features:
        """Returns more results for each example, [batch, ...], beside those of `Task.evaluate`.

        Runs in replica context.
        """
        return {}

    def update_reference(self, results: Mapping[str, np.ndarray]) -> None:
        """Takes the `inputs` of one batch of the reference set, which is prepared and scored as in evaluation."""
        raise NotImplementedError(f"{type(self).__name__} has a reference_set, so it needs update_reference")

    @abc.abstractmethod
    def update(self, results: Mapping[str, np.ndarray]) -> None:
        """Takes the results of one batch, each [examples, ...]."""

    @abc.abstractmethod
    def result(self) -> dict[str, float]:
        """Returns scores by name, without the name of the set. Name a per-class score like `recall/<class>`."""

    def files(self) -> dict[str, bytes]:
        """Returns pictures and tables by file name. They are stored with the result, and PNGs go to TensorBoard."""
        return {}


class Mean(Metric):
    """The mean of one number per example. Each result of `Task.evaluate` that no metric reads gets one.

    Return one from `Task.metrics` to give that result a direction.
    """

    def __init__(self, name: str, higher_is_better: bool | None = None) -> None:
        self.inputs, self.higher_is_better = (name,), higher_is_better
        self._total, self._count = 0.0, 0

    def update(self, results: Mapping[str, np.ndarray]) -> None:
        values = results[self.inputs[0]]
        self._total += float(values.astype(np.float64).sum())
        self._count += values.size

    def result(self) -> dict[str, float]:
        return {self.inputs[0]: self._total / self._count}
