"""Finds the folder in a mirror that holds the copy of a run or sweep, among others of the same name."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from expkit.config.settings import Settings
from expkit.errors import ExpkitError
from expkit.runs import migration, origin
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record

Index = dict[str, Any]


def owner_of(path: Path, directory: Path) -> dict[str, str]:
    """Says whose a copy is: the run's path, and that path from the working directory, which is the same on any host."""
    return {"path": str(path), "relative": os.path.relpath(path, directory)}


@dataclasses.dataclass(frozen=True)
class Places:
    """The folders below `root` that could hold the copy of `run`, each with an index in the file `index_name`.

    A copy is in `<name>`, or for a trial in `<sweep's name>/<name>`. If that is taken, a hash of the path is appended.

    Attributes:
        inputs: The settings and code that the command asks for, if they are known.
    """

    files: Any
    root: str
    run: RunDirectory
    index_name: str
    inputs: Settings | None

    def find(self, own_id: str | None) -> tuple[str, Index | None]:
        """Returns the folder and its index, or a free folder and None. `own_id` is that of the local run, if any."""
        found: dict[str, Index] = {}
        for place in self._candidates():
            if index := self._index(place):
                found[place] = index
                if self._owner(place, index)["path"] == str(self.run.path):
                    return place, index
        for place, index in found.items():
            if self._has_moved_here(place, index, own_id):
                return place, index
        is_trial = RunDirectory(self.run.path.parent).sweep.exists()
        plain = "/".join(self.run.path.parts[-2:]) if is_trial else self.run.path.name
        digest = hashlib.sha256(os.fsencode(self.run.path)).hexdigest()[:8]
        return f"{plain}-{digest}" if plain in found else plain, None

    def _has_moved_here(self, place: str, index: Index, own_id: str | None) -> bool:
        owner, record = self._owner(place, index), index["record"] or {}
        theirs = index.get("inputs") or record.get("settings") or {}
        is_same = self.inputs is not None and not origin.differences(*map(origin.for_training, (theirs, self.inputs)))
        is_still_there = bool(owner["path"]) and _holds(RunDirectory(owner["path"]), record.get("id"))
        if own_id:
            # A copied directory shares its id with the original. Once it trains otherwise, it is another run.
            is_fork = is_still_there and self.inputs is not None and not is_same
            return own_id in (record.get("id"), *index.get("replaces", ())) and not is_fork
        return not is_still_there and (is_same or owner["relative"] == owner_of(self.run.path, Path.cwd())["relative"])

    def _candidates(self) -> Iterator[str]:
        name = self.run.path.name
        for parent in (f"{self.run.path.parent.name}/".lstrip("/"), ""):
            yield parent + name
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                listed = (
                    path.rstrip("/").rpartition("/")[2] for path in self.files.ls(f"{self.root}/{parent}", detail=False)
                )
                yield from sorted(parent + own for own in listed if re.fullmatch(re.escape(name) + "-[0-9a-f]{8}", own))

    def _index(self, place: str) -> Index | None:
        path = f"{self.root}/{place}/{self.index_name}"
        return json.loads(self.files.cat_file(path)) if self.files.exists(path) else None

    def _owner(self, place: str, index: Index) -> dict[str, str]:
        if "owner" not in index:
            found = migration.mirrored_run(index, self.files, f"{self.root}/{place}")
            index["owner"] = owner_of(*found) if found else {"path": "", "relative": ""}
        return index["owner"]


def _holds(folder: RunDirectory, run_id: str | None) -> bool:
    try:
        return Record.read(folder).id == run_id if run_id else folder.sweep.exists() or folder.exists()
    except (OSError, ExpkitError):
        return False
