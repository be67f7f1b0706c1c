"""Observes which files the user's code reads while a command runs, through Python's audit hook."""

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from expkit.config import code, packages
from expkit.parameters import Role

MOST_FILES = 1000
# The parts of a path that a `Target` can stand for. Any other part is the choice of a run's checkpoint.
CONTENT, NAMES, RESULTS = "content", "names", "results"

_EVENTS = frozenset({"open", "os.rename", "os.remove", "shutil.rmtree", "os.listdir", "os.scandir"})
_WRITES = os.O_WRONLY | os.O_RDWR
_SYSTEM = ("/proc", "/sys", "/dev/fd", "/etc", "/usr/share", "/usr/lib")
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "KERAS_HOME", "MPLCONFIGDIR")
# What these open is source code, also when the user's code calls them.
_SOURCE_READERS = ("importlib._bootstrap", "_frozen_importlib", "zipimport", "linecache", "inspect")
# The shipped components that read files of the user's choice.
_SHIPPED_READERS = "expkit.vision.pretrained"
_PIPELINE = "expkit.data.pipeline"
# The innermost of these callers, as "module:function", gives a read its role. Data has its own fingerprint.
_CALLERS = {
    "expkit.session.builder:build": Role.TRAINING,
    "expkit.session.sources": Role.OPERATING,
    _PIPELINE: Role.TRAINING,
    "expkit.data": Role.OPERATING,
    "tensorflow.python.data.ops.from_generator_op": Role.OPERATING,
    "expkit.evaluation": Role.EVALUATION,
    "expkit.actions": Role.EVALUATION,
    "expkit.training": Role.TRAINING,
    "expkit.jobs": Role.TRAINING,
    "expkit.modes": Role.TRAINING,
    "expkit.commands": Role.TRAINING,
}


class Target(NamedTuple):
    """A file's `CONTENT`, the `NAMES` in a folder, or a run's `RESULTS` or checkpoint. The path is absolute."""

    path: Path
    part: str = CONTENT


@dataclasses.dataclass
class Read:
    """The first read of a target.

    Attributes:
        file: The file or folder that was read. For a run it is the checkpoint's folder.
        stamp: What `stamp` returned for it then.
        is_relative: The code named it from the working directory.
        roles: The highest role in which each module has read it.
        is_code: It is a module that was run, which the user may edit from then on.
    """

    file: Path
    stamp: tuple[int, ...] | None
    is_relative: bool
    roles: dict[str, Role] = dataclasses.field(default_factory=dict)
    is_code: bool = False


@dataclasses.dataclass
class Recording:
    """What one command has read and written so far.

    Attributes:
        written: The files that any code has opened for writing, and all folders above them.
        data: The paths that the settings of data sets name.
        protected: While a job runs, the inputs that count as a whole. Neither they nor a file that it has read may
            be written.
        unobserved: The folders in which nothing counts.
        is_complete: False once there were more than `MOST_FILES` reads.
    """

    reads: dict[Target, Read] = dataclasses.field(default_factory=dict)
    written: set[Path] = dataclasses.field(default_factory=set)
    data: set[Path] = dataclasses.field(default_factory=set)
    protected: set[Path] | None = None
    unobserved: set[Path] = dataclasses.field(default_factory=set)
    is_complete: bool = True


# Not context variables, since replicas and input pipelines call the user's code from threads of their own.
_recordings: list[Recording] = []
_readers: set[str] = set()
_earlier_readers: set[str] = set()


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Makes a new recording the `current` one for the length of the block."""
    _install_hook()
    _earlier_readers.update(_readers)
    _readers.clear()
    _recordings.append(Recording())
    try:
        yield
    finally:
        _recordings.pop()


@contextlib.contextmanager
def protecting(inputs: Iterable[Path], unobserved: Iterable[Path]) -> Iterator[None]:
    """Has Python code within the block get a `PermissionError` where it would change an input."""
    own = current()
    own.protected, own.unobserved = set(inputs), set(unobserved)
    try:
        yield
    finally:
        own.protected = None


def note_input(target: Target, read: Read) -> None:
    """Records a read that the hook cannot see, such as another process's."""
    is_there = target.path.is_file() if target.part == CONTENT else target.path.is_dir()
    is_skipped = not current().unobserved.isdisjoint([target.path, *target.path.parents])
    is_skipped |= target.part != RESULTS and target.path in current().written
    if _recordings and is_there and not (is_skipped or belongs_to_a_library(target.path)):
        _note(target, read, "expkit", _role(list(_outwards(sys._getframe(1)))))


def unless_recording() -> contextlib.AbstractContextManager[None]:
    """Begins a recording if there is none, so that a module which reads a file as it is imported is always noticed."""
    return contextlib.nullcontext() if _recordings else recording()


def current() -> Recording:
    return _recordings[-1] if _recordings else Recording()


def must_import_again(module: str) -> bool:
    """True, once, for a module that read a file during an earlier recording. It may have kept what it read."""
    has_read = module in _earlier_readers
    _earlier_readers.discard(module)
    return has_read


def note_checkpoint(run: Path, choice: str, folder: Path) -> None:
    """Records that `choice` led to the checkpoint in `folder`, if it is `expkit.load` that asks."""
    frames = list(_outwards(sys._getframe(1)))
    if _recordings and "expkit.export.trained:load" in map(_name, frames):
        _note(Target(run, choice), Read(folder, stamp(folder), is_relative=False), "expkit", _role(frames))


def stamp(path: Path) -> tuple[int, ...] | None:
    """Returns numbers that an edit changes, or None if there is no such file."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ino


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_audit)  # Python cannot remove a hook, so this one idles between recordings.


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _recordings or event not in _EVENTS:  # In this order, since Python sets both to None as it exits.
        return
    is_write = event not in ("open", "os.listdir", "os.scandir") or (event == "open" and arguments[2] & _WRITES)
    name = arguments[1] if event == "os.rename" else arguments[0]
    if not isinstance(name, str | bytes | os.PathLike):  # A file descriptor.
        return
    if is_write and current().protected is not None and (event == "open" or arguments[-1] in (None, -1)):
        for changed in arguments[:2] if event == "os.rename" else [name]:
            _refuse_if_input(_absolute(changed))
    with contextlib.suppress(OSError, ValueError):  # The call itself reports a bad path.
        if is_write:
            if event in ("open", "os.rename"):
                note_write(_absolute(name))
        elif (frame := sys._getframe().f_back) and (module := _reader(frame)):
            target = Target(_absolute(name), CONTENT if event == "open" else NAMES)
            is_input = target.path.is_file() if event == "open" else target.path.is_dir()
            is_input &= target.path not in current().written and not _counts_otherwise(target.path)
            frames = list(_outwards(frame))
            if is_input and not (_is_an_example(target.path, frames) or belongs_to_a_library(target.path)):
                read = Read(target.path, stamp(target.path), is_relative=not Path(os.fsdecode(name)).is_absolute())
                _note(target, read, module, _role(frames))


def _refuse_if_input(path: Path) -> None:
    own, around = current(), [path, *path.parents]
    is_input = Target(path) in own.reads or not (own.protected or set()).isdisjoint(around)
    if is_input and own.unobserved.isdisjoint(around) and "__pycache__" not in path.parts:
        raise PermissionError(f"A job may not change its inputs, and {path} is one. See Job.ignored.")


def _counts_otherwise(path: Path) -> bool:
    own = current()
    return own.protected is not None and not (own.protected | own.unobserved).isdisjoint([path, *path.parents])


def _note(target: Target, read: Read, module: str, role: Role) -> None:
    own = current()
    if role is Role.OPERATING:
        return
    _readers.add(module)
    if target in own.reads or len(own.reads) < MOST_FILES:
        roles = own.reads.setdefault(target, read).roles
        roles[module] = max(role, roles.get(module, role))
    else:
        own.is_complete = False


def note_write(path: Path) -> None:
    if "__pycache__" not in path.parts:
        current().written.update([path, *path.parents])


def _absolute(name: Any) -> Path:
    return Path(os.path.abspath(os.fsdecode(name)))  # noqa: PTH100


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _name(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}"


def _reader(innermost: FrameType) -> str | None:
    """Returns the user's module that opens a file, itself or through a library. None if expkit or an import does."""
    for frame in _outwards(innermost):
        module, file = str(frame.f_globals.get("__name__")), frame.f_globals.get("__file__")
        if module.startswith(_SHIPPED_READERS):
            return module
        if module.partition(".")[0] == "expkit" or module.startswith(_SOURCE_READERS):
            return None
        if module == "__main__" or (isinstance(file, str) and not _is_installed(file)):
            return module
        if module.partition(".")[0] in packages.registering():
            return module
    return None


@functools.cache
def _is_installed(file: str) -> bool:
    return code.is_installed(Path(file))


def _caller(frames: list[FrameType]) -> str | None:
    return next((caller for name in map(_name, frames) for caller in _CALLERS if name.startswith(caller)), None)


def _role(frames: list[FrameType]) -> Role:
    return _CALLERS.get(_caller(frames) or "", Role.TRAINING)


def _is_an_example(path: Path, frames: list[FrameType]) -> bool:
    """True for a data set's file that the input pipeline reads. TensorFlow's own threads have no caller in Python."""
    return _caller(frames) in (None, _PIPELINE) and not current().data.isdisjoint([path, *path.parents])


def belongs_to_a_library(path: Path) -> bool:
    """True for installed files, the system's, and the caches and settings that libraries keep."""
    home = _absolute(os.path.expanduser("~"))  # noqa: PTH111
    hidden = [parent for parent in path.parents if parent.parent == home and parent.name.startswith(".")]
    folders: list[str | Path] = [*_SYSTEM, *filter(None, map(os.getenv, _CACHE_VARIABLES)), *hidden]
    # A project may itself lie in such a folder.
    return code.is_installed(path) or any(
        path.is_relative_to(folder) and not Path.cwd().is_relative_to(folder) for folder in folders
    )
