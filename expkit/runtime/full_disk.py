"""Recognises a full disk behind an error, whichever library has met it, and names the disk."""

import errno
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from expkit.errors import RunError

_WORDS = re.compile(f"{os.strerror(errno.ENOSPC)}|{os.strerror(errno.EDQUOT)}|database or disk is full")
_PATH = re.compile(r"(?<![\w.:/])/[^\s'\";:]+")
_NEARLY_NOTHING = 2**16


class DiskFull(RunError):
    """Its message is one line, which begins with `START`."""

    START = "No space is left on the disk "

    @classmethod
    def at(cls, path: Path) -> "DiskFull":
        path = Path(os.path.realpath(path))
        mount = next(folder for folder in (path, *path.parents) if os.path.ismount(folder))
        return cls(
            f"{cls.START}{mount}, or in your quota there, for {path}. What was saved is intact: free some space, "
            "and run the same command to carry on."
        )


def behind(error: BaseException, folders: Sequence[Path] = ()) -> DiskFull | None:
    """Returns the error to show instead, if a full disk caused this one.

    Args:
        folders: Where the process writes. A failed write names no file, so the fullest disk is taken then.
    """
    for cause in _chain(error):
        if isinstance(cause, DiskFull):
            return cause
        if words := _WORDS.search(text := str(cause)):
            line = text[: words.start()].rpartition("\n")[2] + text[words.start() :].partition("\n")[0]
            file = getattr(cause, "filename", None)
            named = [os.fsdecode(file)] if isinstance(file, str | bytes | Path) else _PATH.findall(line)
            usual = [*folders, Path.cwd(), Path(tempfile.tempdir or "/tmp")]
            return DiskFull.at(min(list(map(Path, named)) or usual, key=_free_bytes))
    return None


def require_space(folder: Path, size: int) -> None:
    """Raises `OSError` if `size` bytes do not fit. It spares the user what TensorFlow prints when its write fails."""
    # The free space is only a hint, so the disk is asked. macOS has no way to, and there the write itself fails.
    if _free_bytes(folder) < size + _NEARLY_NOTHING and hasattr(os, "posix_fallocate"):
        with tempfile.TemporaryFile(dir=folder) as probe:
            os.posix_fallocate(probe.fileno(), 0, size)


def is_full(path: Path) -> bool:
    return _free_bytes(path) < _NEARLY_NOTHING


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _free_bytes(path: Path) -> float:
    path = path.absolute()
    usage = shutil.disk_usage(next(own for own in (path, *path.parents) if os.path.exists(own)))  # noqa: PTH110
    return usage.free if usage.total else math.inf  # Some mounts of object stores report no size.
