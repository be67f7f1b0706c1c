"""Caches the record counts of files in the user's cache directory, so that each file is scanned only once."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from expkit.data import stamps
from expkit.data.records.files import Survey, survey
from expkit.errors import UsageError

log = logging.getLogger(__name__)

_FORMAT = 1


def surveys(shards: Sequence[Path], schema: str, check: Callable[[Path, bytes], None]) -> list[Survey]:
    """Returns a `Survey` of each file in `shards`, reading only the files that are new or have changed.

    Args:
        shards: Files that are all in the same folder.
        schema: A description of everything that `check` tests. It is part of the cache key, so files are read again if
            it changes.
        check: Takes a file and its first record, and raises if the record is invalid.
    """
    name = hashlib.sha256(repr((_FORMAT, str(shards[0].parent.resolve()), schema)).encode()).hexdigest()[:32]
    known = _read(name)
    found, new = [], {}
    for shard in shards:
        stamp = _stamp(shard)  # Taken first, so that a change during the scan is detected next time.
        try:
            if stamp and known[shard.name]["stamp"] == stamp:
                found.append(Survey(**known[shard.name]["survey"]))
                continue
        except (KeyError, TypeError):
            pass
        result, first = survey(shard)
        check(shard, first)
        found.append(result)
        if stamp:
            new[shard.name] = {"stamp": stamp, "survey": dataclasses.asdict(result)}
    if new:
        _write(name, _read(name) | new)
    return found


def _stamp(shard: Path) -> list[int] | None:
    try:
        return stamps.stamp(shard.stat())
    except OSError as error:
        raise UsageError(f"{shard} cannot be read: {error.strerror}.") from None


def _file(name: str) -> Path:
    return Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "expkit", "record-counts", f"{name}.json")


def _read(name: str) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, RuntimeError):  # RuntimeError: there is no home directory.
        if isinstance(entries := json.loads(_file(name).read_bytes()), dict):
            return entries
    return {}


def _write(name: str, entries: dict[str, Any]) -> None:
    """Replaces the cache file atomically. With concurrent writers the last one wins, which at worst costs a recount."""
    try:
        file = _file(name)
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(f".{uuid.uuid4().hex}.draft")
        try:
            draft.write_text(json.dumps(entries), "utf-8")
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
    except (OSError, RuntimeError) as error:
        log.info("Records will be counted at every start (%s). Set XDG_CACHE_HOME to a writable folder.", error)
