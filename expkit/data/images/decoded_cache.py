"""Keeps decoded examples on disk, where runs and trials share them.

A set of examples has one sparse file, with a fixed place for each. A record ends with a hash of its bytes that is
seeded with the hash of their source file. So a record that is absent, half written or outdated is simply a miss, and
writers need no lock: all of them write the same bytes to the same place.
"""

import logging
import os
import threading
from collections.abc import Iterable, Sequence

import numpy as np
import xxhash

from expkit.storage import cache

log = logging.getLogger(__name__)

_CHECK_BYTES = 8


class DecodedCache:
    """Holds the first examples that fit. It is thread-safe, and touches the disk only once it is used.

    Args:
        key: All that decides the decoded values, except the contents of the files.
        lengths: The decoded bytes of each example.
        versions: A uint64 hash of each example's file.
        limit: The bytes that all decoded examples in the cache may take.
    """

    def __init__(self, key: str, lengths: np.ndarray, versions: np.ndarray, limit: int) -> None:
        self._offsets = np.concatenate([[0], np.cumsum(lengths.astype(np.int64) + _CHECK_BYTES)])
        self._key = key, xxhash.xxh3_128_hexdigest(self._offsets.tobytes())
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
            if not self._is_open:
                try:
                    self._entry = cache.SparseFile("decoded", self._key, int(self._offsets[-1]), self._limit)
                    self._file = self._entry.descriptor
                    self._count = int(np.searchsorted(self._offsets, self._entry.size, side="right")) - 1
                except OSError as error:
                    log.info("Decoded examples are not cached (%s). %s", error, cache.ADVICE)
            self._is_open = True
