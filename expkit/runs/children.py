"""Finds the runs that load a run's weights, so that `--mode=clean` keeps what they need."""

import contextlib
import hashlib
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from expkit.config import settings
from expkit.config.types import output_around
from expkit.errors import ExpkitError
from expkit.runs import origin
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.storage import atomic

_DEPTH = 3  # A study, its stage and the run.


class Child(NamedTuple):
    """A run that loads another. `steps` are those of the checkpoints that it names, or None if it cannot be read."""

    path: Path
    steps: set[int] | None


def announce(child: RunDirectory, parents: Iterable[Path]) -> None:
    """Leaves a note in each parent that would not find the child by looking around. A read-only one gets none."""
    for parent in map(RunDirectory, parents):
        if _top(parent) not in child.path.parents[:_DEPTH]:
            # Relative too, so that it still leads there after the whole project has moved.
            ways = [str(child.path), os.path.relpath(child.path.resolve(), parent.path.resolve())]
            name = hashlib.sha256(os.fsencode(child.path)).hexdigest()[:16]
            with contextlib.suppress(OSError):
                atomic.write_json(parent.children / f"{name}.json", ways)


def of(runs: Collection[RunDirectory]) -> dict[RunDirectory, list[Child]]:
    """Returns the children of each run: those that announced themselves, and those in the folders around it."""
    records = _read(path for folder in set(map(_top, runs)) for path in _runs_in(folder))
    by_name: dict[str, set[Path]] = {}
    for path, record in records.items():
        for name in _names_of_parents(record):
            by_name.setdefault(name, set()).add(path)
    found = {}
    for run in runs:
        own_id = Record.read(run).id if run.exists() else ""
        paths = by_name.get(own_id, set()) | by_name.get(os.path.realpath(run.path), set())
        found[run] = [Child(path, _steps(records[path])) for path in sorted(paths - {run.path})]
        found[run] += _announced(run)
    return found


def _announced(parent: RunDirectory) -> Iterator[Child]:
    for note in sorted(parent.children.glob("*.json")):
        ways = [Path(os.path.normpath(parent.path.resolve() / way)) for way in atomic.read_json(note)]
        if records := _read(ways):
            yield from (Child(path, _steps(record)) for path, record in records.items())
        elif not any(way.parent.exists() for way in ways):  # Its disk may not be mounted here.
            yield Child(ways[0], None)


def _top(run: RunDirectory) -> Path:
    """Returns the folder that holds the run, or its sweep or study."""
    folder = RunDirectory(run.path.parent)
    return _top(folder) if folder.sweep.exists() or folder.study.exists() else folder.path


def _runs_in(folder: Path) -> Iterator[Path]:
    for depth in range(1, _DEPTH + 1):
        yield from (record.parent for record in folder.glob("*/" * depth + "run.json"))


def _read(paths: Iterable[Path]) -> dict[Path, Record]:
    records = {}
    for path in set(paths):
        with contextlib.suppress(OSError, ExpkitError):
            records[path] = Record.read(RunDirectory(path))
    return records


def _names_of_parents(record: Record) -> set[str]:
    """Returns the ids of the runs that it started from, and every real path that its settings or its code name."""
    ids = {str((attempt.get("parent") or {}).get("run_id")) for attempt in record.attempts}
    paths = {path for setting in record.settings.values() for path in settings.paths_in(setting["value"])}
    directory = record.attempts[-1].get("directory", "/") if record.attempts else "/"
    places = (entry["place"] for entry in record.training.inputs.values() if origin.is_parent(entry))
    paths |= {str(Path(directory, place["path"])) for place in places if "setting" not in place}
    return ids | {os.path.realpath(output.parent if (output := output_around(path)) else path) for path in paths}


def _steps(record: Record) -> set[int]:
    named = [setting["value"].strip("'") for key, setting in record.settings.items() if key.endswith(".checkpoint")]
    named += [entry["place"]["part"] for entry in record.training.inputs.values() if origin.is_parent(entry)]
    return {int(text) for text in named if text.isdecimal()}
