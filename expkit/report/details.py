"""What the page shows of one run when it is opened."""

import base64
import contextlib
import csv
import io
import itertools
import os
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from expkit.report.run import Run

_EMBEDDED_BYTES, _MOST_ROWS, _MOST_COLUMNS, _MOST_FILES = 2_000_000, 30, 20, 24


class Details:
    """Describes runs compactly. Pictures and tables go into the page until it has enough, and are linked after that.

    Attributes:
        shared: The errors and the lists of keys that runs refer to by place, since many runs have the same.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        self._places = {run.id: place for place, run in reversed(list(enumerate(runs))) if run.id}
        self._left = _EMBEDDED_BYTES
        self.shared: dict[Any, int] = {}

    def of(self, run: Run, link: str) -> dict[str, Any]:
        """`link` leads from the page to the run's directory."""
        parent = run.parent or {}
        place = self._places.get(str(parent.get("run_id")))
        facts = parent if place is None else {"step": parent.get("step")}
        about = ", ".join(f"{key}: {value}" for key, value in facts.items() if isinstance(value, str | int | float))
        found = {
            "keys": self._shared(tuple(run.settings)),
            "attempts": [_attempt(attempt) for attempt in run.attempts],
            "parent": about and [place, about],
            "notes": run.notes,
            "error": run.error and [self._shared(run.error)],
            "log": run.log and [f"{link}/{run.log}", _href(f"{link}/{run.log}")],
            "files": [self._file(file, run.path, link) for file in _files(run)] if run.path else [],
        }
        return {name: value for name, value in found.items() if value or name == "keys"}

    def _shared(self, value: Any) -> int:
        return self.shared.setdefault(value, len(self.shared))

    def _file(self, file: Path, folder: Path, link: str) -> dict[str, Any]:
        name = file.relative_to(folder).as_posix()
        found: dict[str, Any] = {"name": name.removeprefix("details/"), "href": _href(f"{link}/{name}")}
        with contextlib.suppress(OSError, csv.Error):
            if self._left > 0 and file.suffix == ".png" and file.stat().st_size < _EMBEDDED_BYTES / 4:
                found["src"] = "data:image/png;base64," + base64.b64encode(file.read_bytes()).decode()
            elif self._left > 0 and (matrix := _undrawn_matrix(file)):
                found["matrix"] = matrix
            elif self._left > 0 and file.suffix == ".csv":
                with file.open(encoding="utf-8-sig", errors="replace", newline="") as text:
                    rows = list(itertools.islice(csv.reader(io.StringIO(text.read(50_000))), _MOST_ROWS + 2))
                is_cut = len(rows) > _MOST_ROWS + 1 or file.stat().st_size > 50_000
                found["rows"] = [row[:_MOST_COLUMNS] for row in (rows[:-1] if is_cut else rows)]
                found["cut"] = is_cut or any(len(row) > _MOST_COLUMNS for row in rows)
        self._left -= len(found.get("src", "")) + len(str(found.get("rows", found.get("matrix", ""))))
        return found


def _undrawn_matrix(file: Path) -> dict[str, list] | None:
    """Returns the `names` and the `counts` of a small confusion matrix that has no picture, for the page to draw."""
    if file.name != "confusion_matrix.csv" or file.with_suffix(".png").exists() or file.stat().st_size > 50_000:
        return None
    with file.open(encoding="utf-8-sig", errors="replace", newline="") as text:
        pairs = {(row[0], row[1]): int(row[2]) for row in csv.reader(text) if row[2:] and row[2].isdecimal()}
    names = list(dict.fromkeys([*(label for label, _ in pairs), *(guess for _, guess in pairs)]))
    if not 0 < len(names) <= _MOST_ROWS:
        return None
    return {"names": names, "counts": [[pairs.get((label, guess), 0) for guess in names] for label in names]}


def _files(run: Run) -> list[Path]:
    """Returns the pictures and tables of the run's latest result."""
    assert run.path
    with contextlib.suppress(OSError, ValueError):
        step = max(int(name.removeprefix("step-")) for name in os.listdir(run.path / "details") if name[:5] == "step-")  # noqa: PTH208
        if any(f"result_{step}.json is from other" in note for note in run.notes):
            return []
        folders = os.walk(run.path / "details" / f"step-{step}")
        files = (Path(folder, name) for folder, _, names in folders for name in names if not name.startswith("."))
        return sorted(files, key=lambda file: (file.suffix != ".png", file))[:_MOST_FILES]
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
