"""Every lock between processes. All are `flock` locks, which the operating system frees when their holder dies."""

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from expkit.errors import UsageError
from expkit.runtime import signals

# What `Lock.acquire` raises if it may not wait, or has waited for its `timeout`.
Busy = filelock.Timeout

_PAUSE_SECONDS = 0.1
_ATTEMPTS = 20


class Lock(filelock.UnixFileLock):
    """An exclusive lock. `acquire` raises `UsageError` on a file system without `flock`."""

    def acquire(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().acquire(*arguments, **options)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            raise UsageError(
                f"The file system of {Path(self.lock_file).parent} does not support flock ({error.strerror}), so two "
                "processes could write there at once. Use a folder on another one, and Experiment.mirror for a copy "
                "of the run on this one. Lustre supports flock with the mount option of that name."
            ) from None


def lock(path: Path) -> Lock:
    """Returns the lock of the file `path`. Acquiring it creates the file and its folder."""
    # Where `flock` is missing, filelock would use a marker file, which outlives a killed process.
    return Lock(path, fallback_to_soft=False)


def is_held(path: Path) -> bool:
    """Whether `lock(path)` or `inherited(path)` has a holder. It needs no write permission, and creates no file.

    A lock whose state cannot be found out counts as held.
    """
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # Shared, so that two callers do not block each other.
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:
        return True
    return False


@contextlib.contextmanager
def inherited(path: Path, on_wait: Callable[[], object]) -> Iterator[None]:
    """Holds an exclusive lock together with every child that is forked within the block.

    If this process is killed, the lock stays held until the last of those children has ended. Leaving the block frees
    it for all of them.

    Args:
        on_wait: Is called once if the lock is taken. The wait then has no limit, but a signal to stop ends it.
    """
    with path.open("a") as file:
        if not _try_exclusive(file.fileno()):
            on_wait()
            while not _try_exclusive(file.fileno()):
                signals.check()
                time.sleep(_PAUSE_SECONDS)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)


def open_shared(path: Path, mode: int = 0o666) -> int:
    """Opens or creates a file for reading and writing, and returns a descriptor that holds a shared lock on it.

    Until the descriptor is closed, here and in every forked child, `unless_shared` refuses the file.
    """
    for _ in range(_ATTEMPTS):
        # A holder of `unless_shared` may delete the file or its folder at any moment before the lock is granted.
        with contextlib.suppress(FileNotFoundError, FileExistsError), contextlib.ExitStack() as stack:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, mode))
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                stack.pop_all()
                return descriptor
    raise OSError(errno.ENOENT, "The file cannot be created", str(path))


@contextlib.contextmanager
def unless_shared(path: Path) -> Iterator[None]:
    """Makes `open_shared` wait, so that the block may delete the file. Raises `Busy` if the file is open that way."""
    with path.open("a") as file:
        if not (_try_exclusive(file.fileno()) and os.path.samestat(os.fstat(file.fileno()), path.stat())):
            raise Busy(str(path))
        yield


def _try_exclusive(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
