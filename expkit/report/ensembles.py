"""Scores the ensemble of the best setting's seeds and folds on the test set, from their stored predictions."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from expkit.report import draws, intervals, tables
from expkit.report.comparison import Comparison
from expkit.report.ranking import Group, is_test
from expkit.report.reading import DAMAGE
from expkit.runs.predictions import INDEX, UNIT, Stored
from expkit.runtime.console import number
from expkit.statistics.fitting import mean_decision
from expkit.statistics.predicted import AT_THRESHOLD, STANDARD, Predicted

FILE = "report_ensemble.json"


class Ensemble(NamedTuple):
    """`margins` has half of each score's 95% interval over test sets."""

    sweep: str | None
    setting: str
    runs: list[str]
    examples: int
    scores: dict[str, float]
    margins: dict[str, float]

    def verdict(self, names_sweep: bool) -> tables.Verdict:
        texts = [f"{name} {number(value)} ± {self.margins[name]:.2g}" for name, value in self.scores.items()]
        title = f"Ensemble of {len(self.runs)} runs" + (f" of {self.sweep}" if names_sweep and self.sweep else "")
        remark = f"{', '.join(texts)}. Each ± is a 95% interval over test sets of {self.examples:,} examples."
        return tables.Verdict(title, number(next(iter(self.scores.values()))), self.setting, remark)


def of_best(comparison: Comparison) -> list[Ensemble]:
    """One for each sweep whose best setting is complete. Scoring no other keeps the test set from choosing."""
    means = {(run.study, stage) for run in comparison.runs for stage in run.parent_stages}
    found = []
    for ranked in comparison.rankings:
        for group in ranked.groups if len(ranked.groups) == 1 else ranked.order[:1]:
            if group.seeds > 1 and (group.runs[0].study, group.runs[0].stage) not in means:
                with contextlib.suppress(*DAMAGE):
                    found += _scored(group, tables.label(group, comparison.settings) if ranked.groups[1:] else "")
    return found


def _scored(group: Group, label: str) -> list[Ensemble]:
    counts = [name for name in group.runs[0].last if name.endswith("/examples") and "." not in name.rpartition(":")[2]]
    for count in (name for name in counts if is_test(name, group.runs)):
        runs, name = group.counted(count), count.partition("/")[0]
        files = [file for run in runs if (file := draws.stored(run, name))]
        if len(files) < group.seeds:
            continue
        # What any member has seen is left out.
        shared = functools.reduce(np.intersect1d, (file.column(INDEX) for file in files))
        rows = [np.isin(file.column(INDEX), shared) for file in files]
        units = files[0].column(UNIT)[rows[0]]
        if not all(np.array_equal(file.column(UNIT)[own], units) for file, own in zip(files, rows, strict=True)):
            continue
        scores, margins = {}, {}
        for place in range(len(files[0].heads)):
            mean = _mean(files, rows, place)
            at_threshold = AT_THRESHOLD if mean.decision.thresholds else ()
            for score in (mean.head.accuracy, *STANDARD, *at_threshold, "mae", "rmse", "r2"):
                if (found := mean.estimate(score)) and not math.isnan(found.value):
                    key = f"{name.rpartition(':')[2]}/{mean.head.prefix}{score}"
                    own = draws.draw(found.influence, units, draws.deciding_classes(mean, score))
                    scores[key], margins[key] = found.value, intervals.drawing_margin([own])
        if scores:
            return [Ensemble(runs[0].sweep, label, [run.name for run in runs], len(shared), scores, margins)]
    return []


def _mean(files: Sequence[Stored], rows: Sequence[np.ndarray], place: int) -> Predicted:
    members = [file.heads[place] for file in files]
    if any(member.head != members[0].head for member in members):
        raise ValueError("the runs have other classes")

    def outputs(column: int) -> np.ndarray:
        return np.mean([member.outputs(column)[own] for member, own in zip(members, rows, strict=True)], axis=0)

    decision = mean_decision([member.decision for member in members])
    return Predicted(members[0].head, lambda column: members[0].truth(column)[rows[0]], outputs, decision)
