"""Keeps a copy of a run in a second place, and brings it back."""

import contextlib
import json
import logging
import posixpath
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import fsspec

from expkit.errors import ExpkitError, RunError, UsageError
from expkit.runs import atomic, checkpoints, history
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record

log = logging.getLogger(__name__)

# Object stores cannot rename a folder. So this file lists what is complete, and nothing that it lists is overwritten
# by a file of another checkpoint or export.
_INDEX = "mirror.json"
_RETRIES = 3
_LEDGER = ".expkit/deleted_checkpoints.txt"


class Mirror:
    """The copy of `run` in `<location>/<name of the run directory>`, where `location` is a folder or fsspec URL."""

    def __init__(self, location: str | Path, run: RunDirectory) -> None:
        self._run = run
        self.url = f"{str(location).rstrip('/')}/{run.path.name}"
        if isinstance(location, Path):
            copy, original = (location / run.path.name).resolve(), run.path.resolve()
            if copy.is_relative_to(original) or original.is_relative_to(copy):
                raise UsageError(f"Experiment.mirror: the copy {copy} and the run {original} must lie apart.")
        try:
            self._files, self._root = fsspec.url_to_fs(self.url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise UsageError(f"Experiment.mirror: {error}. The extras s3 and gcs add those file systems.") from None
        self._sent: dict[str, list[int]] = {}
        self._index: dict[str, list[int]] = {}

    def pull(self) -> None:
        """Fetches the copy if the run's own directory is gone or has missed later attempts."""
        with self._reporting("read"):
            if not self._files.exists(self._remote(_INDEX)):
                return
            index = json.loads(self._files.cat_file(self._remote(_INDEX)))
            self._sent = self._index = index["files"]
            theirs = Record.parse(index["record"], self.url)
            ours = Record.read(self._run) if self._run.exists() else None
            if ours and ours.id != theirs.id:
                raise UsageError(f"Experiment.mirror: {self.url} holds another run of the same name. Choose another.")
            if (
                ours
                and len(ours.attempts) >= len(theirs.attempts)
                and (checkpoints.steps(self._run) or not theirs.step)
            ):
                return
            log.warning("Fetching the run from its mirror %s, which is at step %d.", self.url, theirs.step)
            self._fetch(theirs)

    def _fetch(self, record: Record) -> None:
        run = self._run
        incoming = run.internal / "incoming"
        shutil.rmtree(incoming, ignore_errors=True)
        for name in self._index:
            target = incoming / name
            if not target.resolve().is_relative_to(incoming.resolve()):
                raise RunError(f"{self.url}/{_INDEX} is damaged: it lists {name}.")
            target.parent.mkdir(parents=True, exist_ok=True)
            self._files.get_file(self._remote(name), str(target))
        if stale := [path for path in run.path.glob("[!.]*") if path != run.set_aside]:
            folder = history.new_aside_folder(run, "older-than-mirror")
            for path in sorted(stale, key=lambda path: path != run.record):
                history.move_aside(run, path, folder)
        for path in [*incoming.glob("[!.]*"), *incoming.glob(_LEDGER)]:
            if path.name != run.record.name:
                path.replace(run.path / path.relative_to(incoming))
        shutil.rmtree(incoming, ignore_errors=True)
        self._sent = self._index = {name: _stamp(run.path / name) for name in self._index if name != run.record.name}
        record.write(run)  # Last: until it exists, the next start fetches again.

    def push(self) -> None:
        """Sends what has changed. A kill at any point leaves a copy that can be resumed."""
        with self._reporting("written"):
            for _ in range(_RETRIES):
                with contextlib.suppress(FileNotFoundError):  # A watcher has just replaced a file.
                    return self._push()
            return self._push()

    def _push(self) -> None:
        record = atomic.read_json(self._run.record)
        current = dict(self._list())
        changed = [name for name, stamp in current.items() if self._sent.get(name) != stamp]
        if replaced := {_unit(name) for name in changed if name in self._index} - {None}:
            self._publish(record, {n: stamp for n, stamp in self._index.items() if _unit(n) not in replaced})
        for name in changed:
            self._send(name, self._run.path / name)
        gone = set(self._sent) - set(current)
        self._sent = current
        self._publish(record, current)
        for name in gone:
            with contextlib.suppress(FileNotFoundError):
                self._files.rm_file(self._remote(name))
            with contextlib.suppress(OSError):
                self._files.rmdir(posixpath.dirname(self._remote(name)))

    def _list(self) -> Iterator[tuple[str, list[int]]]:
        for path in sorted(self._run.path.rglob("*")):
            name = path.relative_to(self._run.path).as_posix()
            hidden = "/." in f"/{name}" and name != _LEDGER
            if not hidden and not path.is_relative_to(self._run.set_aside) and path.is_file():
                yield name, _stamp(path)

    def _publish(self, record: object, files: dict[str, list[int]]) -> None:
        local = self._run.internal / _INDEX
        local.write_text(json.dumps({"record": record, "files": files}))
        self._send(_INDEX, local)
        self._index = files

    def _send(self, name: str, path: Path) -> None:
        target = self._remote(name)
        if not getattr(self._files, "async_impl", False):
            # An object store shows an upload only once it is whole; a file system needs a rename for that.
            self._files.makedirs(posixpath.dirname(target), exist_ok=True)
            draft = f"{target}.{uuid.uuid4().hex[:8]}.draft"
            self._files.put_file(str(path), draft)
            self._files.mv(draft, target)
        else:
            self._files.put_file(str(path), target)

    def _remote(self, name: str) -> str:
        return f"{self._root}/{name}"

    @contextlib.contextmanager
    def _reporting(self, verb: str) -> Iterator[None]:
        try:
            yield
        except ExpkitError:
            raise
        except Exception as error:  # Each file system has exceptions of its own.
            raise RunError(f"The mirror {self.url} could not be {verb}: {type(error).__name__}: {error}") from error


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _unit(name: str) -> str | None:
    """Names the folder that is only of use as a whole, if the file is in one."""
    parts = name.split("/")
    return {"best": "best", "checkpoints": "/".join(parts[:2]), "export": "/".join(parts[:2])}.get(parts[0])
