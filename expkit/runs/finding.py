"""Finds the runs, sweeps and studies in a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from expkit.errors import UsageError
from expkit.runs.directory import RunDirectory
from expkit.runs.sweep import StudyRecord, SweepRecord


def is_unit(folder: RunDirectory) -> bool:
    return any(path.exists() for path in (folder.record, folder.sweep, folder.study))


def units(root: RunDirectory) -> list[RunDirectory]:
    """Returns the outermost runs, sweeps and studies, or `root` if it is one. Links below it are not followed."""
    found = []
    for parent, below, _ in os.walk(root.path):
        below[:] = sorted(name for name in below if not name.startswith("."))
        if is_unit(folder := RunDirectory(Path(parent))):
            found.append(folder)
            below.clear()
    if not found:
        raise UsageError(f"There is no run, sweep or study at {root}.")
    return found


def stages(unit: RunDirectory) -> list[RunDirectory]:
    """Returns the folders of a study's present stages, or a sweep's own."""
    names = StudyRecord.read(unit).stages if unit.study.exists() else [""]
    return [stage for name in names if (stage := RunDirectory(unit.path / name)).sweep.exists()]


def current_runs(unit: RunDirectory) -> Iterator[RunDirectory]:
    """Yields the run itself, or those current runs of a sweep or study that have begun."""
    entries = ((stage, entry) for stage in stages(unit) for entry in SweepRecord.read(stage).current())
    return (run for run in (unit, *(RunDirectory(own.path / entry.name) for own, entry in entries)) if run.exists())
