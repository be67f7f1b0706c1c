"""`--mode=clean`: lists superseded runs and spare checkpoints, and with `--yes` deletes them."""

from __future__ import annotations

import collections
import contextlib
import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import rich.filesize

from expkit.commands.request import Request
from expkit.engines import slurm
from expkit.errors import UsageError
from expkit.runs import checkpoints, children, contents, finding
from expkit.runs.children import Child
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.runs.results import Result
from expkit.runs.sweep import StudyRecord, SweepRecord
from expkit.runtime import console
from expkit.storage import atomic

if TYPE_CHECKING:
    from expkit.studies.plan import Plan

log = logging.getLogger(__name__)


class _Found(NamedTuple):
    superseded: list[RunDirectory]
    current: list[RunDirectory]


def of_directory(request: Request, root: RunDirectory) -> Result:
    """Cleans each run, sweep and study in a folder, and leaves those alone that are at work."""
    if finding.is_unit(root):
        return clean(request, root)
    totals = collections.Counter({"runs": 0, "checkpoints": 0, "bytes": 0})
    for unit in finding.units(root):
        console.show(f"{unit.path.relative_to(root.path)}:")
        if unit.has_trainer() or slurm.queued(unit):
            console.show("It is running, and is left as it is.")
        else:
            totals.update({name: int(count) for name, count in clean(request, unit).items()})
    return dict(totals)


def clean(request: Request, folder: RunDirectory, plan: Callable[[], Plan] | None = None) -> Result:
    """Returns the numbers of `runs` and `checkpoints`, and their `bytes`.

    Args:
        plan: Plans from the gin files as they are now. A run that they would find again is kept.
    """
    if not finding.is_unit(folder):
        raise UsageError(f"There is no run, sweep or study at {folder}.")
    if folder.sweep.exists() and (study := RunDirectory(folder.path.parent)).study.exists():
        raise UsageError(f"{folder} is a stage, whose runs other stages may need. Clean the study: --run_dir={study}")
    if request.yes:
        slurm.require_none_queued(folder)
    kind = "study" if folder.study.exists() else "sweep" if folder.sweep.exists() else "single run"
    with folder.locked(kind) if request.yes else contextlib.nullcontext():
        superseded, current = _Found([], [folder]) if folder.exists() else _runs(folder, plan() if plan else None)
        marked = [run for run in (*superseded, *current) if run.marks.exists()]
        spared = [run for run in superseded if run in marked]
        superseded = [run for run in superseded if run not in marked]
        needed_by = children.of([*superseded, *current])
        _add_planned_children(needed_by, folder)
        kept = _needed(superseded, needed_by)
        files = {run: contents.divided(run) for run in superseded if run not in kept}
        files = {run: both for run, both in files.items() if set(both[0]) != {run.cleaned}}
        idle = (run for run in current if run not in marked and (run is folder or not run.has_trainer()))
        spare = {run: steps for run in idle if (steps := _spare_checkpoints(run, needed_by[run]))}
        sizes = {run: _size(own) for run, (own, _) in files.items()}
        for run, steps in spare.items():
            sizes[run] = _size(file for step in steps for file in checkpoints.path(run, step).iterdir())
        what = {run: f"superseded{_staying(run, others)}" for run, (_, others) in files.items()}
        what |= {run: f"checkpoint(s) {', '.join(map(str, steps))}" for run, steps in spare.items()}
        lines = {run: f"{rich.filesize.decimal(size):>9}  {what[run]}" for run, size in sizes.items()}
        lines |= {run: f"{'':>9}  superseded, but kept for its child {child}" for run, child in kept.items()}
        lines |= dict.fromkeys(spared, f"{'':>9}  superseded, but kept for its tag or note")
        rows = {str(run.path.relative_to(folder.path)): line for run, line in lines.items()}
        if request.yes:
            for run, steps in spare.items():
                checkpoints.delete(run, steps)
            for run, (_, others) in files.items():  # Its entry stays, or a mirror would fetch it again as lost.
                if others:
                    contents.delete_own(run)
                else:
                    atomic.remove(run.path)
    count, total = sum(map(len, spare.values())), sum(sizes.values())
    found = f"{len(files)} superseded run(s) and {count} spare checkpoint(s), {rich.filesize.decimal(total)}"
    ending = f"Deleted {found}." if request.yes else f"{found}. To delete them, add --yes."
    console.show(f"{console.columns(rows)}\n{ending}" if rows else "There is nothing to delete.")
    return {"runs": len(files), "checkpoints": count, "bytes": total}


def _runs(folder: RunDirectory, planned: Plan | None) -> _Found:
    study = StudyRecord.read(folder) if folder.study.exists() else None
    wanted = {node.run.path for own in planned.stages for node in (*own.nodes, *own.dropped)} if planned else set()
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


def _add_planned_children(needed_by: Mapping[RunDirectory, list[Child]], study: RunDirectory) -> None:
    """A study knows a run's parents by their names, even if it has moved since their paths were stored."""
    by_name = {run.path.parts[-2:]: run for run in needed_by}
    for stage in (RunDirectory(path.parent) for path in study.path.glob("*/sweep.json")):
        for entry in SweepRecord.read(stage).trials.values():
            parents = (by_name.get(Path(path).parts[-2:]) for path in entry.parents.values())
            for parent in filter(None, parents) if RunDirectory(stage.path / entry.name).exists() else ():
                needed_by[parent].append(Child(stage.path / entry.name, set()))


def _needed(superseded: list[RunDirectory], needed_by: Mapping[RunDirectory, list[Child]]) -> dict[RunDirectory, Path]:
    """Returns the superseded runs that a run which stays has loaded, directly or not, each with one such child."""
    kept: dict[RunDirectory, Path] = {}
    while True:
        going = {run.path for run in superseded if run not in kept}
        found = {run: c.path for run in superseded if run not in kept for c in needed_by[run] if c.path not in going}
        if not found:
            return kept
        kept |= found


def _spare_checkpoints(run: RunDirectory, needed_by: list[Child]) -> list[int]:
    """Returns all but the last of a finished run, unless a watcher or a child needs them or they hold other files."""
    if not (run.exists() and Record.read(run).status == "completed") or run.watched():
        return []
    earlier = checkpoints.steps(run)[:-1]
    if unseen := [child.path for child in needed_by if child.steps is None and earlier]:
        log.warning(
            "%s keeps its checkpoints, since its child %s cannot be seen. If that is gone for good, delete %s.",
            *(run, unseen[0], run.children),
        )
        return []
    named = {step for child in needed_by for step in child.steps or ()}
    return [s for s in earlier if s not in named and not contents.divided(run, checkpoints.path(run, s))[1]]


def _staying(run: RunDirectory, others: list[Path]) -> str:
    if not others:
        return ""
    return f"; {len(others)} file(s) that expkit did not write stay, such as {min(others).relative_to(run.path)}"


def _size(files: Iterable[Path]) -> int:
    return sum(file.lstat().st_size for file in files)
