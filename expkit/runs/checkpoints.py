"""Which checkpoints a run has, and which it keeps."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from expkit.config import reads
from expkit.config.settings import Settings
from expkit.errors import RunError, UsageError
from expkit.runs import best, origin
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.runs.results import Results
from expkit.storage import atomic

MANIFEST = "manifest.json"
LOST = "Its last checkpoint was deleted, so only its result is left."


def path(run: RunDirectory, step: int) -> Path:
    return run.checkpoints / f"ckpt-{step}"


def checksum(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()


def steps(run: RunDirectory) -> list[int]:
    """Returns the steps of the complete checkpoints, oldest first."""
    names = (re.fullmatch(r"ckpt-(\d+)", folder.name) for folder in run.checkpoints.glob("ckpt-*"))
    return sorted(int(name[1]) for name in names if name)


def find(run: RunDirectory, choice: str) -> Path:
    """Returns the folder of the checkpoint `latest`, `best` or `<step>`."""
    folder = _find(run, choice)
    reads.note_checkpoint(run.path, choice, folder)
    return folder


def _find(run: RunDirectory, choice: str) -> Path:
    if not re.fullmatch(r"latest|best|[0-9]+", choice):
        raise UsageError(f"A checkpoint is 'latest', 'best' or the number of a step, not {choice!r}.")
    have = steps(run)
    chosen = best_step(run)
    if choice == "best":
        if chosen is None:
            raise UsageError(f"{run} has no best checkpoint. One is kept if @action.keep_best is among its actions.")
        return run.best / "checkpoint"
    if (choice == "latest" or not have) and choice != str(chosen) and is_last_lost(run):
        left = f" It still has: {', '.join(map(str, have))}." if have else ""
        raise UsageError(
            f"{run} is complete, but its last checkpoint was deleted.{left} Restore it, or train it again."
        )
    if not have and choice != str(chosen):
        raise UsageError(f"{run} has no checkpoint yet.")
    step = have[-1] if choice == "latest" else int(choice)
    if step not in have and step != chosen:
        raise UsageError(f"{run} has no checkpoint of step {step}. It has: {', '.join(map(str, have))}.")
    return path(run, step) if step in have else _find(run, "best")


def is_last_lost(run: RunDirectory) -> bool:
    """True if the run is complete, and the checkpoint of its last step is gone."""
    record = Record.read(run) if run.exists() else None
    return bool(record and record.status == "completed" and lacks_latest(run, record))


def lacks_latest(run: RunDirectory, record: Record) -> bool:
    """True for a training run without a checkpoint of the step that its record names."""
    return not (record.is_job or path(run, record.step).exists())


def step_of(folder: Path) -> int:
    """Returns the step of a checkpoint that `find` has returned."""
    name = re.fullmatch(r"ckpt-(\d+)", folder.name)
    return int(name[1]) if name else atomic.read_json(folder.parent / "best.json")["step"]


def training_data(run: RunDirectory) -> Settings:
    """Returns the training data of the newest checkpoint as inputs, or nothing if its manifest cannot be read."""
    try:
        data = atomic.read_json(path(run, steps(run)[-1]) / MANIFEST)["data"]
        return origin.of_data(None, data["examples"], data["fingerprint"])
    except (OSError, RunError, LookupError, TypeError):
        return {}


def best_step(run: RunDirectory) -> int | None:
    record = run.best / "best.json"
    return atomic.read_json(record)["step"] if record.exists() else None


def prune(run: RunDirectory, keep: int | None, keep_for_watchers: int) -> None:
    """Deletes all but the newest `keep` checkpoints, and up to `keep_for_watchers` that a watcher still needs."""
    old = steps(run)[:-keep] if keep else []
    watchers = [Results(run, name) for name in run.watched()]
    awaited = [step for step in old if any(not results.path(step).exists() for results in watchers)]
    delete(run, sorted(set(old) - set(awaited[::-1][:keep_for_watchers])))


def delete(run: RunDirectory, chosen: list[int]) -> None:
    for step in chosen:
        # Recorded first, so that a watcher can account for every checkpoint that ever existed.
        with _ledger(run).open("a") as ledger:
            ledger.write(f"{step}\n")
        atomic.remove(path(run, step))
    best.prune_former(run, steps(run))


def deleted(run: RunDirectory) -> set[int]:
    """Returns the steps of the checkpoints that `prune` has deleted."""
    lines = _ledger(run).read_text().split("\n")[:-1] if _ledger(run).exists() else []
    return {int(line) for line in lines} - set(steps(run))


def forget_deleted_after(run: RunDirectory, step: int) -> None:
    atomic.write_text(_ledger(run), "".join(f"{gone}\n" for gone in sorted(deleted(run)) if gone <= step))


def _ledger(run: RunDirectory) -> Path:
    return run.internal / "deleted_checkpoints.txt"
