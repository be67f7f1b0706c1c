"""Per-class scores, for one class or for any number of labels per image."""

import collections
import math
from collections.abc import Mapping, Sequence

import numpy as np

from expkit.experiments.classification import confusion
from expkit.statistics.estimates import auc, average_precision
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
            "confusion_matrix.csv": csv_file([["label", "prediction", "examples"], *pairs]),
            "per_class.csv": csv_file([["class", *columns], *zip(names, *columns.values(), strict=True)]),
        }

    def pictures(self) -> dict[str, bytes]:
        return {"confusion_matrix.png": confusion.draw(self._pairs, self._names)}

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


class LabelReport(Metric):
    """Each label's precision, recall, F1, average precision and AUC, as scikit-learn defines them, and their means.

    A label is predicted where its probability is above 0.5, or reaches its fitted threshold. A ratio with a zero
    denominator is 0. Average precision is NaN for a label that no example has, and AUC also for one that all have;
    their means leave those out.
    """

    inputs = ("label", "logits")
    higher_is_better = True

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._batches: list[np.ndarray] = []

    def update(self, results: Mapping[str, np.ndarray]) -> None:
        present = results.get("present", results["logits"] > 0)
        self._batches.append(np.stack([results["label"], results["logits"], present]))

    def result(self) -> dict[str, float]:
        truth, logits, present = np.concatenate(self._batches, axis=1)
        columns, hits = self._per_label(), (present > 0) == (truth > 0)
        scores = {f"macro_{name}": columns[name].mean() for name in ("precision", "recall", "f1")}
        scores["micro_f1"] = 2 * np.sum(hits & (truth > 0)) / max(1, np.sum(truth > 0) + np.sum(present))
        scores["exact_match"] = hits.all(axis=1).mean()
        for name, title in (("average_precision", "mean_average_precision"), ("auc", "macro_auc")):
            defined = columns[name][~np.isnan(columns[name])]
            scores[title] = defined.mean() if defined.size else math.nan
        del columns["support"]
        scores |= {
            f"{figure}/{name}": own[at] for figure, own in columns.items() for at, name in enumerate(self._names)
        }
        return scores if np.isfinite(logits).all() else dict.fromkeys(scores, math.nan)

    def files(self) -> dict[str, bytes]:
        columns = self._per_label()
        rows = zip(map(as_text, self._names), *columns.values(), strict=True)
        return {"per_label.csv": csv_file([["label", *columns], *rows])}

    def _per_label(self) -> dict[str, np.ndarray]:
        truth, logits, present = np.concatenate(self._batches, axis=1)
        truth, predicted = truth > 0, present > 0
        hits, support = np.sum(truth & predicted, axis=0), truth.sum(axis=0)
        return {
            "precision": hits / np.maximum(predicted.sum(axis=0), 1),
            "recall": hits / np.maximum(support, 1),
            "f1": 2 * hits / np.maximum(support + predicted.sum(axis=0), 1),
            "average_precision": np.array([own.value for own in map(average_precision, truth.T, logits.T)]),
            "auc": np.array([own.value for own in map(auc, truth.T, logits.T)]),
            "support": support,
        }
