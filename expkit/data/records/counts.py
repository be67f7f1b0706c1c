"""Remembers what record files hold, in the user's cache directory, so that each is counted and checked once."""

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
    """Returns what each of the files of one folder holds. Only those that are new or have changed are read.

    Args:
        schema: Describes all that `check` tests. Under another, files are read again.
        check: Takes a file and its first record, and raises if the record is wrong.
    """
    name = hashlib.sha256(repr((_FORMAT, str(shards[0].parent.resolve()), schema)).encode()).hexdigest()[:32]
    known = _read(name)
    found, new = [], {}
    for shard in shards:
        stamp = _stamp(shard)  # Before the count, so that a change during it shows the next time.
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
    """Replaces the file in one move. Of runs that write at once the last wins, which at worst costs a recount."""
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
