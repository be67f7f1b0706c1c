"""Finds the folder in a mirror that holds the copy of a run or sweep, among others of the same name.

Only an id, or the same path on the same host, proves whose a copy is. After the loss of a machine there is neither, and
then the settings, code and data have to tell. Such a copy may be continued, but never replaced by something else.
"""

import dataclasses
import itertools
import json
import re
import socket
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from expkit.config.settings import Change, Settings
from expkit.errors import ExpkitError
from expkit.runs import migration, origin
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record

# Besides the `record` and the `files`, an index has:
#   owner: The `path` and `host` of the directory that wrote it last.
#   began: The path of the directory that wrote it first.
#   inputs: The training settings and code of the last command.
#   id, sweep: The id of a sweep, in its own index and in those of its trials.
#   replaces: The ids that --restart has set aside.
#   is_restarted: The sweep has no trials but those that carry its id.
#   time: When it was written.
Index = dict[str, Any]
# Returns the inputs of the command's data, divided as in the given run.
DataReader = Callable[[Record], Settings]


def owner_of(run: RunDirectory) -> dict[str, str]:
    return {"path": str(run.path), "host": socket.gethostname()}


def id_of(index: Index) -> str | None:
    return index.get("id") or (index["record"] or {}).get("id")


def names_in(files: Any, folder: str) -> list[str]:
    """Lists a folder that may be missing. Unlike fsspec's `exists`, `glob` and `find`, it raises any other error."""
    try:
        return [path.rstrip("/").rpartition("/")[2] for path in files.ls(folder, detail=False)]
    except (FileNotFoundError, NotADirectoryError):
        return []


@dataclasses.dataclass(frozen=True)
class Places:
    """The folders below `root` that could hold the copy of `run`, each with an index in the file `index_name`.

    A copy is in `<name>`, or for a trial in `<sweep's name>/<name>`. If that is taken, a suffix is appended.

    Attributes:
        inputs: The training settings and code that the command asks for, if they are known.
        sweep: The index of the sweep's copy, if the run is a trial.
    """

    files: Any
    root: str
    run: RunDirectory
    index_name: str
    inputs: Settings | None
    data: DataReader | None
    sweep: Index | None

    def find(self, own_id: str | None) -> tuple[str, Index] | None:
        """Returns the folder and index of the run's copy, if it has one. `own_id` is that of the local run."""
        found = {place: index for place in dict.fromkeys(self._candidates()) if (index := self.index(place))}
        fitting = [(place, index) for place, index in found.items() if self._could_be_ours(index, own_id)]
        if len(fitting) < 2:
            return next(iter(fitting), None)
        return max(fitting, key=lambda one: self._likelihood(one[1], own_id))

    def free(self) -> str:
        """Returns a folder that holds nothing."""
        is_trial = RunDirectory(self.run.path.parent).sweep.exists()
        plain = "/".join(self.run.path.parts[-2:]) if is_trial else self.run.path.name
        is_taken = any(not name.endswith(".draft") for name in names_in(self.files, f"{self.root}/{plain}"))
        return f"{plain}-{uuid.uuid4().hex[:8]}" if is_taken else plain

    def index(self, place: str) -> Index | None:
        folder = f"{self.root}/{place}"
        if (content := self._read(folder, self.index_name)) is None:
            return None
        return migration.mirror_index(json.loads(content), lambda: self._read(f"{folder}/logs", "train.log") or b"")

    def is_proven(self, index: Index, own_id: str | None) -> bool:
        """Whether this very directory began the copy, so that no other project can be counting on it."""
        is_known = self._is_here(index) or self._has_id(index, own_id) or self._is_of_sweep(index)
        return is_known and index["began"] == str(self.run.path)

    def changes(self, index: Index) -> list[Change]:
        """Returns how the command's settings and code differ from those of the copy."""
        theirs = self._inputs_of(index)
        return origin.differences(theirs, self.inputs) if theirs and self.inputs else []

    def _could_be_ours(self, index: Index, own_id: str | None) -> bool:
        is_at_our_path = str(self.run.path) in (index["began"], index["owner"]["path"])
        if self._has_id(index, own_id):
            # A copied directory shares its id with the original. Once it trains otherwise, it is another run.
            return is_at_our_path or not (self._has_other_owner(index) and self.changes(index))
        if not index["record"]:  # It was claimed, and nothing has been copied since.
            return is_at_our_path and (self._is_here(index) or not self.changes(index))
        if self.sweep and (index.get("sweep") or self.sweep.get("is_restarted")) and not self._is_of_sweep(index):
            return False
        if self._is_here(index):
            return True
        if own_id or self._has_other_owner(index):
            return False
        # A single run's trainer refuses other settings and lists them, whereas a sweep would take them for an edit.
        is_single = "attempts" in index["record"] and not (index.get("sweep") or self.sweep)
        return self._is_of_sweep(index) or (is_single and is_at_our_path) or self._is_same_experiment(index)

    def _likelihood(self, index: Index, own_id: str | None) -> tuple[float, ...]:
        is_same = not (own_id and index["record"]) and self._is_same_experiment(index)
        began, written = (_shared_ending(path, self.run.path) for path in (index["began"], index["owner"]["path"]))
        is_ours = self._has_id(index, own_id) or not index["record"]
        return self._is_here(index), bool(own_id) and is_ours, is_same, began, written, index.get("time", 0)

    def _has_id(self, index: Index, own_id: str | None) -> bool:
        return bool(own_id) and own_id in (id_of(index), *index.get("replaces", ()))

    def _is_here(self, index: Index) -> bool:
        return owner_of(self.run).items() >= index["owner"].items()

    def _is_of_sweep(self, index: Index) -> bool:
        if not self.sweep:
            return False
        if index.get("sweep"):
            return index["sweep"] == self.sweep.get("id")
        return not self.sweep.get("is_restarted") and str(Path(index["began"]).parent) == self.sweep.get("began")

    def _has_other_owner(self, index: Index) -> bool:
        """Whether the directory that began the copy is another that still holds it, or a later one is training it."""
        if index["began"] == str(self.run.path):
            return False
        run_id, last = (index["record"] or {}).get("id"), RunDirectory(index["owner"]["path"])
        is_in_use = last.path != self.run.path and holds(last, run_id) and last.has_trainer()
        return is_in_use or (bool(index["began"]) and holds(RunDirectory(index["began"]), run_id))

    def _is_same_experiment(self, index: Index) -> bool:
        """A project that has moved has other paths, and the same data."""
        theirs = self._inputs_of(index)
        if not (theirs and self.inputs):
            return not index["record"]
        for change in self.changes(index):
            if origin.without_folders(change.old or "") != origin.without_folders(change.new or ""):
                return False
        if not (self.data and any(map(origin.is_data, theirs))):
            return True
        ours = origin.for_training(self.inputs | self.data(Record.parse(index["record"], self.index_name)))
        return not any(origin.is_data(change.key) for change in origin.differences(theirs, ours))

    def _inputs_of(self, index: Index) -> Settings:
        if "attempts" in (index["record"] or {}):
            return Record.parse(index["record"], self.index_name).training.inputs
        return origin.for_training(index.get("inputs", {}))

    def _candidates(self) -> Iterator[str]:
        name = self.run.path.name
        for parent in (f"{self.run.path.parent.name}/".lstrip("/"), ""):
            yield parent + name
            listed = names_in(self.files, f"{self.root}/{parent}")
            yield from sorted(parent + own for own in listed if re.fullmatch(re.escape(name) + "-[0-9a-f]{8}", own))

    def _read(self, folder: str, name: str) -> bytes | None:
        try:
            return self.files.cat_file(f"{folder}/{name}")
        except (FileNotFoundError, NotADirectoryError):
            # Some file systems report any failure as a missing file, so the listing has to agree.
            return self.files.cat_file(f"{folder}/{name}") if name in names_in(self.files, folder) else None


def holds(folder: RunDirectory, run_id: str | None) -> bool:
    try:
        return Record.read(folder).id == run_id if run_id else folder.sweep.exists()
    except (OSError, ExpkitError):
        return False


def _shared_ending(theirs: str, ours: Path) -> int:
    """Counts the last parts that two paths have in common. A project tends to keep its folder's name."""
    pairs = zip(reversed(Path(theirs).parts), reversed(ours.parts), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
