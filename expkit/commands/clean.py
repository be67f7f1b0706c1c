"""`--mode=clean`: lists superseded runs and spare checkpoints, and with `--yes` deletes them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import rich.filesize

from expkit.commands.request import Request
from expkit.engines import slurm
from expkit.errors import UsageError
from expkit.runs import checkpoints
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.runs.results import Result
from expkit.runs.sweep import StudyRecord, SweepRecord
from expkit.runtime import console
from expkit.storage import atomic

if TYPE_CHECKING:
    from expkit.studies.plan import Plan


class _Found(NamedTuple):
    superseded: list[RunDirectory]
    current: list[RunDirectory]


def clean(request: Request, folder: RunDirectory, plan: Callable[[], Plan] | None = None) -> Result:
    """Returns the numbers of `runs` and `checkpoints`, and their `bytes`.

    Args:
        plan: Plans from the gin files as they are now. A run that they would find again is kept.
    """
    if not any(path.exists() for path in (folder.record, folder.sweep, folder.study)):
        raise UsageError(f"There is no run, sweep or study at {folder}.")
    if folder.sweep.exists() and (study := RunDirectory(folder.path.parent)).study.exists():
        raise UsageError(f"{folder} is a stage, whose runs other stages may need. Clean the study: --run_dir={study}")
    if request.yes:
        slurm.require_none_queued(folder)
    kind = "study" if folder.study.exists() else "sweep" if folder.sweep.exists() else "single run"
    with folder.locked(kind) if request.yes else contextlib.nullcontext():
        superseded, current = _Found([], [folder]) if folder.exists() else _runs(folder, plan() if plan else None)
        spare = _spare_checkpoints(run for run in current if run is folder or not run.has_trainer())
        sizes = {run: _size([run.path]) for run in superseded}
        sizes |= {run: _size(checkpoints.path(run, step) for step in steps) for run, steps in spare.items()}
        rows = {
            str(run.path.relative_to(folder.path)): f"{rich.filesize.decimal(size):>9}  "
            + (f"checkpoint(s) {', '.join(map(str, spare[run]))}" if run in spare else "superseded")
            for run, size in sizes.items()
        }
        if request.yes:
            for run, steps in spare.items():
                checkpoints.delete(run, steps)
            for run in superseded:  # Its entry stays, or a mirror would take it for lost and fetch it again.
                atomic.remove(run.path)
    count, total = sum(map(len, spare.values())), sum(sizes.values())
    found = f"{len(superseded)} superseded run(s) and {count} spare checkpoint(s), {rich.filesize.decimal(total)}"
    ending = f"Deleted {found}." if request.yes else f"{found}. To delete them, add --yes."
    console.show(f"{console.columns(rows)}\n{ending}" if rows else "There is nothing to delete.")
    return {"runs": len(superseded), "checkpoints": count, "bytes": total}


def _runs(folder: RunDirectory, planned: Plan | None) -> _Found:
    study = StudyRecord.read(folder) if folder.study.exists() else None
    wanted = {node.run.path for node in planned.nodes} if planned else set()
    # A stage that waits for results may yet find its earlier runs again.
    undecided = {
        *(study.unplanned if study else ()),
        *(s.name for s in (planned.stages if planned else ()) if not s.is_closed),
    }
    found = _Found([], [])
    for stage in (
        [RunDirectory(path.parent) for path in sorted(folder.path.glob("*/sweep.json"))] if study else [folder]
    ):
        is_dropped = study and stage.path.name not in study.stages
        for entry in SweepRecord.read(stage).trials.values():
            run = RunDirectory(stage.path / entry.name)
            is_kept = run.path in wanted or stage.path.name in undecided or run.has_trainer()
            if run.path.exists():
                (found.superseded if (is_dropped or entry.is_superseded) and not is_kept else found.current).append(run)
    return found


def _spare_checkpoints(runs: Iterable[RunDirectory]) -> dict[RunDirectory, list[int]]:
    """Returns all but the last of each finished run, unless a watcher waits for them or a config names their step."""
    records = {run: Record.read(run) for run in runs if run.exists()}
    settings = (item for record in records.values() for item in record.settings.items())
    named = {s["value"] for key, s in settings if key.endswith(".checkpoint")}
    finished = (run for run, record in records.items() if record.status == "completed" and not run.watched())
    spare = {run: [step for step in checkpoints.steps(run)[:-1] if str(step) not in named] for run in finished}
    return {run: steps for run, steps in spare.items() if steps}


def _size(folders: Iterable[Path]) -> int:
    return sum(path.lstat().st_size for folder in folders for path in folder.rglob("*") if not path.is_dir())
