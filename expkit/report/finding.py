"""Finds the runs and the trials of sweeps below a folder."""

import os
import re
from pathlib import Path

from expkit.report import reading
from expkit.report.run import Goal, Run
from expkit.runs.directory import RunDirectory
from expkit.runs.sweep import StudyRecord, SweepRecord
from expkit.runtime import signals


def find(root: Path) -> tuple[list[Run], list[str]]:
    """Returns the runs, by name or in their sweep's order, and what could not be read apart from runs."""
    runs: list[Run] = []
    problems: list[str] = []
    seen: set[Path] = set()

    def name_of(path: Path) -> str:
        return root.name if path == root else path.relative_to(root).as_posix()

    def is_new(path: Path) -> bool:
        """A link may lead to a run that is already listed, or back up."""
        signals.check()
        count = len(seen)
        seen.add(Path(os.path.realpath(path)))
        return len(seen) > count

    def add_trials(folder: RunDirectory) -> None:
        try:
            record = SweepRecord.read(folder)
            goals = [Goal(record.metric, record.direction or "", "the sweep")] if record.metric else []
            trials = [
                (folder.path / entry.name, entry, {key: str(text) for key, text in entry.settings.items()})
                for entry in record.trials.values()
            ]
        except reading.DAMAGE as error:
            why = reading.explain(folder.sweep, error)
            problems.append(f"{name_of(folder.path)}: {why} Its trials are listed as single runs.")
            return
        for path, entry, swept in trials:
            if is_new(path) and not entry.is_superseded:
                run = Run(name_of(path), sweep=name_of(folder.path), swept=swept, goals=list(goals))
                runs.append(reading.fill(run, RunDirectory(path), entry))

    def visit(path: Path) -> None:
        folder = RunDirectory(path)
        try:
            with os.scandir(path) as entries:
                # Links come last, so that a run keeps its own name.
                listed = sorted(entries, key=lambda entry: (entry.is_symlink(), _natural(entry.name)))
            below = [path / entry.name for entry in listed if not entry.name.startswith(".") and entry.is_dir()]
        except FileNotFoundError:
            return
        except OSError as error:
            problems.append(reading.explain(path, error))
            return
        names = {entry.name for entry in listed}
        if folder.study.name in names:
            try:
                below = [path / stage for stage in StudyRecord.read(folder).stages]
            except reading.DAMAGE as error:
                problems.append(f"{name_of(path)}: {reading.explain(folder.study, error)} All its stages are listed.")
        elif folder.sweep.name in names:
            add_trials(folder)
        elif names & {folder.record.name, folder.internal.name} or names >= {folder.config.name, folder.metrics.name}:
            runs.append(reading.fill(Run(name_of(path)), folder))
            return
        for child in below:
            if is_new(child):
                visit(child)

    root = RunDirectory(root).path
    is_new(root)
    visit(root)
    return runs, problems


def _natural(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
