"""Keeps a copy of a run or sweep in a second place, and brings it back."""

import contextlib
import copy
import dataclasses
import json
import logging
import os
import uuid
from collections.abc import Iterator, Set
from pathlib import Path
from typing import Any, Self

from expkit.config import secrets
from expkit.config.spec import Spec
from expkit.errors import ExpkitError, UsageError
from expkit.runs import checkpoints, origin, set_aside
from expkit.runs.directory import RunDirectory
from expkit.runs.mirror_claim import Claim, Lease
from expkit.runs.mirror_places import DataReader, Index
from expkit.runs.mirrored_folder import MirroredFolder, stamp, visible_files
from expkit.runs.record import Record
from expkit.runs.set_aside import hidden_name
from expkit.runs.sweep import SweepRecord
from expkit.storage import atomic

log = logging.getLogger(__name__)

_LEDGER = ".expkit/deleted_checkpoints.txt"
_CONSOLE = "logs/console.log"  # Each host keeps its own.


class _Configured(MirroredFolder):
    @classmethod
    def of(cls, spec: Spec, run: RunDirectory, data: DataReader | None = None) -> Self | None:
        """Returns the mirror that a config names, if it names one."""
        if not (location := secrets.reveal(spec.root.arguments["mirror"].value)):
            return None
        inputs = origin.for_training(origin.of_config(spec))
        return cls(location, run, inputs, data, _remembered_sweep(RunDirectory(run.path.parent)))


def _remembered_sweep(folder: RunDirectory) -> Index | None:
    """Returns the index that a sweep's directory last sent to its mirror, or fetched from there."""
    try:
        return atomic.read_json(folder.internal / SweepMirror._INDEX)
    except (FileNotFoundError, NotADirectoryError, ExpkitError):
        return None


class Mirror(_Configured):
    """The copy of a run, without its set_aside/."""

    _INDEX = "mirror.json"
    _lent: Set[str] = frozenset()  # The files that the copy had when it was lent.

    def _record_file(self) -> Path:
        return self._run.record

    def _own_record(self) -> Record | None:
        try:
            return Record.read(self._run)
        except (FileNotFoundError, ExpkitError):
            return None

    def _own_id(self) -> str | None:
        record = self._own_record()
        return record.id if record else None

    def _paths(self) -> Iterator[Path]:
        run = self._run
        apart = (run.set_aside, run.output)
        yield from (path for path in visible_files(run.path) if not any(map(path.is_relative_to, apart)))
        yield from run.path.glob(_LEDGER)
        # A job's hidden files count too, and a command resumes from its unfinished output.
        for folder in (run.output, *([] if run.draft.is_symlink() else [run.draft])):
            yield from (path for path in folder.rglob("*") if path.is_file())

    def record(self) -> Record | None:
        """Returns the record of the copy, if there is one. The caller may change it."""
        return Record.parse(copy.deepcopy(self._index["record"]), self.url) if self._index["record"] else None

    def weights(self) -> origin.Training:
        """Returns what produced the newest checkpoint of the copy, without fetching that."""
        record = self.record()
        assert record
        weights = record.training.at(record.step)
        manifest = f"checkpoints/ckpt-{record.step}/{checkpoints.MANIFEST}"
        if origin.TRAINING_DATA in weights.inputs or manifest not in self._index["files"]:
            return weights
        with self._reporting("read"):
            data = json.loads(self._files.cat_file(self._remote(manifest)))["data"]
        seen = origin.of_data(None, data["examples"], data["fingerprint"])
        return dataclasses.replace(weights, inputs=weights.inputs | seen)

    def is_ahead(self) -> bool:
        """Whether the copy has training that the local directory has lost or missed."""
        theirs, ours = self.record(), self._own_record()
        if not (theirs and ours):
            return bool(theirs)
        if ours.id != theirs.id:
            if ours.id not in self._index.get("replaces", ()):
                raise UsageError(f"Experiment.mirror: {self.url} holds another run of the same name. Choose another.")
            return True
        attempts = list(map(_identity, ours.attempts))
        if len(theirs.attempts) > len(attempts) or _identity(theirs.attempts[-1]) not in attempts:
            return True
        if later := ours.attempts[attempts.index(_identity(theirs.attempts[-1])) :][1:]:
            shared = ours.attempts[-len(later) - 1]
            has_seen_it_all = max(shared.get("last_step", later[0]["first_step"]), ours.step) >= theirs.step
            return not has_seen_it_all or bool(theirs.step and not checkpoints.steps(self._run))
        if theirs.step != ours.step:
            return theirs.step > ours.step
        newest = [name for name in self._index["files"] if name.startswith(f"checkpoints/ckpt-{theirs.step}/")]
        has_lost_best = any(name.startswith("best/") for name in self._lost())
        return (
            not all(map(self._has_same_size, newest)) or has_lost_best or len(theirs.amendments) > len(ours.amendments)
        )

    def pull(self) -> None:
        """Fetches the copy if it is ahead, and otherwise the files that the local directory has lost."""
        if self.is_ahead():
            self.download()
            self.install()
        else:
            self.restore_lost_files()

    def download(self) -> RunDirectory:
        """Fetches the copy into a hidden folder, where it can be checked before `install` changes anything."""
        record, incoming = self.record(), RunDirectory(self._incoming)
        assert record
        log.warning("Fetching the run from its mirror %s, which is at step %d.", self.url, record.step)
        self._download(self._index["files"])
        record.write(incoming)
        return incoming

    def install(self) -> None:
        """Puts the download in the place of the local run, which is set aside. Until run.json is there, it is ahead."""
        run = self._run
        if run.exists() or any(path.is_file() for path in run.checkpoints.rglob("*")):
            set_aside.everything(run, "older-than-mirror", copied=[run.logs, run.code])
        self._take_download()

    def _take_download(self) -> None:
        if (self._index["record"] or {}).get("output"):  # It may have no file.
            self._run.output.mkdir(exist_ok=True)
        super()._take_download()

    def restore_lost_files(self) -> None:
        """Fetches what has vanished locally, as in a purge of scratch storage, so that `push` does not delete it."""
        theirs, ours = self.record(), self._own_record()
        if not (theirs and ours and _identity(theirs.attempts[-1]) == _identity(ours.attempts[-1])):
            return
        # A checkpoint never changes within an attempt, so a new modification time is no reason to send it again.
        for name in filter(self._has_same_size, self._index["files"]):
            if name.startswith("checkpoints/"):
                self._index["files"][name] = stamp(self._run.path / name)
        pruned = tuple(f"checkpoints/ckpt-{step}/" for step in checkpoints.deleted(self._run))
        lost = [name for name in self._lost() if not name.startswith(("former_best/", "export/", *pruned))]
        cut_short = [
            name
            for name in self._index["files"]
            if name.startswith("checkpoints/") and (self._run.path / name).exists() and not self._has_same_size(name)
        ]
        if lost or cut_short:
            log.warning("Fetching %d lost file(s) from the mirror %s.", len(lost + cut_short), self.url)
            self._download(lost + cut_short)
            self._take_download()

    def unread(self) -> "Mirror":
        """Returns the same mirror, which will look at the copy anew."""
        return Mirror(self._location, self._run, self._inputs, sweep=self._sweep)

    @classmethod
    def offer(cls, location: str | Path, parent: RunDirectory) -> Lease:
        """Makes sure that a parent has a whole copy, and returns a lease with which another host can `follow` it."""
        mirror = cls(location, parent, sweep=_remembered_sweep(RunDirectory(parent.path.parent)))
        with parent.locked():
            mirror.pull()
            mirror.push_if_changed()
        return Lease(mirror.place)

    def lend(self) -> Lease:
        """Brings the run and its copy level, and makes the holder of the lease the copy's only writer."""
        with self._reporting("written"):
            self._leave_foreign_copy()
            self._take_over() if self.place else self._take_claim()
            if self.is_ahead():
                self.follow()
            elif self._run.exists():
                self.restore_lost_files()
                self.push_if_changed()
            else:
                self._publish(None, {})
        assert self._claim
        self._lent = set(self._index["files"])
        return Lease(self.place, self._claim.name)

    def take_back(self) -> None:
        """Ends the lease, so that its holder can write no more, and fetches what it has written."""
        with self._reporting("written"):
            self._take_over()
        if self._index["record"]:
            self.follow()

    def _take_over(self) -> None:
        self._claim = Claim(self._files, self._claims)
        self._found = self.place, self._places.index(self.place) or self._index

    def holds_claim(self) -> bool:
        with self._reporting("read"):
            self._take_claim()
            return bool(self._claim and self._claim.is_valid())

    def push_if_changed(self) -> None:
        ours, theirs = (
            {n: own for n, own in side.items() if n != _CONSOLE} for side in (self._stamps(), self._index["files"])
        )
        if ours != theirs:
            self.push()

    def follow(self) -> None:
        """Makes the directory equal to the copy, fetching only what differs. What else it has is set aside."""
        run, theirs, ours = self._run, self.record(), self._own_record()
        set_aside.finish_moving(run)
        if ours and not (
            theirs and ours.id == theirs.id and _identity(ours.attempts[-1]) in map(_identity, theirs.attempts)
        ):
            set_aside.everything(run, "older-than-mirror", copied=[run.logs, run.code])
        if not theirs:
            return
        here, listed = self._stamps(), self._index["files"]
        self._download(name for name, own in listed.items() if name != _CONSOLE and here.get(name) != own)
        if (self._incoming / run.record.name).exists():
            theirs.write(RunDirectory(self._incoming))  # The file may be of a push that was cut short.
        for name in (name for name in listed if (self._incoming / name).exists() and name.startswith("logs/")):
            (run.path / name).unlink(missing_ok=True)
        if run.draft.is_symlink() and not theirs.output:
            run.draft.unlink()
        # Where the command runs, a file that the copy has never had is the user's or a watcher's.
        surplus = here.keys() - listed.keys() if self._lease else (here.keys() & self._lent) - listed.keys()
        self._take_download()
        self._clear_away([run.path / name for name in surplus if not name.startswith(("logs/", "code/"))])

    def _clear_away(self, paths: list[Path]) -> None:
        """Deletes what the run's writer has deleted by its own rules, and sets the rest aside."""
        run, folder = self._run, None
        pruned = [checkpoints.path(run, step) for step in checkpoints.deleted(run)]
        for path in paths:
            if any(map(path.is_relative_to, (run.internal, run.best, run.former_best, *pruned))):
                path.unlink()
            else:
                set_aside.move(run, path, folder := folder or set_aside.new_folder(run, "older-than-mirror"))
            with contextlib.suppress(OSError):
                os.removedirs(path.parent)
        if self._index["record"].get("output") and not run.draft.exists():
            with contextlib.suppress(OSError):  # As the job itself leaves it.
                run.draft.symlink_to(Path("..", run.output.name))

    def _lost(self) -> list[str]:
        """Returns the files of the copy that are neither in the local run nor set aside there."""
        folders = [self._run.path, *self._run.set_aside.glob("*-earlier-*"), *self._run.set_aside.glob("*-best-*")]
        return [
            name
            for name in self._index["files"]
            if not any((folder / own).exists() for folder in folders for own in {name, hidden_name(name)})
        ]

    def _has_same_size(self, name: str) -> bool:
        path = self._run.path / name
        return path.is_file() and path.stat().st_size == self._index["files"][name][0]


def _identity(attempt: dict[str, Any]) -> list[Any]:
    return [attempt.get(key) for key in ("started", "host", "pid", "first_step")]


class SweepMirror(_Configured):
    """The copy of a sweep's own files: its record, its trials' configs and a search's state. Each trial has its own."""

    _INDEX = "sweep-mirror.json"

    def _record_file(self) -> Path:
        return self._run.sweep

    def _own_id(self) -> str | None:
        return (_remembered_sweep(self._run) or {}).get("id")

    def _is_departure(self) -> bool:
        """A sweep's data is not compared, so other paths may be another project's. Its own files are small."""
        return bool(self._places.changes(self._index))

    def _remember(self, index: Index) -> Path:
        index["id"] = index.get("id") or self._own_id() or uuid.uuid4().hex
        return super()._remember(index)

    def set_aside(self) -> None:
        """Moves the copies of the sweep and its trials aside. The new sweep takes none that is left for its own."""
        trials = self.trials()
        with self._reporting("written"):
            if self._is_proven():
                self._take_claim()
                for trial in trials:
                    trial.set_aside()
            else:
                self._found = self._new_copy()
            self._start_again(id=uuid.uuid4().hex, is_restarted=True)

    def _paths(self) -> Iterator[Path]:
        folder = self._run
        yield from (path for path in (folder.sweep, *folder.path.glob("search*.db")) if path.exists())
        for part in (folder.path / "configs", folder.code):
            yield from visible_files(part)

    def record_if_ahead(self) -> SweepRecord | None:
        """Returns the record of the copy, if it has trials that the local directory lacks."""
        if not self._index["record"]:
            return None
        theirs = SweepRecord.parse(copy.deepcopy(self._index["record"]), self.url)
        ours = SweepRecord.read(self._run).trials if self._run.sweep.exists() else {}
        return theirs if theirs.trials.keys() - ours.keys() else None

    def pull(self) -> None:
        """Fetches the sweep's own files if the copy is ahead, and then each trial whose copy is."""
        folder = self._run
        if self._index["record"]:
            self._remember(self._index)  # By this, its trials know their copies.
        if self.record_if_ahead():
            log.warning("Fetching the sweep from its mirror %s.", self.url)
            self._download(self._index["files"])
            atomic.write_json(self._incoming / folder.sweep.name, self._index["record"])
            if folder.sweep.exists():
                aside = set_aside.new_folder(folder, "older-than-mirror")
                set_aside.copy(folder, [folder.sweep, *folder.path.glob("search*.db")], aside)
            self._take_download()
        entries = SweepRecord.read(folder).trials.values() if folder.sweep.exists() else ()
        superseded = {entry.name for entry in entries if entry.is_superseded}
        for trial in self.trials():
            if trial._run.path.name not in superseded and not trial._run.has_trainer() and trial.is_ahead():
                with trial._run.locked():
                    trial.pull()

    def trials(self) -> list[Mirror]:
        """Returns the mirror of each trial that is on record, here or in the copy."""
        names = {entry["name"] for entry in (self._index["record"] or {}).get("trials", ())}
        names |= set(SweepRecord.read(self._run).trials) if self._run.sweep.exists() else set()
        sweep = self._index if self.place else _remembered_sweep(self._run) or self._index
        return [Mirror(self._location, RunDirectory(self._run.path / name), sweep=sweep) for name in sorted(names)]
