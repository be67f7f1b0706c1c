"""All that expkit keeps in the user's cache folder, under one budget. The folder may be deleted at any time.

An entry is a file or a folder `<kind>/<hash of its key>`. Its modification time says when it was last used, and a
shared lock says that it is in use. So eviction needs no list of kinds, and covers whatever any version has written.
"""

import contextlib
import hashlib
import logging
import math
import os
import re
import shutil
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import xxhash

from expkit.errors import UsageError
from expkit.storage import atomic, locks

log = logging.getLogger(__name__)

ADVICE = "Set XDG_CACHE_HOME to a writable folder with enough space."

_BUDGET_VARIABLE, _DEFAULT_GIB = "EXPKIT_CACHE_GIB", 50
# Small entries, such as the file index, are slow to rebuild. Large ones cannot take this part of the budget.
_SMALL_SHARE = 0.05
# Nothing with another name is ever deleted, since a kind's folder may be a link to one that holds the user's own files.
_ENTRY_NAME = re.compile(r"\.*([0-9a-f]{16}){1,2}(\.(bin|json|npy|lock))?(\.[0-9a-f]{8}\.draft|\.previous)*")
_IN_USE, _LOCK, _ALLOWANCE = ".in-use", "lock", "allowance"
_CHECK_BYTES = 8
_PATIENCE_SECONDS = 30

_reported: set[str] = set()


def root() -> Path:
    try:
        return Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "expkit")
    except RuntimeError:  # There is no home directory. Every access to this path fails, as for an unwritable cache.
        return Path(os.devnull, "expkit")


def read(kind: str, key: object) -> bytes | None:
    """Returns what `write` stored under a key with the same `repr`, or None if that is absent or damaged."""
    path = _path(kind, key)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    _touch(path)
    content = stored[_CHECK_BYTES:]
    return content if xxhash.xxh3_64_digest(content) == stored[:_CHECK_BYTES] else None


def write(kind: str, key: object, content: bytes) -> None:
    """Stores a small entry if the cache can be written. Of several processes that write at once, the last one wins."""
    try:
        atomic.write_bytes(_path(kind, key), xxhash.xxh3_64_digest(content) + content)
    except OSError as error:
        _report_once(logging.INFO, "The data will be scanned at every start (%s). %s", error, ADVICE)
    else:
        _count(_CHECK_BYTES + len(content))


class Folder:
    """An entry of many files, which no process evicts while this object lives. It may outgrow the budget meanwhile.

    Attributes:
        path: The folder. It does not exist if the cache cannot be written.
    """

    def __init__(self, kind: str, key: object) -> None:
        self.path = _path(kind, key)
        with contextlib.suppress(OSError):  # A read-only cache can still be read.
            _hold(self, self.path, locks.open_shared(self.path / _IN_USE))

    @contextlib.contextmanager
    def claim(self, name: str, wait: bool = True) -> Iterator[bool]:
        """Yields whether this process may compute the part `name`, which it may not while another one does."""
        with contextlib.ExitStack() as stack:
            is_free = True
            try:
                stack.enter_context(locks.lock(self.path / "locks" / name).acquire(blocking=wait))
            except locks.Busy:
                is_free = False
            except (OSError, UsageError):  # Without a lock, work may be done twice, and no more.
                pass
            yield is_free

    @contextlib.contextmanager
    def staged(self, name: str | Path) -> Iterator[Path]:
        """Adds a file or folder as `atomic.staged` does, and evicts other entries to make up for it."""
        with atomic.staged(self.path / name) as draft:
            yield draft
            size = _measure(draft).size
        if not _count(size):
            message = "The cache is over its budget, so %s may be deleted after this run. To keep it, raise %s."
            _report_once(logging.WARNING, message, self.path, _BUDGET_VARIABLE)


class SparseFile:
    """An entry that is filled in place, and that no process evicts while this object lives.

    It never outgrows the budget. Raises `OSError` if the cache cannot be written.

    Args:
        wanted: The bytes to reserve.
        limit: The bytes that all entries of this kind may take. It raises the default budget if it exceeds that.

    Attributes:
        descriptor: Is open for reading and writing.
        size: The bytes that there was room for.
    """

    def __init__(self, kind: str, key: object, wanted: int, limit: int) -> None:
        path, budget = _path(kind, key), _budget(limit)
        self.descriptor = locks.open_shared(path, 0o600)
        _hold(self, path, self.descriptor)
        with locks.lock(root() / _LOCK).acquire(timeout=_PATIENCE_SECONDS):
            others = [entry for entry in _entries(kind) if entry.path != path]
            self.size = _make_room(wanted, others, limit, 0)
            if self.size > os.fstat(self.descriptor).st_size:
                budget = _within_disk(budget, entries := _entries())
                others = [entry for entry in entries if entry.path != path]
                self.size = _make_room(self.size, others, budget, budget * _SMALL_SHARE)
                (root() / _ALLOWANCE).unlink(missing_ok=True)
            os.ftruncate(self.descriptor, self.size)


class _Entry(NamedTuple):
    """`size` includes what a sparse file has reserved, and `on_disk` does not."""

    last_use: int
    path: Path
    size: int
    on_disk: int


def _path(kind: str, key: object) -> Path:
    return root() / kind / hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def _touch(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def _hold(owner: object, path: Path, descriptor: int) -> None:
    """Keeps the entry's lock for as long as `owner` lives. Both ends of that time count as uses."""
    _touch(path)
    weakref.finalize(owner, os.close, descriptor)
    weakref.finalize(owner, _touch, path)


def _budget(least_default: int = 0) -> int:
    if not (text := os.getenv(_BUDGET_VARIABLE)):
        return max(_DEFAULT_GIB * 2**30, least_default)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 2**30)
    # No error, since callers would take one for a fault of their files. No default, since more may have been meant.
    message = "%s is %r, which is no number of GiB such as 50 or 0.5. Only the disk's free space limits the cache."
    _report_once(logging.WARNING, message, _BUDGET_VARIABLE, text)
    return sys.maxsize


def _within_disk(budget: int, entries: list[_Entry]) -> int:
    """Leaves half of the space that the cache could take, since checkpoints may need the same disk."""
    return min(budget, (shutil.disk_usage(root()).free + sum(entry.on_disk for entry in entries)) // 2)


def _count(added: int) -> bool:
    """Counts new bytes, and evicts if they exceed the budget. Returns False if it found too much in use for that.

    Measuring the cache reads every folder. So a file says how many bytes may be added before the next measurement.
    """
    budget, file = _budget(), root() / _ALLOWANCE
    # Without locks nothing is known to be idle, and so nothing is evicted.
    with contextlib.suppress(OSError, UsageError), locks.lock(root() / _LOCK).acquire(timeout=_PATIENCE_SECONDS):
        allowance, fits = -1, True
        with contextlib.suppress(OSError, ValueError):
            earlier_budget, left = map(int, file.read_text().split())
            allowance = left - added if earlier_budget == budget else -1
        if allowance < 0:
            limit = _within_disk(budget, entries := _entries())
            total = _evict(entries, limit, limit * _SMALL_SHARE)
            # At least a hundredth, or a full cache would be measured at every write. At most a tenth, as disks fill.
            allowance, fits = max(total // 100, min(limit - total, limit // 10)), total <= limit
        file.write_text(f"{budget} {allowance}")
        return fits
    return True


def _make_room(wanted: int, entries: list[_Entry], limit: int, spared: float) -> int:
    """Returns how many of the `wanted` bytes fit into `limit` beside those of `entries` that must stay."""
    return max(0, min(wanted, limit - _evict(entries, max(0, limit - wanted), spared)))


def _evict(entries: list[_Entry], limit: int, spared: float) -> int:
    """Deletes idle entries, the least recently used first, until all fit into `limit`. Returns the bytes that remain.

    Args:
        spared: The most recently used entries that fit into this many bytes stay in any case.
    """
    total, candidates = sum(entry.size for entry in entries), []
    for entry in sorted(entries, reverse=True):
        if 0 < entry.size <= spared:
            spared -= entry.size
        else:
            candidates.append(entry)
    for entry in reversed(candidates):
        if total <= limit:
            break
        with contextlib.suppress(OSError):  # It is in use, or belongs to another user.
            with locks.unless_shared(entry.path / _IN_USE if entry.path.is_dir() else entry.path):
                atomic.remove(entry.path)
            total -= entry.size
    return total


def _entries(kind: str = "*") -> list[_Entry]:
    found = []
    for path in root().glob(f"{kind}/*"):
        with contextlib.suppress(OSError):  # It has just been deleted or renamed.
            if _ENTRY_NAME.fullmatch(path.name) and not path.is_symlink():
                found.append(_measure(path))
    return found


def _measure(path: Path) -> _Entry:
    own = path.stat()
    files = [] if path.is_dir() else [own]
    for folder, _, names in os.walk(path):
        for name in names:
            with contextlib.suppress(OSError):
                files.append(os.lstat(f"{folder}/{name}"))
    size, on_disk = sum(file.st_size for file in files), sum(512 * file.st_blocks for file in files)
    return _Entry(own.st_mtime_ns, path, size, on_disk)


def _report_once(level: int, message: str, *arguments: object) -> None:
    if message not in _reported:
        _reported.add(message)
        log.log(level, message, *arguments)
