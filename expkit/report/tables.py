"""The tables and verdicts that the terminal and the page share."""

import math
import re
from collections.abc import Container, Sequence
from typing import NamedTuple

from expkit.report import differences, ranking
from expkit.report.comparison import Comparison
from expkit.report.ranking import Group, Ranking, Spread
from expkit.report.run import Run
from expkit.runs.sweep import is_repeat
from expkit.runtime.console import number

LEGEND = (
    "A value in (brackets) is not final: its run is incomplete, or was last scored before its last step. "
    "No mean or ranking uses it."
)

MIXED = "mixed history"


class Cell(NamedTuple):
    """`order` is the exact number by which the cell sorts, if it has one."""

    text: str = ""
    order: float | None = None


class Table(NamedTuple):
    header: list[str]
    rows: list[list[Cell]]


class Verdict(NamedTuple):
    title: str
    value: str
    subject: str
    remark: str


def runs(comparison: Comparison, settings: Sequence[str], metrics: Sequence[str]) -> Table:
    """Returns a row for each run, with each metric's newest value and, if it has a direction, its best."""
    header = ["run", "status", "step", *settings]
    for metric in metrics:
        header += [metric, f"best {metric}"] if metric in comparison.goals else [metric]
    is_marked = any(run.marks for run in comparison.runs)
    header += ["tags", "note"] if is_marked else []
    rows = []
    for run in comparison.runs:
        row = [Cell(run.name), Cell(run.status), _step(run), *(_setting(run.value(key)) for key in settings)]
        for metric in metrics:
            row.append(_last(run, metric))
            if goal := comparison.goals.get(metric):
                best = run.best(goal)
                row.append(Cell(f"{number(best.value)} at {best.step}", best.value) if best else Cell())
        rows.append(row + ([Cell(" ".join(own)) for own in (run.marks.tags, run.marks.notes)] if is_marked else []))
    return Table(header, rows)


def seeds(comparison: Comparison, settings: Sequence[str], metrics: Sequence[str]) -> Table:
    """Returns a row for each group, or none if no group has several seeds."""
    groups = comparison.groups if any(group.seeds > 1 for group in comparison.groups) else []
    settings = [key for key in settings if not is_repeat(key)]
    # Groups can differ in what no column shows, such as their sweep or their parent.
    is_named = len({(g.runs[0].full_stage, *map(g.value, settings)) for g in groups}) < len(groups) or not (
        settings or (groups and groups[0].runs[0].stage)
    )
    stage = ["stage"] if not is_named and any(group.runs[0].stage for group in groups) else []
    rows = [
        [
            *([Cell(group.runs[0].name)] if is_named else []),
            *([Cell(group.runs[0].full_stage or "")] if stage else []),
            *(_setting(group.value(key)) for key in settings),
            Cell(str(group.seeds), group.seeds),
            *(mean(group, metric) for metric in metrics),
        ]
        for group in groups
    ]
    return Table([*(["first run"] if is_named else stage), *settings, "seeds", *metrics], rows)


def parents(comparison: Comparison) -> Table:
    """Returns a row for each run that started from other weights. A parent is recognised even after a move."""
    names = {run.id: run.name for run in comparison.runs[::-1]}
    rows = []
    for run in comparison.runs:
        if run.parent:
            plain = {key: value for key, value in run.parent.items() if isinstance(value, str | int | float)}
            parent = names.get(str(plain.get("run_id"))) or plain.get("run_dir")
            described = parent or ", ".join(f"{key}: {value}" for key, value in plain.items())
            rows.append([Cell(run.name), Cell(str(described)), _setting(str(plain.get("step", "")))])
    return Table(["run", "parent", "parent's step"], rows)


def verdicts(comparison: Comparison) -> list[Verdict]:
    return [verdict for ranked in comparison.rankings for verdict in _verdicts(comparison, ranked)]


def label(group: Group, settings: Sequence[str]) -> str:
    """Names a group by its settings, or by its first run if they are too many or too few."""
    names = differences.short_names(settings)
    parts = [f"{names[key]}={value}" for key in settings if not is_repeat(key) and (value := group.value(key))]
    if stage := group.runs[0].full_stage:  # Whatever else differs follows from the stage.
        swept = {key: text for key, text in group.runs[0].swept.items() if not is_repeat(key)}
        names = differences.short_names(list(swept))
        return ", ".join([stage, *(f"{names[key]}={text}" for key, text in swept.items())])
    return ", ".join(parts) if 0 < len(parts) <= 5 else group.runs[0].name


def caveat(group: Group, metric: str) -> str:
    """Returns what follows a group's mean in brackets, or ''."""
    counts = list(dict.fromkeys(own for run in group.counted(metric) for own in run.caveats(metric)))
    if counts[2:]:  # Folds and parents give each run its own numbers.
        counts = list(dict.fromkeys(re.sub(r"\d[\d,]*", "some", own) for own in counts))
    words = ", ".join(filter(None, [group.caveat(metric), *counts, MIXED if is_mixed(group) else ""]))
    return words and f" ({words})"


def is_mixed(group: Group) -> bool:
    """True if its settings, data or code changed during training."""
    return any(run.changes for run in group.runs)


def tested(metric: str, known: Container[str]) -> str | None:
    """Returns the same metric on the set `test`, if `metric` is from another set and that one is known."""
    test = f"test/{metric.partition('/')[2]}"
    return test if test != metric and test in known else None


def _verdicts(comparison: Comparison, ranked: Ranking) -> list[Verdict]:
    kind = "trial" if ranked.sweep else "run"
    where = "" if len(comparison.rankings) == 1 else f" of {ranked.sweep}" if ranked.sweep else " outside sweeps"
    if not (ranked.goal and ranked.run):
        return [Verdict(f"No best {kind}{where}", "", "", " ".join(ranked.remarks))]
    metric = ranked.goal.metric
    remark = " ".join([f"Final {metric}; {ranking.describe(ranked.goal)}.", *ranked.remarks])
    if (test := tested(metric, ranked.run.last)) and ranked.run.is_final(test):
        remark += f" Its {test} is {number(ranked.run.last[test].value)}."
    if ranked.run.changes:
        remark += f" It has a {MIXED}."
    found = [Verdict(f"Best {kind}{where}", number(ranked.run.last[metric].value), ranked.run.name, remark)]
    if ranked.group:
        group, spread = ranked.group
        remark = f"Mean ± standard deviation over {spread.seeds} of {group.seeds} seeds."
        if flawed := sum(bool(own.failures(metric)) for own in ranked.groups):
            remark += f" {flawed} setting(s) had failed seeds, which count before the mean."
        if (test := tested(metric, group.runs[0].last)) and (score := group.spread(test)):
            remark += f" Its {test} is {_spread(score)}."
        if is_mixed(group):
            remark += f" It has a {MIXED}."
        found.append(Verdict(f"Best mean{where}", _spread(spread), label(group, comparison.settings), remark))
    return found


def _step(run: Run) -> Cell:
    if run.step is None:
        return Cell()
    return Cell(str(run.step) if run.total_steps in (run.step, None) else f"{run.step}/{run.total_steps}", run.step)


def _setting(text: str | None) -> Cell:
    value = differences.parsed(text)
    return Cell(text or "", value if isinstance(value, float) else None)


def _last(run: Run, metric: str) -> Cell:
    if metric not in run.last:
        return Cell()
    value = run.last[metric].value
    text = number(value) if run.is_final(metric) else f"({number(value)})"
    words = ", ".join([*run.caveats(metric), *([MIXED] if run.changes else [])])
    return Cell(f"{text} ({words})" if words else text, None if math.isnan(value) else value)


def mean(group: Group, metric: str) -> Cell:
    if not (spread := group.spread(metric)):
        return Cell(f"({failed} failed)" if (failed := group.failures(metric)) else "")
    return Cell(_spread(spread) + caveat(group, metric), None if math.isnan(spread.mean) else spread.mean)


def _spread(spread: Spread) -> str:
    return number(spread.mean) + ("" if spread.deviation is None else f" ± {spread.deviation:.2g}")
