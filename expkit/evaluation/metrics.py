"""Turns per-example results into the scores of an evaluation set."""

import abc
from collections.abc import Mapping

import numpy as np


class Metric(abc.ABC):
    """A score over a whole evaluation set that is not a mean of per-example numbers, such as F1 or AUC.

    It runs on the host and sees each example once, in order, with padding removed and all replicas gathered.

    Attributes:
        inputs: The names, among the results of `Task.evaluate`, that it reads. These are not averaged.
    """

    inputs: tuple[str, ...]

    @abc.abstractmethod
    def update(self, results: Mapping[str, np.ndarray]) -> None:
        """Takes the results of one batch, each [examples, ...]."""

    @abc.abstractmethod
    def result(self) -> dict[str, float]:
        """Returns scores by name, without the name of the set. Name a per-class score like `recall/<class>`."""

    def files(self) -> dict[str, bytes]:
        """Returns pictures and tables by file name. They are stored with the result, and PNGs go to TensorBoard."""
        return {}
