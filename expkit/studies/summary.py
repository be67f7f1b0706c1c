"""The table with which a study ends: a row for each setting, with the mean over its seeds and folds."""

import math
import statistics
from collections.abc import Mapping, Sequence

from expkit.report import differences, directions
from expkit.runs.results import Result
from expkit.runs.sweep import CASE
from expkit.runs.swept_values import Resolver
from expkit.runtime import console
from expkit.studies import scores
from expkit.studies.stage import Stage

_MOST_ROWS, _MOST_METRICS = 20, 3


def text(stages: Sequence[Stage], results: Mapping[str, Result]) -> str:
    """`results` has the result of each finished run, by the name of its node."""
    return "\n\n".join(_stage(stage, results) for stage in stages)


def _stage(stage: Stage, results: Mapping[str, Result]) -> str:
    record, nodes = stage.ledger.record, {node.trial.name: node for node in stage.nodes}
    settings = scores.settings({name: node.trial.settings for name, node in nodes.items()})
    heading = f"{stage.name}: {sum(node.is_done for node in nodes.values())} of {len(nodes)} runs done"
    if not stage.is_planned:
        return f"{stage.name}: waits for {' and '.join(stage.awaited())}"
    found = {name: results.get(node.name, {}) for name, node in nodes.items()}
    if record.metric and stage.is_done and any(scores.named(record.metric, own) for own in found.values()):
        chosen = _best_for_each_parent(stage, settings)
        if len(chosen) < len(settings):
            settings, heading = chosen, f"{heading}; the best of {len(settings)} settings by {record.metric}"
    metrics = _metrics(record.metric, [name for own in found.values() for name in console.headline(own)])
    keys = list(dict.fromkeys(key for setting in settings for key, _ in setting))
    cases = {
        key
        for node in nodes.values()
        if CASE in node.trial.point
        for key in stage.expander.plan.case_keys(node.trial.point[CASE])
    }
    keys = [key for key in keys if key == CASE or key not in cases]
    rows = [[*differences.short_names(keys).values(), "runs", *metrics]]
    resolver = Resolver(stage.ledger.folder)
    for setting, names in list(settings.items())[:_MOST_ROWS]:
        done = [found[name] for name in names if nodes[name].is_done]
        count = str(len(done)) if len(done) == len(names) else f"{len(done)} of {len(names)}"
        mark = " (mixed history)" if any(map(stage.ledger.history, names)) else ""
        spreads = (_spread([own[metric] for own in done if metric in own]) + mark for metric in metrics)
        shown = resolver.values(record.trials[names[0]]) if names[0] in record.trials else dict(setting)
        rows.append([*(shown.get(key, "") for key in keys), count, *spreads])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    more = [f"  and {len(settings) - _MOST_ROWS} more settings"] if len(settings) > _MOST_ROWS else []
    return "\n".join([heading, *lines, *more])


def _best_for_each_parent(stage: Stage, settings: dict[scores.Setting, list[str]]) -> dict[scores.Setting, list[str]]:
    rivals: dict[scores.Setting, list[list[str]]] = {}
    for setting, names in settings.items():
        rivals.setdefault(tuple(item for item in setting if ":" in item[0]), []).append(names)
    chosen = [scores.best(stage.ledger.folder, stage.ledger.record, own) for own in rivals.values()]
    return {setting: names for setting, names in settings.items() if names in chosen}


def _metrics(goal: str | None, names: Sequence[str]) -> list[str]:
    """Returns one metric on each evaluation set: the sweep's, or else the first that looks like a score."""
    scored = [name for name in dict.fromkeys(names) if directions.is_score(name)]
    first = next(iter(scores.named(goal, dict.fromkeys(scored, 0.0))), None) or next(iter(scored), "")
    return [name for name in scored if name.partition("/")[2] == first.partition("/")[2]][:_MOST_METRICS]


def _spread(values: Sequence[float | None]) -> str:
    finite = [value for value in values if value is not None and math.isfinite(value)]
    if not values or len(finite) < len(values):
        return "nan" if values else ""
    deviation = f" ± {statistics.stdev(finite):.2g}" if finite[1:] else ""
    return f"{statistics.fmean(finite):.4g}{deviation}"
