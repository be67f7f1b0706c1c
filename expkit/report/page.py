"""report.html: one file with its data, styles and plotting library inside."""

import base64
import dataclasses
import datetime
import functools
import importlib.resources
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from expkit.report import curves, details, differences, intervals, ranking, tables
from expkit.report.comparison import Comparison
from expkit.report.draws import Draws, is_held_out_fold, repeat
from expkit.report.paper import typeset
from expkit.report.paper.contrasts import has_one_parent
from expkit.report.paper.table import PaperTable
from expkit.report.run import Run
from expkit.runs.sweep import FOLD, SEED, is_repeat

_MOST_SETTINGS, _MOST_METRICS = 12, 24
_FIRST_SETTINGS, _FIRST_METRICS = 6, 3  # The others are hidden until they are chosen.
_MOST_BYTES, _EMBEDDED = 9_800_000, "<!-- embedded -->"
_MOST_DRAWS, _MOST_CELLS = 300, 30_000_000
_ROOM_FOR_DETAILS = 300_000


def text(
    comparison: Comparison,
    folder: Path,
    verdicts: Sequence[tables.Verdict],
    table: PaperTable,
    contrasts: tables.Table,
    draws: Draws,
) -> str:
    """To stay under 10 MB, it thins the curves further, and links the pictures and tables that do not fit."""
    settings, metrics = comparison.settings[:_MOST_SETTINGS], comparison.metrics[:_MOST_METRICS]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    known = {key: setting["value"] for run in comparison.runs for key, setting in run.settings.items()}
    shared = {key: known[key] for key in sorted(known.keys() - comparison.differing)}
    hidden = [
        *(key for key in settings if key not in comparison.leading[:_FIRST_SETTINGS]),
        *(f"{kind}{name}" for name in metrics[_FIRST_METRICS:] for kind in ("", "best ")),
    ]
    data: dict[str, Any] = _data(comparison, folder) | {"shared": list(shared.items()), "hidden": hidden}
    data |= {"chooser": _chooser(comparison, table, data["order"], draws)}
    most = curves.allowance(sum(len(run.curves) for run in comparison.runs))
    render = functools.partial(
        templates.get_template("page.html").render,
        title=folder.name,
        embedded=_EMBEDDED,
        written=datetime.datetime.now(datetime.UTC),
        comparison=comparison,
        paper=typeset.sheet(table),
        contrasts=contrasts,
        verdicts=verdicts,
        runs=tables.runs(comparison, settings, metrics),
        is_cut=settings != comparison.settings or metrics != comparison.metrics,
        seeds=tables.seeds(comparison, comparison.leading[:_MOST_SETTINGS], comparison.scores[:_MOST_METRICS]),
        parents=tables.parents(comparison),
        legend=tables.LEGEND,
        directions={metric: ranking.describe(goal) for metric, goal in comparison.goals.items()},
        shared=shared,
        data=data,
        plotly=(importlib.resources.files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8"),
    )
    while True:
        for own, run in zip(data["runs"], comparison.runs, strict=True):
            own["curves"] = [_curve(run, metric, most) for metric in comparison.metrics]
        page = render()
        room = _MOST_BYTES - len(page.encode(errors="backslashreplace"))
        if room > _ROOM_FOR_DETAILS or most == curves.ENDS_AND_EXTREMES:
            break
        most = max(curves.ENDS_AND_EXTREMES, most // 3)
    best_first = [run for place in data["order"] for run in comparison.groups[place].runs]
    attached = jinja2.utils.htmlsafe_json_dumps(
        details.embedded(best_first, max(room, _ROOM_FOR_DETAILS)), separators=(",", ":")
    )
    return page.replace(_EMBEDDED, str(attached), 1)


def _chooser(comparison: Comparison, table: PaperTable, order: Sequence[int], draws: Draws) -> dict[str, Any]:
    """Returns what the page needs for the interval of any pair of settings. The best get their draws first."""
    metrics = [own for own in dict.fromkeys([*table.metrics, *comparison.scores]) if own in comparison.metrics][
        :_MOST_METRICS
    ]
    wanted = metrics[: max(1, _MOST_DRAWS // len(order))]
    found: list[list[Any]] = []
    for place in order:
        if len(found) < _MOST_DRAWS and draws.cells < _MOST_CELLS:
            drawn = zip(wanted, draws.of(comparison.groups[place], wanted), strict=True)
            found += [[place, metric, *_packed(own.influence), *own[1:]] for metric, own in drawn if own]
    groups = comparison.groups
    has_intervals = found or any(group.seeds >= intervals.FEWEST for group in groups)
    shown = [group.runs[0].name for group in table.cells.values()]
    return {
        "metrics": [[own, table.keys.heading(own), table.keys.scale(own), table.decimals(own)] for own in metrics],
        "first": sorted(order, key=lambda place: groups[place].runs[0].name not in shown)[:2],
        "draws": found,
        "oneParent": [place for place, group in enumerate(groups) if has_one_parent(group)],
        "byFolds": [own for own in metrics if any(is_held_out_fold(group, own) for group in groups[:20])],
        # By 200 / degrees of freedom, over which their logarithm is nearly straight.
        "quantiles": [intervals.quantile(200 / step if step else 1e9) for step in range(201) if has_intervals],
        "keys": {"seed": SEED, "fold": FOLD, "fewest": intervals.FEWEST, "mostSeeds": intervals.MOST_SEEDS},
    }


def _packed(values: np.ndarray) -> tuple[str, float]:
    """Returns little-endian int16 in Base64, and their unit."""
    unit = float(np.abs(values).max()) / 32767 or 1.0
    return base64.b64encode(np.round(values / unit).astype("<i2").tobytes()).decode(), unit


def _data(comparison: Comparison, folder: Path) -> dict[str, Any]:
    """Returns what the page's script draws. Lists stand in for maps, whose keys could clash with JavaScript's own."""
    runs, metrics = comparison.runs, comparison.metrics
    keys = list(dict.fromkeys([*comparison.settings, *comparison.differing]))
    swept = {key for run in runs for key in run.swept}
    axes = [key for key in comparison.settings if not is_repeat(key) and (key in swept or len(swept) < 2)]
    group_of = {run.name: place for place, group in enumerate(comparison.groups) for run in group.runs}
    # The best settings come first, so that they get the colours and have their pictures inside the page.
    ranked = itertools.chain(*itertools.zip_longest(*(ranking.order for ranking in comparison.rankings)))
    order = list(dict.fromkeys([*(group_of[group.runs[0].name] for group in ranked if group), *group_of.values()]))
    known, is_alone = details.Details(runs), len(runs) == 1 and runs[0].path == folder
    described = {run.name: known.of(run, "." if is_alone else run.name) for run in runs}
    repeats = {run.name: known.place_of(tuple(sorted(repeat(run)))) for run in runs}
    sweeps = {run.name: known.place_of((run.stage, run.study or None, run.sweep)) for run in runs}
    return {
        "order": order,
        "texts": list(known.shared),
        "metrics": metrics,
        "scores": comparison.scores,
        "settings": keys,
        "axes": [keys.index(key) for key in (axes or comparison.settings)[:_MOST_SETTINGS]],
        "groups": [tables.label(group, comparison.settings) for group in comparison.groups],
        "runs": [
            {
                "name": run.name,
                "status": run.status,
                "details": described[run.name],
                "group": group_of[run.name],
                "settings": [run.value(key) for key in keys],
                "numbers": [_number(run.value(key)) for key in keys],
                "last": [_rounded(run.last[metric].value) if metric in run.last else None for metric in metrics],
                "final": [int(run.is_final(metric)) for metric in metrics],
                "step": run.step,
                "repeat": repeats[run.name],
                "sweep": sweeps[run.name],
            }
            | (dataclasses.asdict(run.marks) if run.marks else {})
            for run in runs
        ],
    }


def _number(text: str | None) -> float | None:
    return value if isinstance(value := differences.parsed(text), float) else None


def _curve(run: Run, metric: str, most: int) -> dict[str, list] | None:
    if metric not in run.curves:
        return None
    steps, values = curves.thinned(run.curves[metric], most)
    return {"x": steps.tolist(), "y": list(map(_rounded, values.tolist()))}


def _rounded(value: float) -> float | None:
    return None if math.isnan(value) else float(f"{value:.6g}")
