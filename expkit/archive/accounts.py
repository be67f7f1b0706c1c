"""What lies behind a cell: its seeds and hardware, and all the work of its stages, whether that is shown or not."""

import datetime
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from expkit.archive.cells import Cell
from expkit.report import finding, ranking, reading
from expkit.report.run import SEED, Run
from expkit.runs import choosing, environment
from expkit.runs.directory import RunDirectory
from expkit.runs.sweep import FOLD, SweepRecord, setting


class Account(NamedTuple):
    """Each field is text for the archive's page."""

    seeds: str
    hardware: str
    compute: str
    tuning: str
    test_scorings: str


class Accounts:
    """Reads every run that the stages of `folder` have ever had. `current` are those of its report."""

    def __init__(self, folder: RunDirectory, current: Sequence[Run]) -> None:
        self._current = {run.name: run for run in current}
        stages = [path.parent for pattern in ("", "*/") for path in sorted(folder.path.glob(f"{pattern}sweep.json"))]
        self._ever = {path.name if folder.study.exists() else None: _ever(RunDirectory(path)) for path in stages}
        if folder.exists():
            self._ever[None] = [*current, *_set_aside(folder.path)]

    def lineage(self, cell: Cell) -> list[str | None]:
        """Returns the stages that a cell stems from, parents first."""
        stages = [self._current[next(iter(cell.values))].stage]
        for stage in stages:
            parents = (own for run in self._current.values() if run.stage == stage for own in run.parent_stages)
            stages += [own for own in dict.fromkeys(parents) if own not in stages]
        return stages[::-1]

    def of(self, cell: Cell) -> Account:
        runs, stages = [self._current[name] for name in cell.values], self.lineage(cell)
        behind = [run for stage in stages for run in self._ever.get(stage, ())]
        shown = {own.path for own in self._current.values() if own.status == "completed"}
        others = [run for run in behind if run.path not in shown]
        seeds = ", ".join(dict.fromkeys(run.value(SEED) or "none" for run in runs))
        folds = len({run.swept[FOLD] for run in runs if FOLD in run.swept})
        tried = {stage: len({_choice(run) for run in self._ever.get(stage, ()) if run.attempts}) for stage in stages}
        tuning = (f"{count} setting(s)" + (f" in {stage}" if stage else "") for stage, count in tried.items())
        return Account(
            seeds + (f"; {folds} folds" if folds else ""),
            "; ".join(dict.fromkeys(map(_hardware, runs))),
            f"{_duration(behind)} in {sum(bool(run.attempts) for run in behind)} run(s)"
            + (f", of which {_duration(others)} in {len(others)} failed, pruned or superseded" if others else ""),
            ", ".join(tuning),
            f"{_test_scorings(runs)} time(s) for these runs, {_test_scorings(behind)} with all that were tried",
        )


def _ever(stage: RunDirectory) -> list[Run]:
    record = SweepRecord.read(stage)
    runs = finding.trials(stage, record, list(record.trials.values()), lambda path: path.name)
    return [*runs, *_set_aside(stage.path), *(own for run in runs if run.path for own in _set_aside(run.path))]


def _set_aside(folder: Path) -> list[Run]:
    """Returns the whole runs that a restart has moved."""
    records = sorted(RunDirectory(folder).set_aside.rglob("run.json"))
    return [reading.fill(Run(path.parent.name), RunDirectory(path.parent)) for path in records]


def _choice(run: Run) -> object:
    """Tells the settings that were tried apart, an edit of the code or of an unswept value included."""
    chosen = {key: own["value"] for key, own in (run.settings | run.sources).items() if own["role"] == "training"}
    fixed = (
        (key, text)
        for key, text in chosen.items()
        if key != SEED and "weights of" not in key and "results of" not in key
    )
    return frozenset(fixed), frozenset(item for item in setting(run.swept) if ":" not in item[0])


def _hardware(run: Run) -> str:
    own = environment.hardware(run.attempts)
    parts = (
        own.get("accelerators"),
        own.get("processor", "not recorded"),
        "threads" in own and f"{own['threads']} thread(s)",
    )
    return ", ".join(part for part in parts if part)


def _duration(runs: Sequence[Run]) -> str:
    """An attempt that was killed has no end on record, so the time is then a lower bound."""
    attempts, parse = [attempt for run in runs for attempt in run.attempts], datetime.datetime.fromisoformat
    ended = [parse(own["ended"]) - parse(own["started"]) for own in attempts if "ended" in own]
    return f"{'at least ' if len(ended) < len(attempts) else ''}{sum(ended, datetime.timedelta())}"


def _test_scorings(runs: Sequence[Run]) -> int:
    """Counts each step at which a run was scored on a test split, under its own settings or with overrides."""
    return sum(
        len(
            {
                (metric.partition("/")[0], int(step))
                for metric, curve in run.curves.items()
                if ranking.is_score(metric) and choosing.is_test(metric, run.test_splits)
                for step in curve.steps
            }
        )
        for run in runs
    )
