"""Caches the record counts of files in the user's cache directory, so that each file is scanned only once."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from expkit.data.records.files import Survey, survey
from expkit.errors import UsageError
from expkit.storage import disk_cache, stamps

_FORMAT = 1


def surveys(shards: Sequence[Path], schema: str, check: Callable[[Path, bytes], None]) -> list[Survey]:
    """Returns a `Survey` of each file in `shards`, reading only the files that are new or have changed.

    Args:
        shards: Files that are all in the same folder.
        schema: A description of everything that `check` tests. It is part of the cache key, so files are read again if
            it changes.
        check: Takes a file and its first record, and raises if the record is invalid.
    """
    cache = disk_cache.Entry("record-counts", (_FORMAT, str(shards[0].parent.resolve()), schema))
    known = cache.read()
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
        cache.write(cache.read() | new)
    return found


def _stamp(shard: Path) -> list[int] | None:
    try:
        return stamps.stamp(shard.stat())
    except OSError as error:
        raise UsageError(f"{shard} cannot be read: {error.strerror}.") from None
