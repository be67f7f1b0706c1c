"""General metrics: the mean of a result, and the errors of a regression."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from expkit.task import Metric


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

    def per_example(self, results: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        values = results[self.inputs[0]]
        return {self.inputs[0]: values.astype(np.float32).reshape(len(values), -1).mean(axis=1)}


class Errors(Metric):
    """`mae`, `rmse` and `r2`, as means over the values, and for several values also of each, as in `mae/<name>`.

    It reads `target` and `prediction`, [examples] or [examples, values]. It works in float64, since Keras's R² loses
    all digits when a target's mean is large beside its spread. R² is NaN for a constant target.
    """

    inputs = ("target", "prediction")

    def __init__(self, names: Sequence[str] = ()) -> None:
        self._names = names if len(names) > 1 else ()
        parts = ["", *(f"/{name}" for name in self._names)]
        self.higher_is_better = {figure + part: figure == "r2" for figure in ("mae", "rmse", "r2") for part in parts}
        self._batches: list[np.ndarray] = []

    def update(self, results: Mapping[str, np.ndarray]) -> None:
        self._batches.append(np.stack([results[key].reshape(len(results[key]), -1) for key in self.inputs]))

    def result(self) -> dict[str, float]:
        target, prediction = np.concatenate(self._batches, axis=1).astype(np.float64)
        squares = np.square(prediction - target).mean(axis=0)
        spread = np.where(np.ptp(target, axis=0) > 0, target.var(axis=0), math.nan)
        figures = {
            "mae": np.abs(prediction - target).mean(axis=0),
            "rmse": np.sqrt(squares),
            "r2": 1 - squares / spread,
        }
        each = {f"{figure}/{name}": figures[figure][at] for figure in figures for at, name in enumerate(self._names)}
        return {figure: values.mean() for figure, values in figures.items()} | each
