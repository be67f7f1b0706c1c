"""Joins the predictions of a cross-validation's runs, each on its held-out fold. It needs no TensorFlow."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.runs.sweep import FOLD, SweepRecord
from expkit.storage import atomic
from expkit.storage.spreadsheet import as_text, csv_file

NAME = "out_of_fold.csv"


def store(run: RunDirectory, folds: int, places: list[int], columns: Mapping[str, list[str]]) -> None:
    """Stores a finished run's predictions. `places` are the examples' rows in the whole training split."""
    content = {"weights": _weights(run), "folds": folds, "places": places, "columns": columns}
    atomic.write_json(_file(run), content)


def stored(run: RunDirectory) -> dict[str, Any] | None:
    """Returns what `store` was given, if it stems from the weights that the run has now."""
    content = atomic.read_json(_file(run)) if _file(run).exists() else None
    return content if content and content["weights"] == _weights(run) else None


def write(folder: RunDirectory, record: SweepRecord, name_of: Callable[[dict[str, str]], str]) -> list[Path]:
    """Writes a table for each setting and seed whose folds are all there, and removes every other table."""
    parts: dict[str, list[dict[str, Any]]] = {}
    for entry in record.current():
        if FOLD in entry.settings and (content := stored(RunDirectory(folder.path / entry.name))):
            rest = {key: text for key, text in entry.settings.items() if key != FOLD}
            parts.setdefault(name_of(rest), []).append(content)
    root = folder.path / "out_of_fold"
    tables = {root / name / NAME: own for name, own in parts.items() if len(own) == own[0]["folds"]}
    for outdated in set(root.glob(f"*/{NAME}")) - tables.keys():
        outdated.unlink()
        if not any(outdated.parent.iterdir()):
            outdated.parent.rmdir()
    for path, own in tables.items():
        rows = sorted(row for part in own for row in zip(part["places"], *part["columns"].values(), strict=True))
        atomic.write_bytes(path, csv_file([map(as_text, own[0]["columns"]), *(row[1:] for row in rows)]))
    return list(tables)


def _file(run: RunDirectory) -> Path:
    return run.path / "held_out.json"


def _weights(run: RunDirectory) -> str:
    record = Record.read(run)
    weights = record.id, record.status, record.step, record.training.changes
    return hashlib.sha256(repr(weights).encode()).hexdigest()[:16]
