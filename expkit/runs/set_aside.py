"""Moves files that no longer belong to a run as it is now into set_aside/. Nothing here deletes any.

Event files are renamed there, so that TensorBoard shows only what is current.
"""

import contextlib
import logging
import posixpath
import shutil
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from expkit.config.settings import Settings
from expkit.runs import best, checkpoints, history, origin
from expkit.runs.directory import MAIN, RunDirectory
from expkit.runs.record import Record
from expkit.runs.results import Results, Standing
from expkit.storage import atomic

log = logging.getLogger(__name__)


def new_folder(run: RunDirectory, reason: str) -> Path:
    while True:
        heads = (path.name.partition("-")[0] for path in run.set_aside.glob("*"))
        folder = run.set_aside / f"{max(map(int, filter(str.isdecimal, heads)), default=0) + 1}-{reason}"
        with contextlib.suppress(FileExistsError):  # A watcher may be setting something aside too.
            folder.mkdir(parents=True)
            return folder


def move(run: RunDirectory, path: Path, folder: Path) -> None:
    path.rename(target := _place(run, path, folder))
    _hide(target)


def copy(run: RunDirectory, paths: Iterable[Path], folder: Path) -> None:
    """Copies those of the files and folders that exist."""
    for path in paths:
        if path.is_dir():
            shutil.copytree(path, _place(run, path, folder), dirs_exist_ok=True)
        elif path.exists():
            shutil.copy(path, _place(run, path, folder))


def _drop_events(run: RunDirectory, shown: Path, is_outdated: Callable[[int, str], bool], folder: Path) -> None:
    """Takes values out of the event files in `shown`, and keeps those files in `folder` as they were."""
    from expkit.runs import events  # Late, since TensorBoard takes a fifth of a second to import.

    events.drop(shown, is_outdated, lambda path: shutil.copy(path, hidden_name(str(_place(run, path, folder)))))


def hidden_name(name: str) -> str:
    """Returns the path under which a file is set aside. TensorBoard reads any file with 'tfevents' in its name."""
    folder, own = posixpath.split(name)
    return posixpath.join(folder, own.replace("events.out.tfevents.", "events.out.hidden."))


def _hide(path: Path) -> None:
    """Keeps TensorBoard from showing a file, or the files in a folder."""
    for file in list(path.rglob("events.out.tfevents.*")) if path.is_dir() else [path]:
        file.rename(file.with_name(hidden_name(file.name)))


def _place(run: RunDirectory, path: Path, folder: Path) -> Path:
    target = folder / path.relative_to(run.path)
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def after_step(run: RunDirectory, step: int) -> Path | None:
    """Moves whatever stems from later steps into a new folder, and returns that folder if there was anything."""
    with contextlib.ExitStack() as stack:
        evaluations = Results.all(run)
        for results in evaluations:
            stack.enter_context(results.lock())
        newer = [checkpoints.path(run, saved) for saved in checkpoints.steps(run)[::-1] if saved > step]
        later = [part for r in evaluations for done in r.steps() if done > step for part in r.parts(done)]
        later += [run.best] if (checkpoints.best_step(run) or 0) > step else []
        later += [former.folder for former in best.former(run) if former.step > step]
        # `export_each` may have exported a step that was never saved.
        exports = [path for path in run.export.glob("step-*") if int(path.name.removeprefix("step-")) > step]
        later += [run.export] if newer and run.export.exists() else exports
        if not (newer or later):
            return None

        folder = new_folder(run, f"after-step-{step}")
        copy(run, (run.metrics, run.config, run.operative_config), folder)
        for shown in run.tensorboard.glob("*/"):
            _drop_events(run, shown, lambda logged, _: logged > step, folder)
        # Checkpoints go last, so that after a kill in here no result is left without its checkpoint.
        for path in later:
            move(run, path, folder)
        for results in evaluations:
            results.refresh_latest()
        for path in newer:
            move(run, path, folder)
        checkpoints.forget_deleted_after(run, step)
        return folder


def everything(run: RunDirectory, reason: str, copied: Collection[Path] = ()) -> Path | None:
    """Moves a whole run or sweep into a new folder, where it can still be opened, and returns that folder.

    Args:
        copied: Folders that are in use, and so are copied instead.
    """
    finish_moving(run)
    if not (paths := [path for path in run.path.glob("[!.]*") if path != run.set_aside and path not in copied]):
        return None
    folder = new_folder(run, reason)
    copy(run, copied, folder)
    atomic.write_json(_move_under_way(run), {"folder": folder.name, "names": [path.name for path in paths]})
    finish_moving(run)
    return folder


def finish_moving(run: RunDirectory) -> None:
    """Completes `everything`, which a kill may have interrupted. The caller holds the trainer's lock."""
    if not _move_under_way(run).exists():
        return
    plan = atomic.read_json(_move_under_way(run))
    with contextlib.ExitStack() as stack:
        for results in Results.all(run):
            stack.enter_context(results.lock())
        for name in plan["names"]:
            if (run.path / name).exists():
                move(run, run.path / name, run.set_aside / plan["folder"])
    checkpoints.forget_deleted_after(run, -1)
    _move_under_way(run).unlink()


def _move_under_way(run: RunDirectory) -> Path:
    return run.internal / "moving.json"


def evaluation_on_record(results: Results, record: Record | None) -> Settings | None:
    """Returns the evaluation of a folder's results. If the folder lacks it, the run's settings tell a part."""
    if (stored := results.evaluation()) is not None:
        return stored
    return origin.for_evaluation(record.settings) if record and record.attempts and results.name == MAIN else None


def other_evaluations(results: Results, evaluation: Settings, record: Record | None) -> None:
    """Makes `evaluation` that of the folder, and moves out every score that is not from it, or not from this run.

    The caller holds the folder's lock and, if the main evaluation changes, the trainer's too.
    """
    run, earlier = results.run, evaluation_on_record(results, record)
    changes = origin.differences(earlier, evaluation) if earlier is not None else []
    steps = [
        step for step in results.steps() if changes or (record and results.standing(step, record) is Standing.STALE)
    ]
    logged = {name for row in history.read(run) for name in row} if changes and results.name == MAIN else set()
    outdated = {name for name in logged if not origin.are_comparable(earlier or {}, evaluation, name)}
    if changes and results.name == MAIN and (run.best / best.RECORD).exists() and not (run.best / best.ORIGIN).exists():
        atomic.write_json(run.best / best.ORIGIN, earlier)
    if steps or outdated:
        folder = new_folder(run, "earlier-evaluation")
        for path in (results.missed, results.tensorboard) if changes else ():
            if path.exists():
                move(run, path, folder)
        _move_results(results, steps, folder)
        if outdated:
            copy(run, [run.metrics], folder)
            sets = {name.partition("/")[0] for name in outdated}  # Their pictures are not in the history.
            _drop_events(run, run.tensorboard / "train", lambda _, tag: tag.partition("/")[0] in sets, folder)
            history.keep_only(run, lambda name: name not in outdated)
        listed = "".join(f"\n  {change}" for change in changes)
        reason = f"the evaluation has changed:{listed}" if changes else "they are from other weights or data."
        log.warning("The earlier scores have moved to %s, since %s", folder, reason)
    results.set_evaluation(evaluation)


def result_files(results: Results, steps: Collection[int], reason: str) -> Path:
    """Moves the results of these steps into a new folder, with a copy of their config, and returns that folder."""
    folder = new_folder(results.run, reason)
    _move_results(results, steps, folder)
    return folder


def _move_results(results: Results, steps: Collection[int], folder: Path) -> None:
    run = results.run
    _drop_events(run, results.tensorboard, lambda logged, _: logged in steps, folder)
    copy(run, [results.folder / config.name for config in (run.config, run.operative_config)], folder)
    for step in steps:
        for part in results.parts(step):
            move(run, part, folder)
    results.refresh_latest()
