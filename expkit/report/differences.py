"""Finds the settings in which runs differ."""

import collections
import math
from collections.abc import Iterable, Sequence

from expkit.report.run import Run
from expkit.runs import origin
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


def in_code(runs: Sequence[Run], groups: Iterable[Sequence[Run]]) -> list[str]:
    """Returns the keys of `Run.sources` that differ, as far as the settings do not explain that.

    Args:
        groups: The runs that have the same settings. Among others, the files and imports follow from the settings.
    """
    # Stages reach other functions of one module, and only some of them may have run since an edit.
    stages = [[run for run in runs if run.stage == stage] for stage in {run.stage for run in runs}]
    found = {key for own in stages for key in _versions_differ(own) if origin.is_code(key)}
    for group in groups:
        started = [run for run in group if run.sources]
        for key, entry in {key: entry for run in started for key, entry in run.sources.items()}.items():
            if not (entry["default"] or all(key in run.sources for run in started)):
                found.add(key)
        # A study gives each seed a parent of its own.
        planned = {
            key
            for run in started
            if run.has_planned_parents
            for key, own in run.sources.items()
            if origin.is_parent(own)
        }
        found |= _versions_differ(started) - planned
    return sorted(found)


def _versions_differ(runs: Sequence[Run]) -> set[str]:
    values, wholes = collections.defaultdict(set), collections.defaultdict(set)
    for run in runs:
        for key, entry in run.sources.items():
            values[key].add(entry["value"])
            wholes[key].add(entry.get("whole", entry["value"]))
    # Runs that have accepted an edit have a version in common with those that came after it.
    return {
        key
        for key in values
        if len(values[key]) > 1 and len(wholes[key]) > 1
        if not set.intersection(*(origin.versions(run.sources, key) for run in runs if key in run.sources))
    }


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
    lasts = {key: key if {"[", " "} & set(key) else key.rpartition(".")[2] for key in keys}
    counts = collections.Counter(lasts.values())
    return {key: last if counts[last] == 1 else key for key, last in lasts.items()}
