"""Copies a folder to and from a file system or object store, so that a kill at any point leaves a usable copy."""

import abc
import contextlib
import functools
import json
import logging
import os
import posixpath
import shlex
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from expkit import redaction
from expkit.config.settings import Settings
from expkit.errors import ExpkitError, RunError, UsageError
from expkit.runs import origin
from expkit.runs.directory import RunDirectory
from expkit.runs.mirror_claim import Claim, Lease
from expkit.runs.mirror_places import DataReader, Index, Places, id_of, owner_of
from expkit.runs.set_aside import hidden_name
from expkit.storage import atomic

log = logging.getLogger(__name__)

_RETRIES = 3


class MirroredFolder(abc.ABC):
    """The copy of `run` below `location`, which is a folder or an fsspec URL.

    Object stores cannot rename a folder. So an index file lists what is complete, and nothing that it lists is
    overwritten by a file of another checkpoint or export. The first write makes a `Claim`, and each write checks it.

    Args:
        inputs: The training settings and code that the command asks for. They tell copies of the same name apart.
        data: Reads the command's data, for the same purpose. It is called only if nothing proves whose a copy is.
        sweep: The index of the sweep's copy, if the run is a trial.
        lease: Says which copy it is, on a host that works for another machine's command.
    """

    _INDEX: str

    def __init__(
        self,
        location: str | Path,
        run: RunDirectory,
        inputs: Settings | None = None,
        data: DataReader | None = None,
        sweep: Index | None = None,
        lease: Lease | None = None,
    ) -> None:
        self._run, self._location, self._inputs, self._sweep = run, str(location).rstrip("/"), inputs, sweep
        self._claim: Claim | None = None
        self._lease = lease or Lease.given(run)
        self._incoming = run.incoming
        if isinstance(location, Path):
            original = run.path.resolve()
            for copy in (location.resolve() / run.path.name, location.resolve().joinpath(*run.path.parts[-2:])):
                if copy.is_relative_to(original) or original.is_relative_to(copy):
                    raise UsageError(f"Experiment.mirror: the copy {copy} and the run {original} must lie apart.")
        import fsspec  # Late, since most runs have no mirror.

        try:
            self._files, root = fsspec.url_to_fs(self._location, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            reason = self._without_secrets(str(error))
            raise UsageError(f"Experiment.mirror: {reason}. The extras s3 and gcs add those file systems.") from None
        except Exception as error:  # Some file systems connect at once.
            raise self._failure("read", error) from None
        # A file system that has no use for a signature would make it part of each file's name.
        has_signature = redaction.secret_parts(f"url://{root}")
        self._root = root.partition("?")[0].rstrip("/") if has_signature else root
        self._folder = Path(self._root) if "file" in self._files.protocol else None
        self._places = Places(self._files, self._root, run, self._INDEX, inputs, data, sweep)

    @abc.abstractmethod
    def _record_file(self) -> Path:
        """The file that describes the folder. The index repeats it."""

    @abc.abstractmethod
    def _own_id(self) -> str | None: ...

    @abc.abstractmethod
    def _paths(self) -> Iterable[Path]:
        """Yields the files to copy."""

    def _is_departure(self) -> bool:
        """Whether the command makes something else of what the copy holds."""
        changes = self._places.changes(self._index)
        return any(origin.without_folders(one.old or "") != origin.without_folders(one.new or "") for one in changes)

    @property
    def url(self) -> str:
        """The place of the copy, for messages."""
        location = redaction.redact(self._location)
        return f"{location.partition('?')[0] if location != self._location else location}/{self.place}"

    @property
    def place(self) -> str:
        """The copy's path below the mirror's location, or '' if it has none yet."""
        return self._found[0]

    @functools.cached_property
    def _found(self) -> tuple[str, Index]:
        """The folder of the copy and its index. A new copy has no folder until it is claimed."""
        with self._reporting("read"):
            if self._lease:
                return self._lease.place, self._places.index(self._lease.place) or self._new_copy()[1]
            if self._folder:
                _require_mounted(self._folder)
            return self._places.find(self._own_id()) or self._new_copy()

    def _new_copy(self) -> tuple[str, Index]:
        return "", {"record": None, "files": {}, "began": str(self._run.path), "owner": owner_of(self._run)}

    @property
    def _index(self) -> Index:
        """The index as it is in the mirror now."""
        return self._found[1]

    def _is_proven(self) -> bool:
        return bool(self._lease or (self.place and self._places.is_proven(self._index, self._own_id())))

    def _take_claim(self) -> None:
        """Makes this process the copy's only writer, unless another has written to it since it was read."""
        if self._claim:
            return
        place, index = self._found
        if self._lease:
            self._claim = Claim(self._files, self._claims, self._lease.claim)
            return
        if place:
            self._require_unchanged()
        else:
            self._found = self._places.free(), index
            if not self.place.endswith(self._run.path.name):
                log.warning(
                    "The mirror already has another %s, which stays as it is. This copy goes to %s.",
                    *(self._run.path.name, self.url),
                )
        self._claim = Claim(self._files, self._claims)
        # The earlier writer may have got one more push in, and any file that it changed has to be sent again.
        if place and (latest := self._places.index(place)) and latest.get("time") != index.get("time"):
            known = index["files"]
            index["files"] = {name: own if own == known.get(name) else [] for name, own in latest["files"].items()}

    @property
    def _claims(self) -> str:
        return self._remote(f".{self._INDEX}.claims")

    def _require_unchanged(self) -> None:
        latest = self._places.index(self.place)
        if latest and (latest.get("time"), latest["record"]) != (self._index.get("time"), self._index["record"]):
            raise UsageError(
                f"Another trainer is writing to the mirror {self.url}, from {_described(latest)}. Stop it, or choose "
                "another Experiment.mirror."
            )

    def _require_claim(self) -> None:
        assert self._claim
        if not self._claim.is_valid():
            raise RunError(
                f"Another trainer has taken over the mirror {self.url}, or the copy was deleted, so this one stops. "
                f"What it has saved is in {self._run}."
            )

    def push(self) -> None:
        """Sends what has changed. A kill at any point leaves a copy that can be resumed."""
        with self._reporting("written"):
            self._leave_foreign_copy()
            self._take_claim()
            for _ in range(_RETRIES):
                with contextlib.suppress(FileNotFoundError):  # A watcher has just replaced a file.
                    return self._push()
            return self._push()

    def _leave_foreign_copy(self) -> None:
        place, index = self._found
        if place and not self._claim and not self._is_proven() and self._is_departure():
            self._found = self._new_copy()  # The directory that began the copy may still need it as it is.
            self._index.update({key: index[key] for key in index.keys() & {"id", "is_restarted"}})

    def _stamps(self) -> dict[str, list[int]]:
        return {path.relative_to(self._run.path).as_posix(): stamp(path) for path in sorted(self._paths())}

    def _push(self) -> None:
        record, sent = atomic.read_json(self._record_file()), dict(self._index["files"])
        current = self._stamps()
        changed = [name for name in current if sent.get(name) != current[name]]
        if replaced := {_unit(name) for name in changed if name in sent} - {None}:
            self._publish(record, {name: sent[name] for name in sent if _unit(name) not in replaced})
        elif not self._index["record"]:
            self._publish(None, {})  # Claims the folder, since another run of the same name may be starting.
        for name in changed:
            self._send(name, self._run.path / name)
        self._publish(record, current)
        for name in sent.keys() - current.keys():
            self._delete(name)

    def set_aside(self) -> None:
        """Moves the copy to its own set_aside/ before the run starts again. One that may be another's is left alone."""
        if not self.place:
            return
        with self._reporting("written"):
            if not self._is_proven():
                self._found = self._new_copy()
            self._start_again()

    def _start_again(self, **marks: object) -> None:
        """Leaves an empty copy, which the next start prefers to any that is not proven."""
        self._take_claim()
        names, earlier = list(self._index["files"]), id_of(self._index)
        folder = f"set_aside/{earlier or uuid.uuid4().hex}"
        for name in names:
            try:
                self._files.info(self._remote(name))  # A local `cp_file` reports any error as a missing file.
            except FileNotFoundError:
                continue
            target = self._remote(f"{folder}/{hidden_name(name)}")
            self._files.makedirs(posixpath.dirname(target), exist_ok=True)
            self._require_claim()
            self._files.cp_file(self._remote(name), target)
        self._index.update(marks, replaces=[*self._index.get("replaces", ()), *filter(None, [earlier])])
        self._publish(None, {})
        for name in names:
            self._delete(name)

    def _delete(self, name: str) -> None:
        self._require_claim()
        with contextlib.suppress(FileNotFoundError):
            self._files.rm_file(self._remote(name))
        with contextlib.suppress(OSError):
            self._files.rmdir(posixpath.dirname(self._remote(name)))

    def _download(self, names: Iterable[str]) -> None:
        """Fetches files into a hidden folder of the run directory."""
        self._discard_download()
        with self._reporting("read"):
            for name in names:
                target = self._incoming / name
                if not target.resolve().is_relative_to(self._incoming.resolve()):
                    raise RunError(f"{self.url}/{self._INDEX} is damaged: it lists {name}.")
                target.parent.mkdir(parents=True, exist_ok=True)
                try:
                    self._files.get_file(self._remote(name), str(target))
                except FileNotFoundError:
                    self._require_unchanged()
                    raise
                if known := self._index["files"][name]:  # By its time, the next comparison knows the file again.
                    os.utime(target, ns=(known[1], known[1]))
            self._require_unchanged()  # Otherwise the files could stem from different steps.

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
        index = {**self._index, "record": record, "files": files, "time": time.time()}
        if not self._lease:
            index["owner"] = owner_of(self._run)
        if self._inputs:
            index["inputs"] = self._inputs
        if self._sweep:
            index["sweep"] = self._sweep.get("id")
        self._send(self._INDEX, self._remember(index))
        self._index.update(index)

    def _remember(self, index: Index) -> Path:
        """Keeps the index in the local directory too, and returns that file."""
        atomic.write_text(local := self._run.internal / self._INDEX, json.dumps(index))
        return local

    def _send(self, name: str, path: Path) -> None:
        target = self._remote(name)
        if self._lease and self._claim:
            if not self._claim.send(path, target):
                self._require_claim()
            return
        if getattr(self._files, "async_impl", False):
            self._require_claim()
            self._files.put_file(str(path), target)
            return
        # An object store shows an upload only once it is whole; a file system needs a rename for that.
        self._files.makedirs(posixpath.dirname(target), exist_ok=True)
        draft = f"{target}.{uuid.uuid4().hex[:8]}.draft"
        self._files.put_file(str(path), draft)
        try:
            self._require_claim()
        except RunError:
            self._files.rm_file(draft)
            raise
        self._files.mv(draft, target)

    def _remote(self, name: str) -> str:
        return f"{self._root}/{self.place}/{name}"

    @contextlib.contextmanager
    def _reporting(self, verb: str) -> Iterator[None]:
        try:
            yield
        except ExpkitError:
            raise
        except Exception as error:  # Each file system has exceptions of its own.
            raise self._failure(verb, error) from None  # Its text may have the URL's secret.

    def _failure(self, verb: str, error: Exception) -> RunError:
        message = f"The mirror {self._location} could not be {verb}: {type(error).__name__}: {error}"
        return RunError(self._without_secrets(message))

    def _without_secrets(self, text: str) -> str:
        """A library may quote the URL without its scheme, where a password is no longer recognised."""
        for part in redaction.secret_parts(self._location):
            text = text.replace(f":{part}@", f":{redaction.HIDDEN}@").replace(f"={part}", f"={redaction.HIDDEN}")
        return redaction.redact(text)


def _require_mounted(folder: Path) -> None:
    """Refuses a missing mirror whose disk may be absent. It would look empty, and the copy would stay on this disk.

    A missing folder is made if it lies beside other files, or up to two levels below the working directory.
    """
    if folder.exists():
        return
    levels, nearest = next((levels, above) for levels, above in enumerate(folder.parents, 1) if above.exists())
    if not nearest.is_dir():  # Writing reports that.
        return
    if nearest == Path.cwd():
        is_plausible = levels <= 2
    else:
        is_plausible = levels == 1 and (nearest.is_mount() or any(nearest.iterdir()))
    if not is_plausible:
        raise UsageError(
            f"The mirror {folder} does not exist, and {nearest} may be where a disk is not mounted. Mount it or, for a "
            f"new mirror, make the folder: mkdir -p {shlex.quote(str(folder))}"
        )


def _described(index: Index) -> str:
    return f"{index['owner']['path']} on {index['owner'].get('host', 'another host')}"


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
