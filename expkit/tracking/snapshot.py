"""What a tracker should hold of a run, as its directory is now."""

import contextlib
import dataclasses
import hashlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from expkit.report import reading
from expkit.report.run import Run
from expkit.runs.directory import RunDirectory
from expkit.runs.mirror_places import holds
from expkit.runs.predictions import MISTAKES
from expkit.runs.record import Record
from expkit.runs.results import Results

Points = Mapping[tuple[str, int], float]


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """The parts of a run that are sent.

    Attributes:
        id: Stays the same across resumes, and changes when the settings do.
        run_id: Is the same for all of those.
        former: The folders of the runs that --restart has replaced by this one, by their ids.
        group: The name of its study or sweep, if it has one.
        points: Each value by metric and step.
        files: The pictures and tables of its results, by their path in the run.
    """

    id: str
    run_id: str
    folder: RunDirectory
    former: dict[str, Path]
    name: str
    group: str | None
    stage: str | None
    status: str
    settings: dict[str, str]
    points: dict[tuple[str, int], float]
    files: dict[str, Path]

    def contradicts(self, tracked: Points) -> bool:
        """Whether a tracker holds a value that is no longer the run's. It cannot take one back."""
        if self.status == "damaged":
            return False
        # A trainer that has resumed is about to log the steps after its checkpoint again.
        reached = max((step for _, step in self.points), default=-1) if self.status == "running" else math.inf
        return any(
            not _is_same(value, self.points[key]) if key in self.points else key[1] < reached
            for key, value in tracked.items()
        )

    def replaces(self, run_id: str, directory: str) -> bool:
        """Whether what was tracked from `directory` is an earlier state of this run, rather than a copy's."""
        is_copy = directory not in ("", str(self.folder)) and holds(RunDirectory(directory), run_id)
        return (run_id == self.run_id or run_id in self.former) and not is_copy


def _is_same(old: float, new: float) -> bool:
    return math.isclose(old, new, rel_tol=1e-12) or (math.isnan(old) and math.isnan(new))


class Tracker(Protocol):
    def send(self, snapshot: Snapshot) -> None:
        """Sends what the tracker lacks. After an error it may be called again."""

    def close(self) -> None:
        """Raises unless all that was sent has arrived. `send` may be called again."""


def take(folder: RunDirectory) -> Snapshot | None:
    """Returns None if the run has not begun."""
    run = reading.fill(Run(folder.path.name), folder)
    if not run.id:
        return None
    settings = {key: setting["value"] for key, setting in run.settings.items() if setting["role"] != "operating"}
    points = {(metric, point.step): point.value for metric, point in run.last.items() if run.is_final(metric)}
    for metric, (steps, values) in run.curves.items():
        points |= {(metric, step): value for step, value in zip(steps.tolist(), values.tolist(), strict=True)}
    details = [Results(folder).details(step) for step in Results(folder).steps()]
    files = [file for own in details for file in sorted(own.rglob("[!.]*")) if file.is_file()]
    files = [file for file in files if file.name != MISTAKES]  # It holds rows of the data, which may be private.
    sweep = RunDirectory(folder.path.parent)
    study = RunDirectory(sweep.path.parent)
    stage = sweep.path.name if sweep.sweep.exists() and study.study.exists() else None
    return Snapshot(
        id=hashlib.sha256(repr((run.id, sorted(settings.items()))).encode()).hexdigest()[:16],
        run_id=run.id,
        folder=folder,
        former=_former(folder),
        name=f"{stage}/{run.name}" if stage else run.name,
        group=study.path.name if stage else sweep.path.name if sweep.sweep.exists() else None,
        stage=stage,
        status=run.status,
        settings=settings,
        points=points,
        files={file.relative_to(folder.path).as_posix(): file for file in files},
    )


def _former(folder: RunDirectory) -> dict[str, Path]:
    sweep, found = RunDirectory(folder.path.parent), {}
    as_trial = [own / folder.path.name for own in sweep.set_aside.glob("*-restart")]
    for path in [*folder.set_aside.glob("*-restart"), *as_trial]:
        with contextlib.suppress(*reading.DAMAGE):
            found[Record.read(RunDirectory(path)).id] = path
    return found
