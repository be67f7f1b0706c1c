"""What the page shows of one run when it is opened."""

import base64
import contextlib
import csv
import io
import json
import os
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from expkit.report import diagnostics
from expkit.report.run import Run
from expkit.runs.predictions import MISTAKES

_EMBEDDED_BYTES, _WHOLE_TABLE_BYTES, _MOST_CELLS = 2_000_000, 50_000, 10_000_000
_MOST_ROWS, _MOST_COLUMNS, _MOST_FILES = 30, 20, 24


class Details:
    """Describes runs compactly.

    Attributes:
        shared: The errors and the lists of keys that runs refer to by place, since many runs have the same.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        self._places = {run.id: place for place, run in reversed(list(enumerate(runs))) if run.id}
        self.shared: dict[Any, int] = {}

    def of(self, run: Run, link: str) -> dict[str, Any]:
        """`link` leads from the page to the run's directory."""
        parent = run.parent or {}
        place = self._places.get(str(parent.get("run_id")))
        facts = parent if place is None else {"step": parent.get("step")}
        about = ", ".join(f"{key}: {value}" for key, value in facts.items() if isinstance(value, str | int | float))
        files = _files(run) if run.path else []
        found = {
            "keys": self.place_of(tuple(run.settings)),
            "attempts": [_attempt(attempt) for attempt in run.attempts],
            "parent": about and [place, about],
            "notes": run.notes,
            "cause": run.cause,
            "error": run.error and [self.place_of(run.error)],
            "log": run.log and [f"{link}/{run.log}", _href(f"{link}/{run.log}")],
            "files": files and (_href(link), self.place_of(tuple(files))),
        }
        return {name: value for name, value in found.items() if value or name == "keys"}

    def place_of(self, value: Any) -> int:
        return self.shared.setdefault(value, len(self.shared))


def embedded(runs: Sequence[Run], room: int) -> list[tuple[str, dict[str, Any]]]:
    """Returns the curves, pictures and tables of the first runs, by name, until they would take `room` bytes."""
    found: list[tuple[str, dict[str, Any]]] = []
    room, cells = min(room, _EMBEDDED_BYTES), 0
    for run in (run for run in runs if run.path):
        curves, read = diagnostics.of_run(run)
        files = _files(run)
        contents = {name: _content(Path(run.path or "", name)) for name in files}
        for name in files:  # The page draws the matrix itself.
            if "matrix" in contents[name]:
                contents[name.removesuffix("csv") + "png"] = {}
        own = {"curves": curves, "files": [contents[name] for name in files]}
        size, cells = len(json.dumps([run.name, own])), cells + read
        if size > room and not found:
            own["files"], size = [], len(json.dumps(curves))
        if size > room:
            break
        if curves or files:
            found.append((run.name, own))
            room -= size
        if cells > _MOST_CELLS:
            break
    return found


def _content(file: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, csv.Error, ValueError):
        size = file.stat().st_size
        if file.suffix == ".png" and size < _EMBEDDED_BYTES / 4:
            return {"src": "data:image/png;base64," + base64.b64encode(file.read_bytes()).decode()}
        if file.name == MISTAKES and size < _EMBEDDED_BYTES / 4:
            return {"mistakes": json.loads(file.read_bytes())}
        if file.suffix == ".csv":
            with file.open(encoding="utf-8-sig", errors="replace", newline="") as text:
                rows = list(csv.reader(io.StringIO(text.read(_WHOLE_TABLE_BYTES))))
            if size > _WHOLE_TABLE_BYTES:
                return {"rows": [row[:_MOST_COLUMNS] for row in rows[:-1][: _MOST_ROWS + 1]], "cut": True}
            classes = {name for row in rows[1:] for name in row[:2]}
            is_matrix = file.name == "confusion_matrix.csv" and rows[:1] == [["label", "prediction", "examples"]]
            return {"matrix" if is_matrix and len(classes) <= _MOST_ROWS else "rows": rows}
    return {}


def _files(run: Run) -> list[str]:
    """Returns the pictures and tables of the run's latest result, relative to its directory."""
    assert run.path
    with contextlib.suppress(OSError, ValueError):
        step = max(int(name.removeprefix("step-")) for name in os.listdir(run.path / "details") if name[:5] == "step-")  # noqa: PTH208
        if any(f"result_{step}.json is from other" in note for note in run.notes):
            return []
        folders = os.walk(run.path / "details" / f"step-{step}")
        files = (Path(folder, name) for folder, _, names in folders for name in names if not name.startswith("."))
        ordered = sorted(files, key=lambda file: (file.name != MISTAKES, file.suffix != ".png", file))
        return [file.relative_to(run.path).as_posix() for file in ordered[:_MOST_FILES]]
    return []


def _attempt(attempt: dict[str, Any]) -> list[str]:
    steps = f"{attempt.get('first_step', '')} to {attempt.get('last_step', '?')}"
    changes = "; ".join(str(change.get("key")) for change in attempt.get("changes") or () if isinstance(change, dict))
    git = attempt.get("git") if isinstance(attempt.get("git"), dict) else None
    cells = [
        attempt.get("status"),
        attempt.get("started"),
        attempt.get("ended"),
        steps,
        git and git.get("commit"),
        changes,
    ]
    return [str(cell or "") for cell in cells]


def _href(path: str) -> str:
    """Starts with a dot, so that no name is read as a scheme such as `javascript:`."""
    return "./" + urllib.parse.quote(path, errors="surrogateescape")
