"""What a tracker should hold of a run, as its directory is now."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Protocol

from expkit.report import reading
from expkit.report.run import Run
from expkit.runs.directory import RunDirectory
from expkit.runs.results import Results


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """The parts of a run that are sent.

    Attributes:
        id: Stays the same across resumes. Trackers cannot take values back, so it changes when the settings do, and
            when the run sets results aside.
        run_id: Is the same for all of those.
        group: The name of its study or sweep, if it has one.
        points: Each value by metric and step.
        files: The pictures and tables of its results, by their path in the run.
    """

    id: str
    run_id: str
    name: str
    group: str | None
    stage: str | None
    status: str
    settings: dict[str, str]
    points: dict[tuple[str, int], float]
    files: dict[str, Path]


class Tracker(Protocol):
    def send(self, snapshot: Snapshot) -> None:
        """Sends what the tracker lacks. After an error it may be called again."""

    def close(self) -> None: ...


def take(folder: RunDirectory) -> Snapshot | None:
    """Returns None if the run has not begun."""
    run = reading.fill(Run(folder.path.name), folder)
    if not run.id:
        return None
    settings = {key: setting["value"] for key, setting in run.settings.items() if setting["role"] != "operating"}
    set_aside = sorted(path.name for path in folder.set_aside.glob("*"))
    points = {(metric, point.step): point.value for metric, point in run.last.items() if run.is_final(metric)}
    for metric, (steps, values) in run.curves.items():
        points |= {(metric, step): value for step, value in zip(steps.tolist(), values.tolist(), strict=True)}
    details = [Results(folder).details(step) for step in Results(folder).steps()]
    files = [file for own in details for file in sorted(own.rglob("[!.]*")) if file.is_file()]
    sweep = RunDirectory(folder.path.parent)
    study = RunDirectory(sweep.path.parent)
    stage = sweep.path.name if sweep.sweep.exists() and study.study.exists() else None
    return Snapshot(
        id=hashlib.sha256(repr((run.id, sorted(settings.items()), set_aside)).encode()).hexdigest()[:16],
        run_id=run.id,
        name=f"{stage}/{run.name}" if stage else run.name,
        group=study.path.name if stage else sweep.path.name if sweep.sweep.exists() else None,
        stage=stage,
        status=run.status,
        settings=settings,
        points=points,
        files={file.relative_to(folder.path).as_posix(): file for file in files},
    )
