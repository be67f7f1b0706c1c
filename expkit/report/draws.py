"""Finds from stored predictions how much a setting's score depends on the examples that were drawn."""

import contextlib
import math
from collections.abc import Sequence

import numpy as np

from expkit.report.intervals import Draw, Repeat
from expkit.report.ranking import Group, is_test
from expkit.report.reading import DAMAGE
from expkit.report.run import SEED, Run
from expkit.runs.directory import MAIN, RunDirectory
from expkit.runs.predictions import GROUP, UNIT, Stored
from expkit.runs.results import Results
from expkit.runs.sweep import FOLD, is_repeat
from expkit.statistics.predicted import Predicted

PARTS = 512
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # Fibonacci hashing, since a user's own hashes may be row numbers.
_OF_ALL_EXAMPLES = ("accuracy", "loss", "brier", "calibration_error")


def stored(run: Run, set_name: str) -> Stored | None:
    """Opens the final predictions of a set, whose name may follow an evaluation's name and a colon."""
    evaluation, _, name = set_name.rpartition(":")
    if run.path and run.step is not None and run.is_final(f"{set_name}/examples"):
        with contextlib.suppress(*DAMAGE):
            return Stored(Results(RunDirectory(run.path), evaluation or MAIN).predictions(run.step)[name])
    return None


def repeat(run: Run) -> Repeat:
    swept: dict[str, str | None] = {key: text for key, text in run.swept.items() if is_repeat(key)}
    return frozenset((swept | {SEED: run.value(SEED)}).items())


def is_held_out_fold(group: Group, metric: str) -> bool:
    """Whether each fold is scored on examples of its own, so that the interval over folds covers their draw."""
    return len({run.swept.get(FOLD) for run in group.runs}) > 1 and not is_test(metric, group.runs)


class Draws:
    """Remembers each setting's draws.

    Attributes:
        cells: Measures the work that has been done, in cells that were read.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[int, str], Draw | None] = {}
        self.cells = 0

    def of(self, group: Group, metrics: Sequence[str]) -> list[Draw | None]:
        """A draw is None unless the predictions of each run give the very score that the run reports."""
        wanted = [metric for metric in metrics if (id(group), metric) not in self._known]
        parts: dict[str, list[Draw | None]] = {metric: [] for metric in wanted}
        counted = {
            metric: {run.name for run in group.counted(metric)}
            for metric in wanted
            if not is_held_out_fold(group, metric)
        }
        for run in group.runs:
            own = [metric for metric in counted if run.name in counted[metric]]
            for set_name in dict.fromkeys(metric.partition("/")[0] for metric in own):
                file = stored(run, set_name)
                for metric in (metric for metric in own if metric.startswith(f"{set_name}/")):
                    parts[metric].append(
                        _of_run(file, metric.partition("/")[2], run.last[metric].value) if file else None
                    )
                self.cells += file.cells if file else 0
        for metric, found in parts.items():
            complete = [draw for draw in found if draw]
            self._known[id(group), metric] = mean(complete) if complete and len(complete) == len(found) else None
        return [self._known[id(group), metric] for metric in metrics]


def _of_run(file: Stored, score: str, reported: float) -> Draw | None:
    with contextlib.suppress(*DAMAGE):
        for value, influence in file.estimates(score):
            if math.isclose(value, reported, rel_tol=1e-4, abs_tol=1e-6):
                heads = [own for own in file.heads if score.startswith(own.head.prefix)]
                kinds = deciding_classes(heads[0], score) if heads else None
                return draw(influence, file.column(UNIT), kinds, "groups" if GROUP in file.columns else "examples")
    return None


def deciding_classes(predicted: Predicted, score: str) -> np.ndarray | None:
    """Returns each example's class, if the score is no surer than the rarer of two classes allows, as AUC is."""
    is_of_all = score.endswith(_OF_ALL_EXAMPLES) and "balanced" not in score
    return predicted.classes if predicted.head.is_binary and not is_of_all else None


def draw(influence: np.ndarray, units: np.ndarray, classes: np.ndarray | None = None, noun: str = "groups") -> Draw:
    """Returns the draw of one run, from each example's influence and unit.

    Args:
        classes: The result of `deciding_classes`.
    """
    parts = ((units * _GOLDEN) >> np.uint64(32)).astype(np.int64) % PARTS
    kinds = [parts] if classes is None else [parts[classes == own] for own in np.unique(classes[classes >= 0])]
    # Kish's effective number, which is lower if a few groups hold most examples.
    effective = min(len(own) ** 2 / np.square(np.bincount(own)).sum() for own in kinds)
    return Draw(np.bincount(parts, influence, PARTS), 0.0, float(effective), f"{len(np.unique(units)):,} {noun}")


def mean(runs: Sequence[Draw]) -> Draw:
    influences = np.stack([own.influence for own in runs])
    noise = float(influences.var(axis=0, ddof=1).sum()) / len(runs) if runs[1:] else 0.0
    return Draw(influences.mean(axis=0), noise, min(own.units for own in runs), runs[0].about)
