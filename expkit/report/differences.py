"""Finds the settings in which runs differ."""

import collections
import math
from collections.abc import Sequence

from expkit.report.run import Run
from expkit.runs.sweep import is_repeat


def differing(runs: Sequence[Run]) -> list[str]:
    """Returns the keys of run.json that differ. As on a resume, a missing setting equals a default one."""
    started = [run for run in runs if run.settings]
    values, holders, chosen = collections.defaultdict(set), collections.Counter[str](), set()
    for run in started:
        holders.update(run.settings.keys())
        for key, setting in run.settings.items():
            values[key].add(setting["value"])
            if not setting["default"]:
                chosen.add(key)
    return sorted(key for key in values if len(values[key]) > 1 or (key in chosen and holders[key] < len(started)))


def columns(runs: Sequence[Run], keys: Sequence[str]) -> list[str]:
    """Returns what to show of the differing `keys`: first what is swept, and no key that repeats a swept macro."""
    swept = [
        key
        for key in dict.fromkeys(key for run in runs for key in run.swept)
        if key in keys or len({run.value(key) for run in runs}) > 1
    ]
    # A parent's setting needs no column of its own where every descendant shows it in the parent's.
    swept = [
        key
        for key in swept
        if (base := key.rpartition(":")[2]) not in swept
        or not all(base in run.inherited for run in runs if key in run.swept)
    ]
    started = [run for run in runs if run.settings]
    macros = [[parsed(run.value(key)) for run in started] for key in swept if key not in keys]
    others = [key for key in keys if key not in swept and [parsed(run.value(key)) for run in started] not in macros]
    # A setting that only some runs have follows from a choice of component, so that choice comes first.
    others.sort(key=lambda key: sum(key not in run.settings for run in started))
    return sorted([*swept, *others], key=lambda key: (key not in swept, is_repeat(key)))


def parsed(text: str | None) -> str | float | None:
    """Returns the number that gin text stands for, or else the text."""
    try:
        number = float(text or "")
    except ValueError:
        return text
    return number if math.isfinite(number) else text


def short_names(keys: Sequence[str]) -> dict[str, str]:
    """Returns the last part of each key, where that is not ambiguous."""
    lasts = collections.Counter(key.rpartition(".")[2] for key in keys)
    return {key: last if lasts[last := key.rpartition(".")[2]] == 1 and "[" not in key else key for key in keys}
