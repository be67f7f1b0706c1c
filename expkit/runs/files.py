"""The files and parent runs that an experiment reads besides its data sets, as inputs that hold their contents.

An entry's `place` says how to find it again after a move: from a setting that names a path, from one of the user's
modules, or from the working directory.
"""

import functools
import hashlib
import logging
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from expkit.config import reads, settings
from expkit.config.reads import CONTENT, NAMES, RESULTS, Read, Target
from expkit.config.settings import Change, Place, Setting, Settings
from expkit.config.spec import Spec
from expkit.config.types import absolute, output_around
from expkit.errors import ExpkitError, UsageError
from expkit.parameters import Role
from expkit.runs import checkpoints, code_inputs, origin, outputs
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.runs.results import Results
from expkit.storage import atomic, file_index

log = logging.getLogger(__name__)

_EDITED = "edited while it was in use"


class Files:
    """Hashes each file once, when it is first asked for.

    Args:
        digests: The hashes that are known, which several configs may share while no file changes.

    Attributes:
        doubts: A sentence about each recalled file that is gone.
    """

    def __init__(self, spec: Spec, digests: dict[Target, str | None] | None = None) -> None:
        self._spec, self._recording = spec, reads.current()
        self._recalled: Settings = {}
        self._digests = {} if digests is None else digests
        self.doubts: list[str] = []
        self._recording.data.update(path for key, _, path in self._named() if origin.is_dataset_setting(key))

    def recall(self, stored: Settings | None) -> Settings:
        """Returns the files among `stored` as they are now, and counts them among `inputs` from now on.

        What is gone keeps its stored entry, unless its setting has come to name something else.
        """
        found = {}
        for key, entry in (stored or {}).items():
            if "place" not in entry:
                continue
            path, is_known = self._find(entry["place"]), entry["value"] != origin.NOT_COMPARED
            if path and is_known and (digest := self._digest(Target(path, entry["place"]["part"]))):
                found[key] = entry.copy()
                found[key]["value"] = digest
                found[key].pop("accepted", None)
            elif self._is_still_named(entry["place"], stored or {}):
                found[key] = entry
                doubt = f"The {key} cannot be compared, since {path or 'its file'} cannot be read any more."
                self.doubts += [doubt] if is_known and doubt not in self.doubts else []
        self._recalled = found | self._recalled
        return found

    def warn_of_changes(self, trained: Settings) -> list[Change]:
        """Returns the files and packages that differ from those behind some weights. A run keeps no copy of them."""
        if changes := self._changes(trained):
            log.warning("%s", _may_differ(changes))
        return changes

    def require_unchanged(self, trained: Settings) -> None:
        """Refuses what `warn_of_changes` lists, since the outputs could differ from those that were scored."""
        if changes := self._changes(trained):
            raise UsageError(f"{_may_differ(changes)}\nPut them back, or add --allow_changes to go on all the same.")

    def _changes(self, trained: Settings) -> list[Change]:
        packages = {code_inputs.TRAINING + name for name in self._spec.code.packages}
        now = origin.of_config(self._spec) | self.recall(trained)
        files = {key for key, entry in origin.files_of(now).items() if not origin.is_parent(entry)}
        return [change for change in origin.differences(trained, now) if change.key in files | packages]

    def inputs(self) -> Settings:
        """Returns what was recalled, what the user's code has read so far, and what the settings name."""
        found = dict(self._recalled)
        for target, read in list(self._recording.reads.items()):
            place = self._place(target, read)
            role = self._role(read, place)
            if role > Role.OPERATING and not (self._is_covered(target, place) or self._is_own_run(target.path)):
                key = origin.file_key(place)
                if key in found:
                    found[key] = origin.file_entry(found[key]["value"], max(role, settings.role_of(found[key])), place)
                elif digest := self._digest(target, read):
                    found[key] = origin.file_entry(digest, role, place)
        found = {key: self._unless_written(entry) for key, entry in found.items()}
        described = {(entry["place"].get("setting"), entry["place"].get("index")) for entry in found.values()}
        for key, index, path in self._named():
            is_run = RunDirectory(path).exists()
            part = (RESULTS if self._spec.is_job else "latest") if is_run else CONTENT
            place = Place(setting=key, index=index, path=".", part=part)
            # A job's output counts by its content even as a data set, since it is what a stage has of its parent.
            counts = self.counts(key) or (self._role_of(key) > Role.OPERATING and output_around(path))
            if counts and not (part == "latest" and (key, index) in described):
                is_input = not self._is_own_run(path) if is_run else self._is_hashed_whole(path)
                digest = self._digest(Target(path, place["part"])) if is_input else None
                entry = origin.file_entry(digest or origin.NOT_COMPARED, self._role_of(key), place)
                found.setdefault(origin.file_key(place), entry)
        if not self._recording.is_complete:
            found[origin.TOO_MANY_FILES] = Setting(value=origin.NOT_COMPARED, role="training", default=True)
        return found

    def parents(self) -> set[Path]:
        """Returns the directories of the runs whose weights have been loaded so far, or that a setting names."""
        loaded = {target.path for target in list(self._recording.reads) if target.part not in (CONTENT, NAMES)}
        return loaded | {run.path for _, _, path in self._named() if (run := RunDirectory.around(path))}

    def _named(self) -> Iterator[tuple[str, int, Path]]:
        return ((key, index, path) for key, paths in self._spec.paths.items() for index, path in enumerate(paths))

    def _role_of(self, key: str) -> Role:
        return settings.role_of(self._spec.settings[key])

    def counts(self, key: str) -> bool:
        """Whether the files that a setting names are inputs. Those of a data set are covered by its fingerprint."""
        return self._role_of(key) > Role.OPERATING and not origin.is_dataset_setting(key)

    def _is_hashed_whole(self, path: Path) -> bool:
        """False for an output, and for a folder around the project, of which only the opened files count."""
        return path not in self._recording.written and not Path.cwd().is_relative_to(path)

    def _is_own_run(self, path: Path) -> bool:
        """True within the run that this command trains, whose files an action may read."""
        run = next((own for own in map(RunDirectory, [path, *path.parents]) if own.exists()), None)
        return bool(run and run.record in self._recording.written)

    def _is_covered(self, target: Target, place: Place) -> bool:
        """True if the entry of its setting stands for it, or if it lists a folder that other files come and go in."""
        if target.part == NAMES and not self._is_hashed_whole(target.path):
            return True
        if "setting" not in place or target.part not in (CONTENT, NAMES):
            return False
        named = self._spec.paths[place["setting"]][place["index"]]
        is_visible = not any(part.startswith(".") for part in Path(place["path"]).parts)
        return target.path != named and is_visible and self._is_hashed_whole(named) and not _is_in_a_run(target.path)

    def _role(self, read: Read, place: Place) -> Role:
        if "setting" in place:
            return self._role_of(place["setting"]) if self.counts(place["setting"]) else Role.OPERATING
        roles = list(read.roles.items())
        return max(Role.EVALUATION if module in self._evaluation_modules else role for module, role in roles)

    @functools.cached_property
    def _evaluation_modules(self) -> set[str]:
        """The user's modules that only evaluation needs. That goes for what they read as they are imported too."""
        code = code_inputs.of(self._spec)
        return {name for name in self._spec.code.files if code_inputs.TRAINING + name not in code}

    def _unless_written(self, entry: Setting) -> Setting:
        # A run that lies inside its parent's directory writes there, and leaves the parent's weights as they are.
        if origin.is_parent(entry) or self._find(entry["place"]) not in self._recording.written:
            return entry
        return origin.file_entry(origin.NOT_COMPARED, settings.role_of(entry), entry["place"])

    def _place(self, target: Target, read: Read) -> Place:
        path, part = target
        named = [(key, index, own) for key, index, own in self._named() if path.is_relative_to(own)]
        # What lies beside a job's output is found from there too, since another run may come to supply that output.
        named = named or [
            one for one in self._named() if (out := output_around(one[2])) and path.is_relative_to(out.parent)
        ]
        # A data set's folder may hold other files too, such as a vocabulary. Its fingerprint does not cover those.
        named = [(key, index, own) for key, index, own in named if not origin.is_dataset_setting(key)]
        named = [
            (key, index, own) for key, index, own in named if self.counts(key) or not Path.cwd().is_relative_to(own)
        ]
        if named:
            key, index, own = max(named, key=lambda one: (len(one[2].parts), self._role_of(one[0])))
            return Place(setting=key, index=index, path=os.path.relpath(path, own), part=part)
        relative = os.path.relpath(path)
        # `expkit.load` does not tell whether it was given a relative path, but the text that names it does.
        if read.is_relative or (relative.startswith("..") and f"'{relative}" in self._written_text):
            return Place(path=relative, part=part)
        is_in_project = path.is_relative_to(Path.cwd())
        # An absolute path that is written out does not follow a copy of the project.
        if f"'{Path.cwd() if is_in_project else path.parent}" not in self._written_text:
            for name, file in self._spec.code.files.items():
                if name in read.roles and path.is_relative_to(file.path.parent):
                    return Place(module=name, path=str(path.relative_to(file.path.parent)), part=part)
            if is_in_project:
                return Place(path=relative, part=part)
        return Place(path=str(path), part=part)

    @functools.cached_property
    def _written_text(self) -> str:
        """The user's code and the settings other than paths, with single quotes throughout."""
        texts = [file.content.decode(errors="replace") for file in self._spec.code.files.values()]
        texts += [setting["value"] for setting in self._spec.settings.values() if not setting.get("is_path")]
        return "\n".join(texts).replace('"', "'")

    def _find(self, place: Place) -> Path | None:
        """Returns None if the config no longer has the setting or module that led there."""
        if "setting" in place:
            paths = self._spec.paths.get(place["setting"], [])
            return absolute(paths[place["index"]] / place["path"]) if place["index"] < len(paths) else None
        if "module" in place:
            file = self._spec.code.files.get(place["module"])
            return file.path.parent / place["path"] if file else None
        return Path(os.path.normpath(Path.cwd() / place["path"]))

    def _is_still_named(self, place: Place, stored: Settings) -> bool:
        if "setting" not in place:
            return self._find(place) is not None
        old, new = (side.get(place["setting"]) for side in (stored, self._spec.settings))
        return bool(old and new and origin.without_folders(old["value"]) == origin.without_folders(new["value"]))

    def _digest(self, target: Target, read: Read | None = None) -> str | None:
        """Returns None if there is nothing to read."""
        if not self._digests.get(target):
            try:
                is_edited = read and read.stamp and reads.stamp(read.file) not in (read.stamp, None)
                self._digests[target] = _EDITED if is_edited else _digest(target, read.file if read else None)
            except (OSError, ExpkitError):
                return None
        return self._digests[target]


def _may_differ(changes: list[Change]) -> str:
    listed = "".join(f"\n  {change}" for change in changes)
    return f"The model may differ from the one that was trained, since these have changed:{listed}"


def digest_of(path: Path, part: str = CONTENT) -> str:
    """Returns a hash of a file or folder that exists."""
    try:
        return _digest(Target(path, part), None)
    except FileNotFoundError:
        return "empty"


def named_in_command(words: Iterable[str]) -> Settings:
    """Returns an entry for each of these paths, unless it is around the project or belongs to the system."""
    found = {}
    for word in words:
        path = absolute(word)
        is_general = Path.cwd().is_relative_to(path) or path == Path(tempfile.gettempdir())
        if (path.is_file() or path.is_dir()) and not (is_general or reads.belongs_to_a_library(path)):
            place = Place(path=os.path.normpath(word), part=RESULTS if RunDirectory(path).exists() else CONTENT)
            digest = digest_of(path, place["part"])
            found[origin.file_key(place)] = Setting(value=digest, role="training", default=False, place=place)
    return found


def _digest(target: Target, checkpoint: Path | None) -> str:
    path, part = target
    if part == NAMES:
        return outputs.hash_of(sorted(entry.name for entry in path.iterdir() if is_authored(entry.name)))
    if part == RESULTS:
        return _of_results(RunDirectory(path))
    if path == output_around(path) and path.is_dir():
        return outputs.digest(path, Record.read(RunDirectory(path.parent)).output)
    if part != CONTENT:
        return _of_weights(checkpoint or checkpoints.find(RunDirectory(path), part))
    return _of_folder(path) if path.is_dir() else _of_file(path)


def _of_file(path: Path) -> str:
    if not path.is_file():  # Reading a pipe would take what it holds.
        raise FileNotFoundError(path)
    return file_index.file_hash(path)


def _of_folder(root: Path) -> str:
    paths = []
    for folder, below, names in os.walk(root, followlinks=True):
        below[:] = [name for name in below if is_authored(name) and not RunDirectory(Path(folder, name)).exists()]
        files = (Path(folder, name) for name in names if is_authored(name))
        paths += [file.relative_to(root).as_posix() for file in files if file.is_file()]
    if not paths:  # It is there to be written to.
        raise FileNotFoundError(root)
    return outputs.hash_of([sorted(paths), file_index.checksum(root, sorted(paths))])


def _of_results(run: RunDirectory) -> str:
    """Which run it is and how far it has got stand for its weights, which may be deleted."""
    record = Record.read(run)
    files = [run.metrics, run.best / "best.json", *(own.path(step) for own in Results.all(run) for step in own.steps())]
    contents = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files if file.exists()]
    return outputs.hash_of([record.id, record.status, record.step, record.training.changes, contents])


def _of_weights(folder: Path) -> str:
    """The same values make another model under other settings or code, so those count too."""
    inputs = (atomic.read_json(folder / checkpoints.MANIFEST).get("origin") or {}).get("inputs", {})
    made_by = [
        (key, entry["value"]) for key, entry in sorted(inputs.items()) if not (entry["default"] or entry.get("is_path"))
    ]
    return outputs.hash_of([made_by, [_of_file(file) for file in sorted(folder.glob("variables.*"))]])


def is_authored(name: str) -> bool:
    return not re.fullmatch(r"\..*|__pycache__", name)


def _is_in_a_run(path: Path) -> bool:
    return any(RunDirectory(folder).exists() for folder in path.parents)
