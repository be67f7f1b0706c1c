"""The points of a run's ROC and calibration curves, for the page to draw."""

import contextlib
from typing import Any

import numpy as np

from expkit.report import draws
from expkit.report.reading import DAMAGE
from expkit.report.run import Run
from expkit.statistics import estimates
from expkit.statistics.predicted import Predicted

_POINTS, _MOST_SETS, _MOST_HEADS = 60, 2, 4
# Denser near 0, where a screening test works.
_RATES = np.linspace(0, 1, _POINTS) ** 2


def of_run(run: Run) -> tuple[list[dict[str, Any]], int]:
    """Returns the curves of each classifier on the run's main sets, and the number of cells that were read."""
    names = [name.partition("/")[0] for name in run.last if name.endswith("/examples") and "." not in name]
    found, cells = [], 0
    for name in names[:_MOST_SETS]:
        if file := draws.stored(run, name):
            with contextlib.suppress(*DAMAGE):
                for own in file.heads[:_MOST_HEADS]:
                    if own.head.kind != "values" and own.is_finite:
                        found.append({"name": f"{name} {own.head.name}".strip(), **_curves(own)})
            cells += file.cells
    return found, cells


def _curves(predicted: Predicted) -> dict[str, Any]:
    head = predicted.head
    places = [predicted.decision.positive] if head.is_binary else range(len(head.names))
    found, sums = [], np.zeros((3, estimates.CALIBRATION_BINS))
    for place in places:
        _, truth, chances = predicted.against_rest(place)
        found += [_sensitivities(truth, chances)] if truth.any() and not truth.all() else []
        sums += _binned(truth, chances) if head.is_binary or head.kind == "labels" else 0
    about = f"of {head.names[places[0]]}" if head.is_binary else "its ROC curve is the mean of each against the rest"
    if head.kind == "class" and not head.is_binary:
        truth, decided, chances = (own[predicted.classes >= 0] for own in (predicted.classes, *predicted.decided))
        sums = _binned(truth == decided, chances)
    counts, chances, happened = sums[:, sums[0] > 0]
    roc = [np.append(0, _RATES), np.append(0, np.mean(found, axis=0))] if found else [np.zeros(0), np.zeros(0)]
    reliability = [chances / counts, happened / counts, counts]
    return {"about": about, "roc": np.round(roc, 4).tolist(), "calibration": np.round(reliability, 4).tolist()}


def _sensitivities(truth: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """Returns the true positive rate at each of the false positive `_RATES`."""
    places = np.unique(-chances, return_inverse=True)[1]
    false, true = (np.append(0, np.bincount(places, own).cumsum()) / own.sum() for own in (~truth, truth))
    return np.interp(_RATES, false, true)


def _binned(happened: np.ndarray, chances: np.ndarray) -> np.ndarray:
    bins = estimates.calibration_bins(chances)
    return np.stack([np.bincount(bins, own, estimates.CALIBRATION_BINS) for own in (None, chances, happened)])
