"""The difference between two settings, with a confidence interval over their seeds or folds."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from expkit.config.report_settings import ReportSettings
from expkit.errors import UsageError
from expkit.report import tables
from expkit.report.paper.table import Table
from expkit.report.run import SEED
from expkit.report.seeds import Group, by_merit
from expkit.runs.sweep import FOLD

_FEWEST = 3


class Difference(NamedTuple):
    """`margin` is half of the 95% interval, or None if `method` says why there is none."""

    mean: float
    margin: float | None
    method: str


def difference(first: Mapping[Any, float], second: Mapping[Any, float], folds: int = 0) -> Difference:
    """Takes each side's values by seed and fold, and returns the first minus the second.

    It is a paired t-interval if both sides have the same seeds and folds, and otherwise Welch's. Folds share most of
    their training data, so their variance gets the correction of Nadeau and Bengio (2003).
    """
    sides = [list(first.values()), list(second.values())]
    mean, counts = statistics.fmean(sides[0]) - statistics.fmean(sides[1]), [len(side) for side in sides]
    unit, is_paired = "runs over folds" if folds else "seeds", first.keys() == second.keys()
    if math.isnan(mean):
        return Difference(mean, None, "a run ended on a value that is not finite")
    if min(counts) < _FEWEST:
        return Difference(
            mean, None, f"too few {unit} for an interval: {counts[0]} and {counts[1]}, of {_FEWEST} needed"
        )
    from scipy.special import stdtrit  # Late, since most reports have no interval.

    samples = [[first[key] - second[key] for key in first]] if is_paired else sides
    parts = [statistics.variance(own) * (1 / len(own) + (1 / (folds - 1) if folds else 0)) for own in samples]
    spread = sum(part**2 / (len(own) - 1) for part, own in zip(parts, samples, strict=True))
    margin = float(stdtrit(sum(parts) ** 2 / spread, 0.975)) * math.sqrt(sum(parts)) if spread else 0.0
    method = f"paired over {counts[0]} {unit}" if is_paired else f"unpaired, {counts[0]} and {counts[1]} {unit}"
    return Difference(mean, margin, method)


def rows(table: Table, settings: ReportSettings, everything: Sequence[Group]) -> tables.Table:
    """Returns those of `report.compare`, or else the best row of each column and stage against the next best."""
    pairs: list[tuple[tuple[Group, str], tuple[Group, str]]] = []
    for one, other in settings.compare:
        first, second = (_side(table, everything, wanted) for wanted in (one, other))
        for metric in table.metrics[:1] if "metric" in one or "metric" in other else table.metrics:
            pairs.append(((first[0], first[1] or second[1] or metric), (second[0], second[1] or first[1] or metric)))
    for column in () if settings.compare else table.columns:
        for shown in table.by_stage(column):
            if (best := table.best(column, shown)) and (goal := table.direction(column.metric)):
                others = [group for group in by_merit(shown, goal) if group is not best[0]]
                pairs += [((best[0], column.metric), (other, column.metric)) for other in others[:1]]
    found = [_row(table, *pair) for pair in pairs if all(group.counted(metric) for group, metric in pair)]
    return tables.Table(["first", "second", "metric", "difference", "95% interval", "method"], found)


def _side(table: Table, everything: Sequence[Group], wanted: Mapping[str, Any]) -> tuple[Group, str | None]:
    values = {name: choice for name, choice in wanted.items() if name != "metric"}
    for groups in (table.groups, everything):
        if found := [group for group in groups if table.keys.matches(group, values, "compare")]:
            metric = table.keys.metric(str(wanted["metric"]), "compare") if "metric" in wanted else None
            return table.choose(found, "report.compare"), metric
    raise UsageError(f"report.compare: no run has {values}.")


def _row(table: Table, first: tuple[Group, str], second: tuple[Group, str]) -> list[tables.Cell]:
    runs = [run for group, _ in (first, second) for run in group.runs]
    folds = len({run.swept[FOLD] for run in runs if FOLD in run.swept})
    found = difference(_values(*first), _values(*second), folds if folds > 1 else 0)
    scale, decimals = table.keys.scale(first[1]), table.decimals(first[1])

    def signed(number: float) -> str:
        return f"{scale * number:+.{decimals}f}"

    interval = (
        "" if found.margin is None else f"{signed(found.mean - found.margin)} to {signed(found.mean + found.margin)}"
    )
    failed = sum(group.failures(metric) for group, metric in (first, second))
    method = found.method + (f"; {failed} failed run(s) left out" if failed and not math.isnan(found.mean) else "")
    names = [table.label(group) or group.runs[0].name for group, _ in (first, second)]
    if names[0] == names[1] and first[0] is not second[0]:
        names = [group.runs[0].name for group, _ in (first, second)]
    metric = " against ".join(dict.fromkeys(table.keys.heading(metric) for _, metric in (first, second)))
    return [tables.Cell(text) for text in (*names, metric, signed(found.mean), interval, method)]


def _values(group: Group, metric: str) -> dict[Any, float]:
    """By seed and fold, so that runs of different stages pair up, unless the parents' seeds tell more runs apart."""
    runs = group.counted(metric)
    values = {(run.value(SEED), run.swept.get(FOLD)): run.last[metric].value for run in runs}
    return values if len(values) == len(runs) else {run.repeat: run.last[metric].value for run in runs}
