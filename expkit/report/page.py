"""report.html: one file with its data, styles and plotting library inside."""

import datetime
import importlib.resources
import itertools
import math
from pathlib import Path
from typing import Any

import jinja2

from expkit.report import curves, differences, ranking, tables
from expkit.report.comparison import Comparison
from expkit.report.details import Details
from expkit.report.paper.typeset import Sheet
from expkit.report.run import Run
from expkit.runs.sweep import is_repeat

_MOST_SETTINGS, _MOST_METRICS = 12, 24
_FIRST_SETTINGS, _FIRST_METRICS = 6, 3  # The others are hidden until they are chosen.


def text(
    comparison: Comparison,
    title: str,
    paper: Sheet | None = None,
    contrasts: tables.Table | None = None,
    folder: Path | None = None,
) -> str:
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
    return templates.get_template("page.html").render(
        title=title,
        written=datetime.datetime.now(datetime.UTC),
        comparison=comparison,
        paper=paper,
        contrasts=contrasts,
        verdicts=tables.verdicts(comparison),
        runs=tables.runs(comparison, settings, metrics),
        is_cut=settings != comparison.settings or metrics != comparison.metrics,
        seeds=tables.seeds(comparison, comparison.leading[:_MOST_SETTINGS], comparison.scores[:_MOST_METRICS]),
        parents=tables.parents(comparison),
        legend=tables.LEGEND,
        directions={metric: ranking.describe(goal) for metric, goal in comparison.goals.items()},
        shared=shared,
        data=_data(comparison, folder) | {"shared": list(shared.items()), "hidden": hidden},
        plotly=(importlib.resources.files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8"),
    )


def _data(comparison: Comparison, folder: Path | None) -> dict[str, Any]:
    """Returns what the page's script draws. Lists stand in for maps, whose keys could clash with JavaScript's own."""
    runs, metrics = comparison.runs, comparison.metrics
    keys = list(dict.fromkeys([*comparison.settings, *comparison.differing]))
    swept = {key for run in runs for key in run.swept}
    axes = [key for key in comparison.settings if not is_repeat(key) and (key in swept or len(swept) < 2)]
    group_of = {run.name: place for place, group in enumerate(comparison.groups) for run in group.runs}
    most = curves.allowance(sum(len(run.curves) for run in runs))
    # The best settings come first, so that they get the colours and have their pictures inside the page.
    ranked = itertools.chain(*itertools.zip_longest(*(ranking.order for ranking in comparison.rankings)))
    order = list(dict.fromkeys([*(group_of[group.runs[0].name] for group in ranked if group), *group_of.values()]))
    details, is_alone = Details(runs), len(runs) == 1 and runs[0].path == folder
    described = {
        run.name: details.of(run, "." if is_alone else run.name)
        for place in order
        for run in comparison.groups[place].runs
    }
    return {
        "order": order,
        "texts": list(details.shared),
        "metrics": metrics,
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
                "final": [run.is_final(metric) for metric in metrics],
                "curves": [_curve(run, metric, most) for metric in metrics],
            }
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
