"""Every lock between processes. All are `flock` locks, which the operating system frees when their holder dies."""

import contextlib
import errno
import fcntl
import logging
import os
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import psutil

from expkit.errors import UsageError
from expkit.runtime import signals

log = logging.getLogger(__name__)

# What `Lock.acquire` raises if it may not wait, or has waited for its `timeout`.
Busy = filelock.Timeout

_PAUSE_SECONDS = 0.1
_SILENT_SECONDS = 2.0
_ATTEMPTS = 20


class Lock(filelock.UnixFileLock):
    """An exclusive lock. `acquire` raises `UsageError` on a file system without `flock`."""

    def acquire(self, timeout: float | None = None, *arguments: Any, **options: Any) -> Any:
        """Says for which process it waits, if that takes more than a moment."""
        path, is_endless = Path(self.lock_file), timeout is None or timeout < 0
        try:
            if options.get("blocking") is False or not (is_endless or (timeout or 0) > _SILENT_SECONDS):
                held = super().acquire(timeout, *arguments, **options)
            else:
                try:
                    held = super().acquire(_SILENT_SECONDS, *arguments, **options)
                except Busy:
                    log.warning("Waiting for %s, which holds %s.", holder(path), path)
                    held = super().acquire(
                        -1 if is_endless else (timeout or 0) - _SILENT_SECONDS, *arguments, **options
                    )
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            raise UsageError(
                f"The file system of {Path(self.lock_file).parent} does not support flock ({error.strerror}), so two "
                "processes could write there at once. Use a folder on another one, and Experiment.mirror for a copy "
                "of the run on this one. Lustre supports flock with the mount option of that name."
            ) from None
        _sign(path)
        return held


def holder(path: Path) -> str:
    """Names the process that last took the lock, with its host."""
    with contextlib.suppress(OSError):
        if name := path.read_text(errors="replace").strip():
            return name
    return "another process"


def _sign(path: Path) -> None:
    with contextlib.suppress(OSError):  # A full disk must not keep anyone from locking.
        path.write_text(f"process {os.getpid()} on {socket.gethostname()}\n")


def _heirs(path: Path) -> str:
    """Names the other processes that have the file open. Of another machine's, only their parent is known."""
    name = os.path.realpath(path)
    others = (own for own in psutil.process_iter(["open_files"]) if own.pid != os.getpid())
    pids = [str(own.pid) for own in others if any(file.path == name for file in own.info["open_files"] or ())]
    return f"process {', '.join(pids)} on {socket.gethostname()}" if pids else f"the children of {holder(path)}"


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
def inherited(path: Path, on_wait: Callable[[str], object]) -> Iterator[None]:
    """Holds an exclusive lock together with every child that is forked within the block.

    If this process is killed, the lock stays held until the last of those children has ended. Leaving the block frees
    it for all of them.

    Args:
        on_wait: Is told who has the lock, if it is taken. The wait then has no limit, but a signal to stop ends it.
    """
    with path.open("a") as file:
        if not _try_exclusive(file.fileno()):
            on_wait(_heirs(path))
            while not _try_exclusive(file.fileno()):
                signals.check()
                time.sleep(_PAUSE_SECONDS)
        _sign(path)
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
