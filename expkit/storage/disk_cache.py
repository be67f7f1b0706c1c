"""Remembers facts about data files in the user's cache directory, which can be deleted at any time."""

import contextlib
import hashlib
import json
import logging
import os
from pathlib import Path
from typing import Any

import numpy as np

from expkit.storage import atomic

log = logging.getLogger(__name__)


class Entry:
    """A JSON object or an array in the folder `kind` of the cache, under a hash of `key`."""

    def __init__(self, kind: str, key: object) -> None:
        self._kind, self._name = kind, hashlib.sha256(repr(key).encode()).hexdigest()[:32]

    def read(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError, RuntimeError):  # RuntimeError: there is no home directory.
            if isinstance(content := json.loads(self._file().read_bytes()), dict):
                return content
        return {}

    def read_array(self) -> np.ndarray | None:
        with contextlib.suppress(OSError, ValueError, EOFError, RuntimeError):
            return np.load(self._file(".npy"), allow_pickle=False)
        return None

    def write(self, content: dict[str, Any] | np.ndarray) -> None:
        """Of several processes that write at once, the last one wins."""
        try:
            if isinstance(content, dict):
                atomic.write_text(self._file(), json.dumps(content))
            else:
                with atomic.staged(self._file(".npy")) as draft, draft.open("wb") as file:
                    np.save(file, content)
        except (OSError, RuntimeError) as error:
            log.info("The data will be scanned at every start (%s). Set XDG_CACHE_HOME to a writable folder.", error)

    def _file(self, suffix: str = ".json") -> Path:
        return folder(self._kind) / f"{self._name}{suffix}"


def folder(kind: str) -> Path:
    return Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "expkit", kind)
