"""Copies a folder to and from a file system or object store, so that a kill at any point leaves a usable copy."""

import abc
import contextlib
import functools
import json
import posixpath
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import fsspec

from expkit.config.settings import Settings
from expkit.errors import ExpkitError, RunError, UsageError
from expkit.runs.directory import RunDirectory
from expkit.runs.mirror_places import Index, Places, owner_of
from expkit.storage import atomic

_RETRIES = 3


class MirroredFolder(abc.ABC):
    """The copy of `run` below `location`, which is a folder or an fsspec URL.

    Object stores cannot rename a folder. So an index file lists what is complete, and nothing that it lists is
    overwritten by a file of another checkpoint or export.

    Args:
        inputs: The settings and code that the command asks for. They tell copies of the same name apart.
    """

    _INDEX: str

    def __init__(self, location: str | Path, run: RunDirectory, inputs: Settings | None = None) -> None:
        self._run, self._location, self._inputs = run, str(location).rstrip("/"), inputs
        self._incoming = run.incoming
        if isinstance(location, Path):
            original = run.path.resolve()
            for copy in (location.resolve() / run.path.name, location.resolve().joinpath(*run.path.parts[-2:])):
                if copy.is_relative_to(original) or original.is_relative_to(copy):
                    raise UsageError(f"Experiment.mirror: the copy {copy} and the run {original} must lie apart.")
        try:
            self._files, self._root = fsspec.url_to_fs(self._location, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise UsageError(f"Experiment.mirror: {error}. The extras s3 and gcs add those file systems.") from None

    @abc.abstractmethod
    def _record_file(self) -> Path:
        """The file that describes the folder. The index repeats it."""

    @abc.abstractmethod
    def _own_id(self) -> str | None: ...

    @abc.abstractmethod
    def _paths(self) -> Iterable[Path]:
        """Yields the files to copy."""

    @property
    def url(self) -> str:
        return f"{self._location}/{self._found[0]}"

    @functools.cached_property
    def _found(self) -> tuple[str, Index]:
        with self._reporting("read"):
            place, index = Places(self._files, self._root, self._run, self._INDEX, self._inputs).find(self._own_id())
        return place, index or {"record": None, "files": {}}

    @property
    def _index(self) -> Index:
        """The index as it is in the mirror now."""
        return self._found[1]

    def push(self) -> None:
        """Sends what has changed. A kill at any point leaves a copy that can be resumed."""
        with self._reporting("written"):
            for _ in range(_RETRIES):
                with contextlib.suppress(FileNotFoundError):  # A watcher has just replaced a file.
                    return self._push()
            return self._push()

    def _push(self) -> None:
        record, sent = atomic.read_json(self._record_file()), dict(self._index["files"])
        current = {path.relative_to(self._run.path).as_posix(): stamp(path) for path in sorted(self._paths())}
        changed = [name for name in current if sent.get(name) != current[name]]
        if replaced := {_unit(name) for name in changed if name in sent} - {None}:
            self._publish(record, {name: sent[name] for name in sent if _unit(name) not in replaced})
        elif not self._index["record"]:
            self._publish(None, {})  # Claims the folder, since another run of the same name may be starting.
        for name in changed:
            self._send(name, self._run.path / name)
        self._publish(record, current)
        for name in sent.keys() - current.keys():
            with contextlib.suppress(FileNotFoundError):
                self._files.rm_file(self._remote(name))
            with contextlib.suppress(OSError):
                self._files.rmdir(posixpath.dirname(self._remote(name)))

    def set_aside(self) -> None:
        """Moves the copy to a folder under its own set_aside/, before the run starts again."""
        if not (record := self._index["record"]):
            return
        with self._reporting("written"):
            names, folder = list(self._index["files"]), f"set_aside/{record.get('id') or uuid.uuid4().hex}"
            self._index["replaces"] = [*self._index.get("replaces", ()), record.get("id")]
            self._publish(None, {})
            for name in names:
                self._files.makedirs(posixpath.dirname(self._remote(f"{folder}/{name}")), exist_ok=True)
                with contextlib.suppress(FileNotFoundError):
                    self._files.cp_file(self._remote(name), self._remote(f"{folder}/{name}"))
                    self._files.rm_file(self._remote(name))

    def _download(self, names: Iterable[str]) -> None:
        """Fetches files into a hidden folder of the run directory."""
        self._discard_download()
        with self._reporting("read"):
            for name in names:
                target = self._incoming / name
                if not target.resolve().is_relative_to(self._incoming.resolve()):
                    raise RunError(f"{self.url}/{self._INDEX} is damaged: it lists {name}.")
                target.parent.mkdir(parents=True, exist_ok=True)
                self._files.get_file(self._remote(name), str(target))

    def _take_download(self) -> None:
        """Moves the fetched files into place, the record last. Logs that are being written stay as they are."""
        names = [path.relative_to(self._incoming).as_posix() for path in self._incoming.rglob("*") if path.is_file()]
        for name in sorted(names, key=lambda name: name == self._record_file().name):
            target = self._run.path / name
            if not (name.startswith("logs/") and target.exists() and name != "logs/train.log"):
                target.parent.mkdir(parents=True, exist_ok=True)
                (self._incoming / name).replace(target)
                if name != self._record_file().name:
                    self._index["files"][name] = stamp(target)
        self._discard_download()

    def _discard_download(self) -> None:
        shutil.rmtree(self._incoming, ignore_errors=True)

    def _publish(self, record: object, files: dict[str, list[int]]) -> None:
        index = {**self._index, "record": record, "files": files, "owner": owner_of(self._run.path, Path.cwd())}
        if self._inputs:
            index["inputs"] = self._inputs
        local = self._run.internal / self._INDEX
        atomic.write_text(local, json.dumps(index))
        self._send(self._INDEX, local)
        self._index.update(index)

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
        return f"{self._root}/{self._found[0]}/{name}"

    @contextlib.contextmanager
    def _reporting(self, verb: str) -> Iterator[None]:
        try:
            yield
        except ExpkitError:
            raise
        except Exception as error:  # Each file system has exceptions of its own.
            message = f"The mirror {self._location} could not be {verb}: {type(error).__name__}: {error}"
            raise RunError(message) from error


def visible_files(folder: Path) -> Iterator[Path]:
    """Yields the files below `folder`, without hidden ones such as locks and unfinished writes."""
    paths = (path for path in folder.rglob("*") if "/." not in f"/{path.relative_to(folder).as_posix()}")
    return (path for path in paths if path.is_file())


def stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _unit(name: str) -> str | None:
    """Names the folder that is only of use as a whole, if the file is in one."""
    parts = name.split("/")
    return (
        "/".join(parts[:2]) if parts[0] in ("checkpoints", "export", "former_best") else {"best": "best"}.get(parts[0])
    )
