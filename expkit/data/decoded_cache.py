"""Keeps decoded examples on disk, where runs and trials share them.

A set of examples has one sparse file, with a fixed place for each. A record ends with a hash of its bytes that is
seeded with the hash of their source file. So a record that is absent, half written or outdated is simply a miss, and
writers need no lock: all of them write the same bytes to the same place.
"""

import contextlib
import fcntl
import hashlib
import logging
import os
import shutil
import threading
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import xxhash

from expkit.errors import UsageError
from expkit.storage import disk_cache, locks

log = logging.getLogger(__name__)

_CHECK_BYTES = 8


class DecodedCache:
    """Holds the first examples that fit. It is thread-safe, and touches the disk only once it is used.

    Args:
        key: All that decides the decoded values, except the contents of the files.
        lengths: The decoded bytes of each example.
        versions: A uint64 hash of each example's file.
        limit: The bytes that all caches together may take.
    """

    def __init__(self, key: str, lengths: np.ndarray, versions: np.ndarray, limit: int) -> None:
        self._offsets = np.concatenate([[0], np.cumsum(lengths.astype(np.int64) + _CHECK_BYTES)])
        self._name = hashlib.sha256(key.encode(errors="surrogateescape") + self._offsets.tobytes()).hexdigest()[:32]
        self._versions, self._limit = versions, limit
        self._lock, self._is_open, self._can_write = threading.Lock(), False, True
        self._file = self._count = 0

    def read(self, indices: Sequence[int], into: np.ndarray, rows: Iterable[int]) -> list[int]:
        """Fills these `rows` of the contiguous array `into` with the examples at `indices[row]`.

        Returns the rows whose examples were not there.
        """
        if not self._is_open:
            self._open()
        space, length, check = into.data.cast("B"), into[0].nbytes, bytearray(_CHECK_BYTES)
        missing = []
        for row in rows:
            index, place = indices[row], space[row * length : (row + 1) * length]
            try:
                is_there = index < self._count and os.preadv(self._file, (place, check), self._offsets.item(index))
            except OSError:
                is_there = False
            if not is_there or check != xxhash.xxh3_64_digest(place, self._versions.item(index)):
                missing.append(row)
        return missing

    def write(self, index: int, values: np.ndarray, source: bytes) -> None:
        """Stores what was decoded from the file contents `source`, unless the file has changed since it was listed."""
        if index < self._count and self._can_write and xxhash.xxh3_64_intdigest(source) == self._versions.item(index):
            check = xxhash.xxh3_64_digest(values.data, self._versions.item(index))
            try:
                os.pwritev(self._file, (values.data, check), self._offsets.item(index))
            except OSError as error:
                self._can_write = False
                log.info("No more decoded examples are cached on disk: %s.", error.strerror)

    def _open(self) -> None:
        with self._lock:
            if self._limit and not self._is_open:
                try:
                    self._count = int(np.searchsorted(self._offsets, self._reserve(), side="right")) - 1
                except (OSError, RuntimeError, UsageError) as error:  # Also no home directory, or no locks.
                    log.info("Decoded examples are not cached (%s). Set XDG_CACHE_HOME to a writable folder.", error)
            self._is_open = True

    def _reserve(self) -> int:
        """Opens the file, deletes the least recently used others to make room, and returns the bytes that it has."""
        folder = disk_cache.folder("decoded")
        folder.mkdir(parents=True, exist_ok=True)
        with locks.lock(folder / "lock"):
            path = folder / f"{self._name}.bin"
            self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            weakref.finalize(self, os.close, self._file)
            fcntl.flock(self._file, fcntl.LOCK_SH)  # Tells other processes that it is in use.
            os.utime(self._file)
            others = sorted(set(folder.glob("*.bin")) - {path}, key=lambda other: other.stat().st_mtime)
            held = sum(other.stat().st_blocks * 512 for other in (path, *others))
            # Checkpoints may need the same disk.
            limit = min(self._limit, (shutil.disk_usage(folder).free + held) // 2)
            wanted, taken = min(int(self._offsets[-1]), limit), sum(other.stat().st_size for other in others)
            for other in others:
                taken -= _delete_if_idle(other) if taken + wanted > limit else 0
            os.ftruncate(self._file, size := max(0, min(wanted, limit - taken)))
            return size


def _delete_if_idle(path: Path) -> int:
    """Returns the bytes that it has freed."""
    with contextlib.suppress(BlockingIOError), path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        size = path.stat().st_size
        path.unlink()
        return size
    return 0
