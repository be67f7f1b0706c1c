"""Keeps what one function has computed for examples in the disk cache, by a hash of each example."""

import contextlib
import logging
import os
import zipfile
from collections.abc import Collection, Sequence

import numpy as np
import xxhash

from expkit.storage import cache

log = logging.getLogger(__name__)


class FeatureStore:
    """A folder of blocks, each written atomically and with a checksum. Any number of processes may share it.

    A block that is damaged or deleted is computed again. If the folder cannot be written, values stay in memory.

    Args:
        function: A hash of everything besides the example that decides its values.

    Attributes:
        values: The computed values that are in memory, by the example's hash.
    """

    def __init__(self, function: str) -> None:
        self._entry = cache.Folder("features", function)
        self.folder = self._entry.path
        self.values: dict[str, np.ndarray] = {}
        self._listed: set[str] = set()
        self._files: dict[str, str] = {}
        self._can_write = True

    def missing(self, hashes: Collection[str]) -> list[str]:
        """Loads the values that are on disk, and returns the hashes of the examples that still have none."""
        if any(name not in self.values and name not in self._files for name in hashes):
            self._list()
        for file in {self._files[name] for name in hashes if name not in self.values and name in self._files}:
            if block := self._read(file, "hashes", "values"):
                self.values.update(zip(block[0].tolist(), block[1], strict=True))
        return [name for name in dict.fromkeys(hashes) if name not in self.values]

    def claim(self, hashes: Sequence[str], wait: bool) -> contextlib.AbstractContextManager[bool]:
        """Yields whether this process may compute the block, which it may not while another one does."""
        return self._entry.claim(_name(hashes), wait)

    def add(self, hashes: Sequence[str], values: np.ndarray) -> None:
        self.values.update(zip(hashes, values, strict=True))
        try:
            with self._entry.staged(f"{_name(hashes)}.npz") as draft, draft.open("wb") as file:
                np.savez(file, hashes=np.array(hashes), values=values)
        except OSError as error:
            if self._can_write:
                log.warning("The features cannot be kept (%s). %s", error, cache.ADVICE)
            self._can_write = False

    def _list(self) -> None:
        with contextlib.suppress(OSError):
            new = {file for file in os.listdir(self.folder) if file.endswith(".npz")} - self._listed  # noqa: PTH208
            for file in sorted(new):
                if block := self._read(file, "hashes"):
                    self._listed.add(file)
                    self._files.update(dict.fromkeys(block[0].tolist(), file))

    def _read(self, file: str, *arrays: str) -> list[np.ndarray]:
        damage = (OSError, ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile)
        with contextlib.suppress(*damage), (self.folder / file).open("rb") as opened, np.load(opened) as block:
            return [block[name] for name in arrays]
        return []


def _name(hashes: Sequence[str]) -> str:
    return xxhash.xxh128_hexdigest("".join(hashes).encode())
