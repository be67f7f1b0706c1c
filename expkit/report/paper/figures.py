"""Draws the table's settings, with a band of one standard deviation over seeds."""

import functools
import io
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from expkit.report import differences
from expkit.report.paper.keys import value
from expkit.report.paper.table import PaperTable
from expkit.report.paper.typeset import one_line
from expkit.report.ranking import Group, by_merit

NAMES = [f"report_{kind}.{suffix}" for kind in ("curves", "scores") for suffix in ("svg", "pdf")]

_MOST_LINES, _MOST_ROWS, _MOST_POINTS, _LONGEST_LABEL = 8, 20, 500, 70
# Text stays text, and is never read as mathematics. Journals refuse the Type 3 fonts that are the default in a PDF.
_STYLE: Any = {
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "text.parse_math": False,
    "svg.hashsalt": "expkit",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def draw(table: PaperTable) -> dict[str, bytes]:
    """Returns those of `NAMES` for which there is something to show. They show the table's first metric."""
    files = {}
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # It warns of each missing glyph.
        for kind, plot in {"curves": _curves, "scores": _scores}.items():
            figure = Figure((4.8, 3.2))
            if table.metrics and plot(figure.add_subplot(), table):
                for suffix, undated in {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.items():
                    figure.savefig(content := io.BytesIO(), format=suffix, bbox_inches="tight", metadata=undated)
                    files[f"report_{kind}.{suffix}"] = content.getvalue()
    return files


def _curves(axes: Any, table: PaperTable) -> bool:
    """A metric that was scored only at the end has no curve, so its validation score or the loss stands in."""
    metric, groups = table.metrics[0], list(table.cells.values())
    for curve in (metric, f"eval/{metric.partition('/')[2]}", "train/total_loss"):
        bands = [(group, _band(group, curve)) for group in _leading(table, groups, _MOST_LINES)]
        if lines := [(group, band) for group, band in bands if len(band[0]) > 1]:
            scale = table.keys.scale(curve)
            drawn = [_line(axes, steps, scale * mean, scale * deviation) for _, (steps, mean, deviation) in lines]
            axes.set(xlabel="step", ylabel=table.keys.heading(curve))
            _legend(axes, drawn, [_label(table, group) for group, _ in lines], len(groups))
            return True
    return False


def _band(group: Group, metric: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the steps that every completed seed has, and the mean and standard deviation there."""
    runs = {run.repeat: run for run in group.runs[::-1] if run.status == "completed" and metric in run.curves}
    if not (curves := [run.curves[metric] for run in runs.values()]):
        return np.zeros(0), np.zeros(0), np.zeros(0)
    steps = functools.reduce(np.intersect1d, (curve.steps for curve in curves))
    steps = steps[::-1][:: len(steps) // _MOST_POINTS + 1][::-1]
    values = np.stack([curve.values[np.searchsorted(curve.steps, steps)] for curve in curves])
    return steps, values.mean(axis=0), values.std(axis=0, ddof=1) if curves[1:] else np.zeros(len(steps))


def _scores(axes: Any, table: PaperTable) -> bool:
    """Plots the metric against a numeric setting that every row has, or else row by row."""
    metric, keys = table.metrics[0], [*table.row_keys, *table.column_keys]
    scale = table.keys.scale(metric)
    spreads = {id(group): spread for group in table.cells.values() if (spread := group.spread(metric))}
    if len(groups := [group for group in table.cells.values() if id(group) in spreads]) < 2:
        return False

    def scores(own: Sequence[Group]) -> np.ndarray:
        return scale * np.array([[spreads[id(group)].mean, spreads[id(group)].deviation or 0] for group in own]).T

    def number(group: Group, key: str) -> Any:
        return differences.parsed(value(group, key))

    numeric = [key for key in keys if all(isinstance(number(group, key), float) for group in groups)]
    if not numeric:
        shown = _leading(table, groups, _MOST_ROWS)
        means, deviations = scores(shown)
        axes.errorbar(means, range(len(shown)), xerr=deviations, fmt="o", capsize=3)
        axes.set_yticks(range(len(shown)), [_label(table, group) for group in shown])
        axes.set(xlabel=table.keys.heading(metric), ylim=(len(shown) - 0.5, -0.5))
        axes.set_title(f"The best {len(shown)} of {len(groups)}" if len(shown) < len(groups) else "")
        return True
    across = max(numeric, key=lambda key: len({number(group, key) for group in groups}))
    lines: dict[str, list[Group]] = {}
    for group in _leading(table, groups, len(groups), in_order=False):
        rest = (f"{table.keys.title(key)} = {table.keys.shown(value(group, key))}" for key in keys if key != across)
        lines.setdefault(", ".join(rest), []).append(group)
    labels, drawn = sorted(list(lines)[:_MOST_LINES]), []
    for own in (sorted(lines[label], key=lambda group: number(group, across)) for label in labels):
        drawn.append(_line(axes, [number(group, across) for group in own], *scores(own), marker="o"))
    ticks = sorted({number(group, across) for group in groups})
    if ticks[0] > 0 and ticks[-1] >= 30 * ticks[0]:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    if len(ticks) <= 8:
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set(xlabel=table.keys.title(across), ylabel=table.keys.heading(metric))
    _legend(axes, drawn, [label or "mean ± standard deviation" for label in labels], len(lines))
    return True


def _leading(table: PaperTable, groups: Sequence[Group], most: int, in_order: bool = True) -> list[Group]:
    """Returns the best groups, in the table's order or with the best first."""
    goal = table.judge(table.metrics[0], groups)
    best = list({id(group): group for group in (*(by_merit(groups, goal) if goal else ()), *groups)}.values())[:most]
    kept = set(map(id, best))
    return [group for group in groups if id(group) in kept] if in_order else best


def _label(table: PaperTable, group: Group) -> str:
    label = table.label(group) or group.runs[0].name
    label = label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 1]}…"
    return label + (f" ({failed} failed)" if (failed := group.failures(table.metrics[0])) else "")


def _line(axes: Any, x: Any, mean: np.ndarray, deviation: np.ndarray, **style: str) -> Any:
    (line,) = axes.plot(x, mean, **style)
    axes.fill_between(x, mean - deviation, mean + deviation, color=line.get_color(), alpha=0.2, linewidth=0)
    return line


def _legend(axes: Any, lines: list[Any], labels: list[str], total: int) -> None:
    title = f"{len(lines)} of {total} settings" if len(lines) < total else None
    axes.legend(lines, list(map(one_line, labels)), title=title, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
