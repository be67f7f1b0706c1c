"""Finds the settings and metrics that `report.` bindings name, and decides how they are shown."""

import ast
import contextlib
import functools
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from expkit.config.report_settings import ReportSettings
from expkit.config.statements import render
from expkit.errors import UsageError, suggest
from expkit.report import differences
from expkit.report.comparison import Comparison
from expkit.report.ranking import Group
from expkit.runs.sweep import CASE

STAGE, RUN = "stage", "run"

_SHARES = re.compile(r"accuracy|(^|_)(f1|precision|recall|dice|iou)$")


def value(group: Group, key: str) -> str | None:
    """Returns gin text. The stage of a run outside studies is its sweep."""
    first = group.runs[0]
    return (first.full_stage or first.sweep) if key == STAGE else first.name if key == RUN else group.value(key)


def plain(text: str | None) -> Any:
    """Returns the number, string or list that gin text stands for, or else the text. So 1e-3 equals 0.001."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
        if text and (text[0] in "'\"[(-0123456789" or text in ("True", "False", "None")):
            parsed = ast.literal_eval(text)
            return list(parsed) if isinstance(parsed, tuple) else parsed
    return text


class Keys:
    """A name may be any unambiguous ending of a key, such as `temperature`."""

    def __init__(self, comparison: Comparison, settings: ReportSettings) -> None:
        self._comparison, self._settings = comparison, settings
        self._names = dict(settings.names or {})
        self._metrics = list(dict.fromkeys(metric for run in comparison.runs for metric in run.last))
        percent = settings.percent
        self._percent = [self.metric(name, "percent") for name in percent] if isinstance(percent, tuple) else None
        self._scales: dict[str, int] = {}
        self._short = differences.short_names(comparison.settings)

    def setting(self, name: str, parameter: str) -> str:
        return _found(name, [[STAGE, RUN, *self._comparison.settings], self._all_settings], parameter, "setting")

    @functools.cached_property
    def _all_settings(self) -> set[str]:
        return {key for run in self._comparison.runs for key in (*run.settings, *run.swept)}

    def metric(self, name: str, parameter: str) -> str:
        main = f"eval/{name}"
        is_short = name not in self._metrics and main in self._metrics
        return main if is_short else _found(name, [self._metrics], parameter, "metric")

    def matches(self, group: Group, wanted: Mapping[str, Any], parameter: str) -> bool:
        """Whether the group has each wanted value, or one of a list of them."""

        def has(key: str, choice: Any) -> bool:
            own = plain(value(group, key))
            choices = [choice, *choice] if isinstance(choice, list | tuple) else [choice]
            return any(own == (list(one) if isinstance(one, tuple) else one) for one in choices)

        return all(has(self.setting(name, parameter), choice) for name, choice in wanted.items())

    def title(self, key: str) -> str:
        """Returns the heading of a setting or a metric."""
        endings = [key[found.end() :] for found in re.finditer(r"^|[./:]", key)]
        stage, _, own = key.rpartition(":")
        default = "case" if key == CASE else self._short.get(key, key)
        default = f"{stage} {own.rpartition('.')[2]}" if stage and "/" not in own else default
        set_name, _, score = key.partition("/")
        if key not in self._names and score in self._names and key in self._metrics:
            return f"{self._names[score]} ({self._names.get(set_name, set_name)})"
        return next((self._names[ending] for ending in endings if ending in self._names), default)

    def shown(self, text: str | None) -> str:
        """Returns a setting's value as a reader should see it."""
        own = plain(text)
        if text is None or (not isinstance(own, list | dict | set) and own in self._names):
            return "" if text is None else self._names[own]
        return re.sub(r"^@(\w+/)*\w+\.", "", own) if isinstance(own, str) else render(own)

    def scale(self, metric: str) -> int:
        """Returns 100 for a metric that is shown in percent, and otherwise 1."""
        if metric not in self._scales:
            self._scales[metric] = self._scale(metric)
        return self._scales[metric]

    def _scale(self, metric: str) -> int:
        if self._percent is not None:
            return 100 if metric in self._percent else 1
        values = (run.last[metric].value for run in self._comparison.runs if metric in run.last)
        is_share = all(math.isnan(own) or 0 <= own <= 1 for own in values)
        wanted = _SHARES.search(metric.rpartition("/")[2]) if self._settings.percent is None else self._settings.percent
        return 100 if wanted and is_share else 1

    def heading(self, metric: str) -> str:
        title = self.title(metric)
        if self.scale(metric) == 1:
            return title
        return f"{title[:-1]}, %)" if title.endswith(")") else f"{title} (%)"


def _found(name: str, pools: list[Collection[str]], parameter: str, kind: str) -> str:
    if any(name in pool for pool in pools):
        return name
    for pool in pools:
        matches = sorted(key for key in pool if key.endswith((f".{name}", f"/{name}", f":{name}")))
        if len(matches) > 1:
            raise UsageError(f"report.{parameter}: {name!r} is ambiguous. Write one of: {', '.join(matches)}.")
        if matches:
            return matches[0]
    known = list(pools[0])
    hint = suggest(name, [*known, *(key.rpartition(".")[2] for key in known)])
    raise UsageError(
        f"report.{parameter}: these runs have no {kind} {name!r}.{hint} They have: {', '.join(known[:20])}."
    )
