"""Finds the runs and the trials of sweeps below a folder."""

import collections
import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from expkit.report import reading
from expkit.report.ranking import BY_SWEEP
from expkit.report.run import Goal, Run
from expkit.runs.directory import RunDirectory
from expkit.runs.sweep import SEED, Entry, Resolver, StudyRecord, SweepRecord, is_repeat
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
            entries = [entry for entry in record.trials.values() if is_new(folder.path / entry.name)]
            runs.extend(trials(folder, record, [entry for entry in entries if not entry.is_superseded], name_of))
        except reading.DAMAGE as error:
            why = reading.explain(folder.sweep, error)
            problems.append(f"{name_of(folder.path)}: {why} Its trials are listed as single runs.")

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
    studies = {run.name: (run.sweep or "").rpartition("/")[0] for run in runs if run.stage}
    for run in runs if len(set(studies.values())) > 1 else ():
        run.study = studies.get(run.name, "")
    return runs, problems


def among(folders: Sequence[RunDirectory]) -> list[Run]:
    """Reads these runs, in their order. A trial is named by its sweep or stage too."""
    found: dict[Path | None, Run] = {}
    for sweep in map(RunDirectory, dict.fromkeys(folder.path.parent for folder in folders)):
        if sweep.sweep.exists():
            record, names = SweepRecord.read(sweep), {own.path.name for own in folders if own.path.parent == sweep.path}
            entries = [entry for entry in record.trials.values() if entry.name in names]
            read = trials(sweep, record, entries, functools.partial(_below, sweep.path.parent))
            found |= {run.path: run for run in read}
    return [found.get(folder.path) or reading.fill(Run(folder.path.name), folder) for folder in folders]


def trials(
    folder: RunDirectory, record: SweepRecord, entries: Sequence[Entry], name_of: Callable[[Path], str]
) -> list[Run]:
    """Reads these trials of the sweep in `folder`. `name_of` names a directory."""
    goals = [Goal(record.metric, record.direction or "", BY_SWEEP)] if record.metric else []
    stage, resolver = folder.path.name if RunDirectory(folder.path.parent).study.exists() else None, Resolver(folder)
    found = []
    for entry in entries:
        path, swept = folder.path / entry.name, resolver.values(entry)
        run = Run(name_of(path), sweep=name_of(folder.path), swept=swept, goals=list(goals), stage=stage)
        found.append(reading.fill(run, RunDirectory(path), entry))
    _recognise_seed_macro(found)
    _inherit(found)
    return found


def _recognise_seed_macro(trials: list[Run]) -> None:
    """A swept macro that sets the seed, and perhaps a subset's seed too, repeats a setting as `sweep.seeds` does."""
    started = [run for run in trials if SEED in run.settings]
    if len({run.value(SEED) for run in started}) < 2 or any(SEED in run.swept for run in trials):
        return
    keys = {key for run in started for key in (*run.swept, *run.settings) if key.lower().endswith("seed")} - {SEED}
    echoes = {key for key in keys if ":" not in key and all(run.value(key) == run.value(SEED) for run in started)}
    for run in trials if any(echoes & run.swept.keys() for run in trials) else ():
        run.swept = {SEED if key in echoes else key: text for key, text in run.swept.items()}
        run.settings = {key: setting for key, setting in run.settings.items() if key not in echoes}


def _inherit(trials: list[Run]) -> None:
    """A macro is not inherited, since a stage may have its own of the same name."""
    own = {key for run in trials for key in (*run.settings, *run.swept)}
    for run in trials:
        bases = [(key.rpartition(":")[2], text) for key, text in run.swept.items() if ":" in key and not is_repeat(key)]
        counts = collections.Counter(key for key, _ in bases)
        run.inherited = {key: text for key, text in bases if "." in key and key not in own and counts[key] == 1}
        if run.stage:  # So that a parent shows its values in the column that its descendants have for them.
            run.inherited |= {f"{run.stage}:{key}": text for key, text in run.swept.items() if ":" not in key}


def _below(top: Path, path: Path) -> str:
    return path.relative_to(top).as_posix()


def _natural(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
