"""Per-class metrics and the confusion matrix."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np

from expkit.experiments.classification import confusion
from expkit.storage.spreadsheet import as_text, csv_file
from expkit.task import Metric


class ClassReport(Metric):
    """Precision, recall, F1 and support of each class, and their means, as scikit-learn defines them.

    A ratio with a zero denominator is 0. Macro averages cover the classes that occur as a label or as a prediction, and
    balanced accuracy covers those that occur as a label. A `class_id` of -1 is a miss that does not affect any class's
    precision.
    """

    inputs = ("label", "class_id")

    def __init__(self, class_names: Sequence[str]) -> None:
        self._names = class_names
        # Sparse: a full matrix of 20,000 classes would take gigabytes.
        self._pairs: collections.Counter[tuple[int, int]] = collections.Counter()

    def update(self, results: Mapping[str, np.ndarray]) -> None:
        self._pairs.update(zip(results["label"].tolist(), results["class_id"].tolist(), strict=True))

    def result(self) -> dict[str, float]:
        columns, occurs = self._per_class()
        means = {f"macro_{name}": columns[name][occurs].mean() for name in ("precision", "recall", "f1")}
        means["balanced_accuracy"] = columns["recall"][columns["support"] > 0].mean()
        return means | {
            f"{figure}/{name}": value
            for figure, values in columns.items()
            for name, value in zip(self._names, values.tolist(), strict=True)
        }

    def files(self) -> dict[str, bytes]:
        columns, _ = self._per_class()
        names = [as_text(name) for name in self._names]
        cells = sorted(self._pairs.items())
        pairs = ([names[label], names[guess] if guess >= 0 else "", count] for (label, guess), count in cells)
        return {
            "confusion_matrix.png": confusion.draw(self._pairs, self._names),
            "confusion_matrix.csv": csv_file([["label", "prediction", "examples"], *pairs]),
            "per_class.csv": csv_file([["class", *columns], *zip(names, *columns.values(), strict=True)]),
        }

    def _per_class(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Returns the metrics, each [classes], and a mask of the classes that occur as a label or a prediction."""
        hits, support, predicted = np.zeros((3, len(self._names)), np.int64)
        for (label, guess), count in self._pairs.items():
            support[label] += count
            hits[label] += count * (label == guess)
            if guess >= 0:
                predicted[guess] += count
        columns = {
            "precision": hits / np.maximum(predicted, 1),
            "recall": hits / np.maximum(support, 1),
            "f1": 2 * hits / np.maximum(support + predicted, 1),
            "support": support,
        }
        return columns, support + predicted > 0
