"""Scores an output, and its loss, over those examples of a set that have its label."""

import warnings
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from expkit.evaluation.scores import Score, Scored
from expkit.evaluation.scores.classes import ratio
from expkit.experiments.medical.outputs import Output
from expkit.losses import Loss


class Labelled(Scored):
    """Computes a score over the labelled examples only, and reports it as `<output>_<score>`."""

    def __init__(self, score: Score, output: Output) -> None:
        super().__init__(score, f"{output.name}_")
        self._output, self._flag = output, f"{output.name}:labelled"
        self.inputs = (*self.inputs, self._flag)

    def measure(self, target: tf.Tensor, prediction: tf.Tensor) -> dict[str, tf.Tensor]:
        return super().measure(target, prediction) | {self._flag: self._output.labelled(target)}

    def update(self, results: Mapping[str, np.ndarray]) -> None:
        super().update({key: results[key][results[self._flag] > 0] for key in self.inputs})

    def per_example(self, results: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        is_labelled = results[self._flag] > 0
        return {name: np.where(is_labelled, own, np.nan) for name, own in super().per_example(results).items()}

    def result(self) -> dict[str, float]:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # The mean of no examples is NaN.
            return super().result()


class LossScore(Score):
    """Reports a loss and the number of labelled examples. With `Loss.spans_batch`, the whole set is one batch."""

    name = "loss"

    def __init__(self, loss: Loss) -> None:
        self._loss, self.higher_is_better = loss, {"loss": False}
        self.parts = ("target", "prediction") if loss.spans_batch else ("values", "weights")

    def measure(self, target: tf.Tensor, prediction: tf.Tensor) -> dict[str, tf.Tensor]:
        parts = (target, prediction) if self._loss.spans_batch else self._loss(target, prediction)
        return dict(zip(self.parts, parts, strict=True))

    def summarize(self, parts: Mapping[str, np.ndarray]) -> dict[str, float]:
        values, weights = (parts[name] for name in self.parts)
        if self._loss.spans_batch and len(values):
            terms = self._loss(tf.constant(values, tf.float32), tf.constant(weights, tf.float32))
            values, weights = (np.array(part, np.float64) for part in terms)
        return {"loss": float(ratio((values * weights).sum(), weights.sum())), "labelled": len(values)}
