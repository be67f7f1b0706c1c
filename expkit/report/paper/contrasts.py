"""Chooses the pairs of settings to compare, and words each difference."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from expkit.config.report_settings import ReportSettings
from expkit.errors import UsageError
from expkit.report import tables
from expkit.report.draws import Draws, is_held_out_fold, repeat
from expkit.report.intervals import Repeat, difference
from expkit.report.paper.table import PaperTable
from expkit.report.ranking import Group, by_merit

_MOST_STAGES = 6


def rows(table: PaperTable, settings: ReportSettings, everything: Sequence[Group], known: Draws) -> tables.Table:
    """Returns those of `report.compare`, or else each stage's best against the other stages' and its next best."""
    pairs: list[tuple[tuple[Group, str], tuple[Group, str]]] = []
    for one, other in settings.compare:
        first, second = (_side(table, everything, wanted) for wanted in (one, other))
        for metric in table.metrics[:1] if "metric" in one or "metric" in other else table.metrics:
            pairs.append(((first[0], first[1] or second[1] or metric), (second[0], second[1] or first[1] or metric)))
    for column in () if settings.compare else table.columns:
        leaders = [
            own for shown in table.by_stage(column) for own in (table.best(column, shown) if shown[1:] else shown)[:1]
        ]
        for study in dict.fromkeys(own.runs[0].study for own in leaders):
            staged = [(own, column.metric) for own in leaders if own.runs[0].stage and own.runs[0].study == study]
            pairs += itertools.combinations([side for side in staged if side[0].counted(side[1])][:_MOST_STAGES], 2)
        for shown in table.by_stage(column):
            if (best := table.best(column, shown)) and (goal := table.judge(column.metric, shown)):
                others = [group for group in by_merit(shown, goal) if group is not best[0]]
                pairs += [((best[0], column.metric), (other, column.metric)) for other in others[:1]]
    found = [_row(table, known, *pair) for pair in pairs if all(group.counted(metric) for group, metric in pair)]
    return tables.Table(["first", "second", "metric", "difference", "95% interval", "method", "conclusion"], found)


def _side(table: PaperTable, everything: Sequence[Group], wanted: Mapping[str, Any]) -> tuple[Group, str | None]:
    values = {name: choice for name, choice in wanted.items() if name != "metric"}
    for groups in (table.groups, everything):
        if found := [group for group in groups if table.keys.matches(group, values, "compare")]:
            metric = table.keys.metric(str(wanted["metric"]), "compare") if "metric" in wanted else None
            return table.choose(found, "report.compare"), metric
    raise UsageError(f"report.compare: no run has {values}.")


def _row(table: PaperTable, known: Draws, first: tuple[Group, str], second: tuple[Group, str]) -> list[tables.Cell]:
    drawn = [draw for group, metric in (first, second) if (draw := known.of(group, [metric])[0])]
    found = difference(_values(*first), _values(*second), drawn if drawn[1:] else ())
    scale, decimals = table.keys.scale(first[1]), table.decimals(first[1])

    def signed(number: float) -> str:
        return f"{scale * number:+.{decimals}f}"

    interval = (
        "" if found.margin is None else f"{signed(found.mean - found.margin)} to {signed(found.mean + found.margin)}"
    )
    failed = sum(group.failures(metric) for group, metric in (first, second))
    method = found.method + (f"; {failed} failed run(s) left out" if failed and not math.isnan(found.mean) else "")
    if found.margin is not None and any(has_one_parent(group) for group, _ in (first, second)):
        method += "; the parent run is held fixed"
    if found.margin is not None and not drawn[1:] and not is_held_out_fold(*first):
        method += "; the examples are held fixed"
    names = [table.label(group) or group.runs[0].name for group, _ in (first, second)]
    if names[0] == names[1] and first[0] is not second[0]:
        names = [group.runs[0].name for group, _ in (first, second)]
    metric = " against ".join(dict.fromkeys(table.keys.heading(metric) for _, metric in (first, second)))
    return [tables.Cell(text) for text in (*names, metric, signed(found.mean), interval, method, found.outlook)]


def _values(group: Group, metric: str) -> dict[Repeat, float]:
    return {repeat(run): run.last[metric].value for run in group.counted(metric)}


def has_one_parent(group: Group) -> bool:
    """Whether all its runs began with the same weights, so that their spread says nothing about other pretraining."""
    parents = {(run.parent or {}).get("run_id") for run in group.runs if run.settings}
    return len(parents) == 1 and None not in parents
