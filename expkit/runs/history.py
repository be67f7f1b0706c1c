"""metrics.jsonl, and the setting aside of later files when training goes back to an earlier step."""

import contextlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

from expkit.runs import atomic, checkpoints
from expkit.runs.directory import RunDirectory
from expkit.runs.results import Results


def append(run: RunDirectory, step: int, numbers: dict[str, float]) -> None:
    with run.metrics.open("a") as file:
        file.write(json.dumps({"step": step, **atomic.json_numbers(numbers)}) + "\n")


def flush(run: RunDirectory) -> None:
    """Puts the lines on disk. A checkpoint waits for this, since a resume never writes earlier lines again."""
    with run.metrics.open("a") as file:
        os.fsync(file.fileno())


def read(run: RunDirectory) -> list[dict[str, Any]]:
    """Returns the complete lines. A kill or a full disk can leave an incomplete one."""
    rows = []
    for line in run.metrics.read_bytes().splitlines() if run.metrics.exists() else []:
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return rows


def drop_from(run: RunDirectory, step: int) -> None:
    """Removes the lines of `step` and later, which a resume is about to write again."""
    lines = run.metrics.read_bytes().splitlines() if run.metrics.exists() else []
    while lines and not _is_before(lines[-1], step):  # From the end, so that a long run resumes as fast as a short one.
        lines.pop()
    with atomic.staged(run.metrics) as draft:
        draft.write_bytes(b"\n".join([*lines, b""]))


def _is_before(line: bytes, step: int) -> bool:
    try:
        return json.loads(line)["step"] < step
    except ValueError:
        return False


def set_aside_after(run: RunDirectory, step: int) -> Path | None:
    """Moves whatever stems from later steps into a new folder under set_aside/, and returns it if there was any."""
    with contextlib.ExitStack() as stack:
        evaluations = Results.all(run)
        for results in evaluations:
            stack.enter_context(results.lock())
        newer = [checkpoints.path(run, saved) for saved in checkpoints.steps(run)[::-1] if saved > step]
        later = [results.path(done) for results in evaluations for done in results.steps() if done > step]
        later += [path for results in evaluations for path in _details_after(results, step)]
        later += [run.best] if (checkpoints.best_step(run) or 0) > step else []
        later += [run.export] if newer and run.export.exists() else []
        if not (newer or later):
            return None

        folder = new_aside_folder(run, f"after-step-{step}")
        for record in (run.metrics, run.config, run.operative_config):
            if record.exists():
                shutil.copy(record, folder)
        # Checkpoints go last, so that after a kill in here no result is left without its checkpoint.
        for path in later:
            move_aside(run, path, folder)
        for results in evaluations:
            results.refresh_latest()
        for path in newer:
            move_aside(run, path, folder)
        checkpoints.forget_deleted_after(run, step)
        return folder


def _details_after(results: Results, step: int) -> list[Path]:
    return [results.details(done) for done in results.steps() if done > step and results.details(done).exists()]


def new_aside_folder(run: RunDirectory, reason: str) -> Path:
    numbers = [int(head) for path in run.set_aside.glob("*") if (head := path.name.partition("-")[0]).isdigit()]
    folder = run.set_aside / f"{max(numbers, default=0) + 1}-{reason}"
    folder.mkdir(parents=True)
    return folder


def move_aside(run: RunDirectory, path: Path, folder: Path) -> None:
    target = folder / path.relative_to(run.path)
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)
