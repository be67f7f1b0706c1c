"""Scores together with each example's influence on them, from which their variance over test sets follows."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

CALIBRATION_BINS = 15


class Estimate(NamedTuple):
    """A score, and its derivative by the weight of each example. The derivatives sum to 0."""

    value: float
    influence: np.ndarray

    def among(self, is_counted: np.ndarray) -> "Estimate":
        """Returns this estimate for a larger set, in which only the examples marked `is_counted` have influence."""
        influence = np.zeros(len(is_counted))
        influence[is_counted] = self.influence
        return Estimate(self.value, influence)


def undefined(examples: int) -> Estimate:
    return Estimate(math.nan, np.zeros(examples))


def mean(values: np.ndarray) -> Estimate:
    if not values.size:
        return undefined(0)
    value = float(values.mean(dtype=np.float64))
    return Estimate(value, (values.astype(np.float64) - value) / len(values))


def average(parts: Iterable[Estimate], examples: int) -> Estimate:
    """Returns the mean of the estimates that are not NaN."""
    values, influence = [], np.zeros(examples)
    for part in parts:
        if not math.isnan(part.value):
            values.append(part.value)
            influence += part.influence
    return Estimate(sum(values) / len(values), influence / len(values)) if values else undefined(examples)


def auc(truth: np.ndarray, scores: np.ndarray) -> Estimate:
    """The area under the ROC curve, for boolean `truth`. It is NaN if a class is absent or a score is not finite."""
    if truth.all() or not truth.any() or not np.isfinite(scores).all():
        return undefined(len(truth))

    def share_below(own: np.ndarray, others: np.ndarray) -> np.ndarray:
        others = np.sort(others)
        return (np.searchsorted(others, own, "left") + np.searchsorted(others, own, "right")) / (2 * len(others))

    # The placements of DeLong, DeLong and Clarke-Pearson (1988).
    positives = mean(share_below(scores[truth], scores[~truth]))
    negatives = mean(1 - share_below(scores[~truth], scores[truth]))
    return Estimate(positives.value, positives.among(truth).influence + negatives.among(~truth).influence)


def average_precision(truth: np.ndarray, scores: np.ndarray) -> Estimate:
    """The mean precision at each positive's score. It is NaN without a positive, or if a score is not finite."""
    if not truth.any() or not np.isfinite(scores).all():
        return undefined(len(truth))
    positives = np.sort(scores[truth])
    flagged = len(scores) - np.searchsorted(np.sort(scores), positives)
    precisions = (len(positives) - np.searchsorted(positives, positives)) / flagged
    value = float(precisions.mean())
    # An example takes part in the precision at every positive whose score is not above its own.
    reached = np.searchsorted(positives, scores, "right")
    as_hit, as_flagged = (np.append(0, np.cumsum(part / flagged))[reached] for part in (1, precisions))
    return Estimate(value, (truth * (as_hit + precisions[reached - 1] - value) - as_flagged) / len(positives))


def calibration_bins(chances: np.ndarray) -> np.ndarray:
    """Returns the bin of each probability. They are equally wide, and include their upper end."""
    return np.searchsorted(np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], chances)


def calibration_error(happened: np.ndarray, chances: np.ndarray) -> Estimate:
    """The gap between probability and frequency in each bin, weighted by the bin's share of the examples."""
    gaps, bins = chances.astype(np.float64) - happened, calibration_bins(chances)
    return mean(np.sign(np.bincount(bins, gaps))[bins] * gaps)


def by_class(figure: str, truth: np.ndarray, decided: np.ndarray, counted: np.ndarray) -> Estimate:
    """The mean 'precision', 'recall' or 'f1' of the classes that `counted` marks. A ratio of nothing is 0."""
    if not counted.any():
        return undefined(len(truth))
    of_truth, of_decided = {"precision": (0, 1), "recall": (1, 0), "f1": (0.5, 0.5)}[figure]
    classes, is_hit = len(counted), truth == decided
    hits, support, predicted = (np.bincount(own, minlength=classes) for own in (truth[is_hit], truth, decided))
    sizes = np.maximum(of_truth * support + of_decided * predicted, 0.5)
    ratios, weights = hits / sizes, counted / counted.sum() / sizes
    influence = weights[truth] * (is_hit - of_truth * ratios[truth]) - of_decided * (weights * ratios)[decided]
    return Estimate(float(ratios[counted].mean()), influence)
