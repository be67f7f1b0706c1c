"""One head's predictions for a whole set, and their scores. It holds one column at a time, however many classes."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from expkit.statistics import estimates
from expkit.statistics.estimates import Estimate
from expkit.statistics.head import UNFITTED, Decision, Head

Column = Callable[[int], np.ndarray]

# Whether higher is better, for the scores that every classifier reports.
STANDARD = {"auc": True, "average_precision": True, "brier": False, "calibration_error": False}
AT_THRESHOLD = ("sensitivity", "specificity")
_ALIASES = {"macro_auc": "auc", "mean_average_precision": "average_precision"}


@dataclasses.dataclass(frozen=True)
class Predicted:
    """`truth` and `outputs` return the head's column at a place. One class is a column of indices, -1 if unknown."""

    head: Head
    truth: Column
    outputs: Column
    decision: Decision = UNFITTED

    @functools.cached_property
    def examples(self) -> int:
        return len(self.truth(0))

    @functools.cached_property
    def classes(self) -> np.ndarray:
        """Each example's true class, or -1."""
        indices = self.truth(0).astype(np.int64)
        return np.where(indices < len(self.head.names), np.maximum(indices, -1), -1)

    @functools.cached_property
    def decided(self) -> tuple[np.ndarray, np.ndarray]:
        """Each example's predicted class, and the probability of that."""
        if self.head.is_binary:
            both = np.stack([self.outputs(0), self.outputs(1)], axis=1)
            best = self.head.decide(both, self.decision)
            return best, both[np.arange(len(both)), best]
        best, highest = np.zeros(self.examples, np.int64), self.outputs(0)
        for place in range(1, len(self.head.names)):
            column = self.outputs(place)
            best[column > highest] = place
            highest = np.maximum(highest, column)
        return best, highest

    @functools.cached_property
    def is_finite(self) -> bool:
        places = range(1 if self.head.kind == "class" else len(self.head.names))  # A softmax spreads any NaN.
        return all(np.isfinite(self.outputs(place)).all() for place in places)

    def against_rest(self, place: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns which examples have a known truth, and for each of them its truth and probability for `place`."""
        truth = self.classes if self.head.kind == "class" else self.truth(place)
        is_known = truth >= 0 if self.head.kind == "class" else (truth == 0) | (truth == 1)
        return is_known, truth[is_known] == (place if self.head.kind == "class" else 1), self.outputs(place)[is_known]

    def scores(self) -> dict[str, float]:
        """Returns what a classifier reports, by the names without the head's prefix."""
        names = list(STANDARD)
        if self.head.is_binary and self.decision.thresholds:
            names = [self.head.accuracy, *names, *AT_THRESHOLD]
        found = {name: (self.estimate(name) or estimates.undefined(0)).value for name in names}
        for place, name in enumerate(self.head.names if self.head.is_binary else ()):
            found[f"average_precision/{name}"] = estimates.average_precision(*self.against_rest(place)[1:]).value
        return found

    def estimate(self, name: str) -> Estimate | None:
        """Returns the score with that name, or None if it is none of this head's."""
        name, head = _ALIASES.get(name, name), self.head
        if not self.is_finite:
            return None
        if head.kind == "values":
            errors = (self._error(name, place) for place in range(len(head.names)))
            return estimates.average(errors, self.examples) if name in ("mae", "rmse", "r2") else None
        if name in ("auc", "average_precision"):
            return self._over_columns(getattr(estimates, name))
        if name == "brier":  # Several classes add up, as in Brier's own definition.
            value, influence = self._over_columns(lambda truth, chances: estimates.mean(np.square(chances - truth)))
            factor = len(head.names) if head.kind == "class" and not head.is_binary else 1
            return Estimate(factor * value, factor * influence)
        if name == "calibration_error" and (head.is_binary or head.kind == "labels"):
            return self._over_columns(estimates.calibration_error)
        if head.kind == "labels":
            return None
        found = self._of_decisions("accuracy" if name == head.accuracy else name)
        return found and found.among(self.classes >= 0)

    def _over_columns(self, score: Callable[[np.ndarray, np.ndarray], Estimate]) -> Estimate:
        places = [self.decision.positive] if self.head.is_binary else range(len(self.head.names))
        columns = map(self.against_rest, places)
        return estimates.average((score(*pair).among(is_known) for is_known, *pair in columns), self.examples)

    def _of_decisions(self, name: str) -> Estimate | None:
        is_known, places = self.classes >= 0, np.arange(len(self.head.names))
        truth, decided, chances = (own[is_known] for own in (self.classes, *self.decided))
        if name == "accuracy":
            return estimates.mean(truth == decided)
        if name == "calibration_error":
            return estimates.calibration_error(truth == decided, chances)
        is_present = np.isin(places, truth)
        if name in ("macro_precision", "macro_recall", "macro_f1"):
            return estimates.by_class(
                name.removeprefix("macro_"), truth, decided, is_present | np.isin(places, decided)
            )
        if name == "balanced_accuracy":
            return estimates.by_class("recall", truth, decided, is_present)
        if name in AT_THRESHOLD and self.head.is_binary:
            is_counted = (places == self.decision.positive) == (name == "sensitivity")
            return estimates.by_class("recall", truth, decided, is_counted & is_present)
        return None

    def _error(self, name: str, place: int) -> Estimate:
        is_known = np.isfinite(truth := self.truth(place).astype(np.float64))
        truth, errors = truth[is_known], (self.outputs(place) - truth)[is_known]
        if name == "mae" or not truth.size:
            return estimates.mean(np.abs(errors)).among(is_known)
        squares, spread = estimates.mean(np.square(errors)), estimates.mean(np.square(truth - truth.mean()))
        if name == "rmse":
            root = math.sqrt(squares.value)
            return Estimate(root, squares.influence / (2 * root or 1)).among(is_known)
        if not spread.value:
            return estimates.undefined(self.examples)
        share = squares.value / spread.value
        return Estimate(1 - share, (share * spread.influence - squares.influence) / spread.value).among(is_known)
