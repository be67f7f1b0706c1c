"""The difference between two settings, with a confidence interval over their seeds, parents and folds."""

import collections
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from expkit.config.report_settings import ReportSettings
from expkit.errors import UsageError
from expkit.report import tables
from expkit.report.paper.table import PaperTable
from expkit.report.ranking import Group, by_merit
from expkit.report.run import SEED, Run
from expkit.runs.sweep import FOLD, is_repeat

_FEWEST = 3

# What tells a run from the others of its setting: each key that `is_repeat`, with its value.
Repeat = frozenset[tuple[str, str | None]]


class Difference(NamedTuple):
    """`margin` is half of the 95% interval, or None if `method` says why there is none."""

    mean: float
    margin: float | None
    method: str


def difference(first: Mapping[Repeat, float], second: Mapping[Repeat, float]) -> Difference:
    """Takes the value of each side's runs, and returns the first side's mean minus the second's.

    Runs that share a parent, a fold or a seed are not independent. So each of those that varies gets its own interval,
    over the means of the runs that share it, and the margins add in squares. Each keeps its own degrees of freedom,
    since pooled ones are too many whenever two or three parents happen to agree.
    """
    mean = statistics.fmean(first.values()) - statistics.fmean(second.values())
    if math.isnan(mean):
        return Difference(mean, None, "a run ended on a value that is not finite")
    # Parents first, then the fold, then the run's own seed.
    keys = sorted(
        {key for repeat in (*first, *second) for key, _ in repeat}, key=lambda k: (":" not in k, k == SEED, k)
    )
    means = {key: [own for side in (first, second) if len(own := _means(side, key)) > 1] for key in keys}
    varied = {key: sides for key, sides in means.items() if sides}
    if min(len(first), len(second)) < _FEWEST:
        unit = _unit(next(iter(varied), SEED)) if len(varied) < 2 else "runs"
        return Difference(
            mean, None, f"too few {unit} for an interval: {len(first)} and {len(second)}, of {_FEWEST} needed"
        )
    margins, methods = zip(*(_margin(key, sides) for key, sides in varied.items()), strict=True)
    return Difference(mean, math.hypot(*margins), "; ".join(methods))


def _means(side: Mapping[Repeat, float], key: str) -> dict[str | None, float]:
    """Returns the mean of the runs that have each value of `key`."""
    shared = collections.defaultdict(list)
    for repeat, value in side.items():
        shared[dict(repeat).get(key)].append(value)
    return {level: statistics.fmean(values) for level, values in shared.items()}


def _margin(key: str, sides: Sequence[Mapping[str | None, float]]) -> tuple[float, str]:
    """Returns half of the 95% interval over `key`, and its description, from the `_means` of the sides that vary it.

    It is a paired t-interval if both sides have the same values of the key, and otherwise Welch's. Folds share most of
    their training data, so their variance gets the correction of Nadeau and Bengio (2003).
    """
    from scipy.special import stdtrit  # Late, since most reports have no interval.

    samples = [list(side.values()) for side in sides]
    if len(sides) == 1:
        method = f"over {len(sides[0])} {_unit(key)} of one side"
    elif sides[0].keys() == sides[1].keys():
        samples = [[sides[0][level] - sides[1][level] for level in sides[0]]]
        method = f"paired over {len(sides[0])} {_unit(key)}"
    else:
        method = f"unpaired, {len(sides[0])} and {len(sides[1])} {_unit(key)}"
    overlap = 1 / (len(set().union(*sides)) - 1) if key.endswith(FOLD) else 0
    parts = [statistics.variance(own) * (1 / len(own) + overlap) for own in samples]
    spread = sum(part**2 / (len(own) - 1) for part, own in zip(parts, samples, strict=True))
    margin = float(stdtrit(sum(parts) ** 2 / spread, 0.975)) * math.sqrt(sum(parts)) if spread else 0.0
    return margin, method


def _unit(key: str) -> str:
    """Returns words such as 'folds', or 'pretrain seeds' for those of the stage `pretrain`."""
    stage = key.rpartition(":")[0]
    return f"{stage} {'folds' if key.endswith(FOLD) else 'seeds'}".lstrip()


def rows(table: PaperTable, settings: ReportSettings, everything: Sequence[Group]) -> tables.Table:
    """Returns those of `report.compare`, or else the best row of each column and stage against the next best."""
    pairs: list[tuple[tuple[Group, str], tuple[Group, str]]] = []
    for one, other in settings.compare:
        first, second = (_side(table, everything, wanted) for wanted in (one, other))
        for metric in table.metrics[:1] if "metric" in one or "metric" in other else table.metrics:
            pairs.append(((first[0], first[1] or second[1] or metric), (second[0], second[1] or first[1] or metric)))
    for column in () if settings.compare else table.columns:
        for shown in table.by_stage(column):
            if (best := table.best(column, shown)) and (goal := table.judge(column.metric, shown)):
                others = [group for group in by_merit(shown, goal) if group is not best[0]]
                pairs += [((best[0], column.metric), (other, column.metric)) for other in others[:1]]
    found = [_row(table, *pair) for pair in pairs if all(group.counted(metric) for group, metric in pair)]
    return tables.Table(["first", "second", "metric", "difference", "95% interval", "method"], found)


def _side(table: PaperTable, everything: Sequence[Group], wanted: Mapping[str, Any]) -> tuple[Group, str | None]:
    values = {name: choice for name, choice in wanted.items() if name != "metric"}
    for groups in (table.groups, everything):
        if found := [group for group in groups if table.keys.matches(group, values, "compare")]:
            metric = table.keys.metric(str(wanted["metric"]), "compare") if "metric" in wanted else None
            return table.choose(found, "report.compare"), metric
    raise UsageError(f"report.compare: no run has {values}.")


def _row(table: PaperTable, first: tuple[Group, str], second: tuple[Group, str]) -> list[tables.Cell]:
    found = difference(_values(*first), _values(*second))
    scale, decimals = table.keys.scale(first[1]), table.decimals(first[1])

    def signed(number: float) -> str:
        return f"{scale * number:+.{decimals}f}"

    interval = (
        "" if found.margin is None else f"{signed(found.mean - found.margin)} to {signed(found.mean + found.margin)}"
    )
    failed = sum(group.failures(metric) for group, metric in (first, second))
    method = found.method + (f"; {failed} failed run(s) left out" if failed and not math.isnan(found.mean) else "")
    if found.margin is not None and any(_has_one_parent(group) for group, _ in (first, second)):
        method += "; the parent run is held fixed"
    names = [table.label(group) or group.runs[0].name for group, _ in (first, second)]
    if names[0] == names[1] and first[0] is not second[0]:
        names = [group.runs[0].name for group, _ in (first, second)]
    metric = " against ".join(dict.fromkeys(table.keys.heading(metric) for _, metric in (first, second)))
    return [tables.Cell(text) for text in (*names, metric, signed(found.mean), interval, method)]


def _values(group: Group, metric: str) -> dict[Repeat, float]:
    return {_repeat(run): run.last[metric].value for run in group.counted(metric)}


def _repeat(run: Run) -> Repeat:
    swept: dict[str, str | None] = {key: text for key, text in run.swept.items() if is_repeat(key)}
    return frozenset((swept | {SEED: run.value(SEED)}).items())


def _has_one_parent(group: Group) -> bool:
    """Whether all its runs began with the same weights, so that their spread says nothing about other pretraining."""
    parents = {(run.parent or {}).get("run_id") for run in group.runs if run.settings}
    return len(parents) == 1 and None not in parents
