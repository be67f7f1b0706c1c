"""k-nearest-neighbour evaluation of a model's representations."""

import functools
import math
from collections.abc import Mapping
from typing import Literal

import keras
import numpy as np
import tensorflow as tf

from expkit.data.source import Features
from expkit.errors import UsageError
from expkit.parameters import PositiveFloat, PositiveInt
from expkit.registry import register
from expkit.task import Metric, Task

_FEATURES, _LABEL = "knn:features", "knn:label"
_MOST_DISTANCES = 2**24


@register("metric", "knn")
class Knn(Metric):
    """The accuracy of a vote among each example's nearest neighbours in a reference set, for Experiment.metrics.

    It compares what `Task.embed` returns, and holds the reference set's in memory. A tie goes to the lower class index.

    Args:
        k: The number of neighbours.
        distance: 'cosine' or 'euclidean'.
        temperature: A neighbour's vote weighs exp(-distance / temperature). With None, all votes are equal.
        reference: 'train' for the training data, or a name in `Experiment.reference_data`.
        name: The name of the score.
    """

    inputs = (_FEATURES, _LABEL)
    higher_is_better = True

    def __init__(
        self,
        k: PositiveInt = 20,
        distance: Literal["cosine", "euclidean"] = "cosine",
        temperature: PositiveFloat | None = None,
        reference: str = "train",
        name: str = "knn_accuracy",
    ) -> None:
        self._k, self._is_cosine, self._temperature, self._name = k, distance == "cosine", temperature, name
        self.reference_set = reference
        self._batches: list[Mapping[str, np.ndarray]] = []
        self._hits: list[np.ndarray] = []

    def compute_inputs(self, task: Task, model: keras.Model, batch: Features) -> Features:
        label = batch.get("label")
        if label is None or label.shape.rank != 1 or not label.dtype.is_integer:
            raise UsageError(
                "metric.knn needs a class as `label`, in the evaluation sets and in its reference set. If the training "
                "data has none, name a labelled set with Experiment.reference_data and metric.knn.reference."
            )
        features = tf.cast(task.embed(model, batch), tf.float32)
        return {_FEATURES: tf.reshape(features, [label.shape[0], -1]), _LABEL: label}

    def update_reference(self, results: Mapping[str, np.ndarray]) -> None:
        self._batches.append(results)

    def update(self, results: Mapping[str, np.ndarray]) -> None:
        bank, _, _ = self._bank
        features, rows = self._points(results[_FEATURES]), max(1, _MOST_DISTANCES // len(bank))
        if np.isfinite(features).all() and np.isfinite(bank).all():
            chosen = [self._vote(features[start : start + rows]) for start in range(0, len(features), rows)]
            self._hits.append(np.concatenate(chosen) == results[_LABEL])
        else:
            self._hits.append(np.array([math.nan]))

    def result(self) -> dict[str, float]:
        return {self._name: float(np.concatenate(self._hits).mean())}

    @functools.cached_property
    def _bank(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The reference points, their squared lengths and their labels."""
        features, labels = (np.concatenate([batch[name] for batch in self._batches]) for name in self.inputs)
        points = self._points(features)
        return points, np.square(points).sum(axis=1), labels

    def _points(self, features: np.ndarray) -> np.ndarray:
        # In float32, the products below would cancel for points that are close together and far from the origin.
        points = features.astype(np.float64)
        return points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-30) if self._is_cosine else points

    def _vote(self, points: np.ndarray) -> np.ndarray:
        bank, squares, labels = self._bank
        products = points @ bank.T
        if self._is_cosine:
            distances = 1 - products
        else:
            distances = np.sqrt(np.maximum(np.square(points).sum(axis=1, keepdims=True) - 2 * products + squares, 0))
        k = min(self._k, len(bank))
        nearest = np.argpartition(distances, k - 1, axis=1)[:, :k]
        near = np.take_along_axis(distances, nearest, axis=1)
        weights = np.exp((near.min(axis=1, keepdims=True) - near) / self._temperature) if self._temperature else 1.0
        classes, neighbours = np.unique(labels[nearest], return_inverse=True)
        votes = np.zeros([len(points), len(classes)])
        np.add.at(votes, (np.arange(len(points))[:, None], neighbours.reshape(nearest.shape)), weights)
        return classes[votes.argmax(axis=1)]
