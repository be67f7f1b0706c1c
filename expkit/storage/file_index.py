"""The file index: remembers each file's hash and other facts in the cache, for as long as the file's stamp lasts."""

import collections
import concurrent.futures
import hashlib
import os
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from expkit.errors import UsageError
from expkit.runtime import console, machine, signals
from expkit.storage import cache

# The timestamp resolution of some file systems. A file changed more recently than this could change again without
# getting a new timestamp.
_SETTLED_NS = 2 * 10**9
_MOST_ROWS = 2**21
_MOST_AT_ONCE = 64
# Part of the definition of `checksum`, whose values stored runs hold.
_GROUPS = 1024


def stamp(status: os.stat_result) -> tuple[int, ...] | None:
    """Returns numbers that change whenever the file does, or None if it changed too recently for that to be certain."""
    settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
    return (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino) if settled else None


def joint_stamp(files: Sequence[str | Path]) -> str | None:
    """Returns a cache key for facts about several files together, or None if one of them has no `stamp` yet."""
    stamps = [stamp(Path(file).stat()) for file in files]
    paths = [str(Path(file).absolute()) for file in files]
    return None if None in stamps else hashlib.sha256(repr((paths, stamps)).encode()).hexdigest()


def facts(
    root: Path, paths: Sequence[str], dtype: np.dtype, examine: Callable[[str], Any], title: str, key: object
) -> np.ndarray:
    """Returns a row of `dtype` for each file, and examines only the files that are new or have changed.

    Args:
        paths: Absolute, or relative to `root`.
        examine: Takes a file and returns its row. It runs in several threads. None gives a row of zeros that is not
            remembered, as befits a fault that may pass.
        title: Labels the progress bar.
        key: All that decides a row besides the file.
    """
    rows = np.zeros(len(paths), [("stamp", "u8"), ("facts", dtype)])
    key = (os.path.realpath(root), key, dtype)
    files = [path if path.startswith("/") else f"{root}/{path}" for path in paths]
    # Stamps are taken before the files are read, so that a change in between is noticed next time.
    rows["stamp"] = np.fromiter(map(_hashed_stamp, paths, files), np.uint64, len(paths))
    is_new = np.ones(len(paths), bool)
    if (stored := _stored(key, rows.dtype)).size:
        stamps, first = np.unique(stored["stamp"], return_index=True)
        nearest = stored[first[np.searchsorted(stamps, rows["stamp"]).clip(max=len(stamps) - 1)]]
        is_new = nearest["stamp"] != rows["stamp"]
        rows[~is_new] = nearest[~is_new]
    new = np.flatnonzero(is_new)
    for row, found in zip(new, _in_threads(examine, [files[row] for row in new], title), strict=True):
        if found is None:
            is_new[row] = False
        else:
            rows["facts"][row] = found
    if (added := rows[is_new & (rows["stamp"] > 0)]).size:
        # Read again, since another process may have added rows. The oldest rows go first, as most likely outdated.
        stored = _stored(key, rows.dtype)
        kept = np.concatenate([stored, added])[-max(_MOST_ROWS, 4 * len(rows), len(stored)) :]
        cache.write("index", key, kept.tobytes())
    return rows["facts"].copy()


def file_hash(file: Path) -> str:
    """Returns a hash of every byte of a file. Raises `UsageError` if it cannot be read."""
    return _sha256(file.parent, [file.name])[0].tobytes().hex()[:16]


def sha256(root: Path, paths: Sequence[str]) -> list[str]:
    """Returns the SHA-256 of each of these files below `root`, as `sha256sum` prints it."""
    return [digest.tobytes().hex() for digest in _sha256(root, paths)] if paths else []


def checksum(root: Path, paths: Sequence[str]) -> str:
    """Returns a hash of every byte of these files below `root`. Their folder and times do not count."""
    groups: dict[int, Any] = collections.defaultdict(hashlib.sha256)
    for path, digest in zip(paths, _sha256(root, paths).tolist(), strict=True):
        groups[zlib.crc32(os.fsencode(path.rpartition("/")[2])) % _GROUPS].update(digest)
    digests = sorted((number, group.hexdigest()[:16]) for number, group in groups.items())
    return hashlib.sha256(repr(digests).encode()).hexdigest()[:16]


def _sha256(root: Path, paths: Sequence[str]) -> np.ndarray:
    def examine(file: str) -> bytes:
        try:
            with Path(file).open("rb") as opened:
                return hashlib.file_digest(opened, "sha256").digest()
        except OSError as error:
            raise UsageError(f"{file} cannot be read: {error.strerror}.") from None

    return facts(root, paths, np.dtype("V32"), examine, "Hashing data", "sha256")


def _stored(key: object, dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(cache.read("index", key) or b"", dtype)


def _hashed_stamp(name: str, file: str) -> int:
    """Returns 0, which is never stored, if the file is missing or has no stamp yet."""
    try:
        found = stamp(os.stat(file))  # noqa: PTH116 - A Path would double the time for a million files.
    except (OSError, ValueError):
        return 0
    return xxhash.xxh3_64_intdigest(repr((name, found)).encode()) if found else 0


def _in_threads(examine: Callable[[str], Any], files: list[str], title: str) -> list[Any]:
    if len(files) < 2:
        return list(map(examine, files))
    threads = machine.cores() + 2  # Some of them wait for the disk.
    # A task for each small file would cost more than reading it, and a few large files must still be spread.
    size = max(1, min(_MOST_AT_ONCE, len(files) // (16 * threads)))

    def some(start: int) -> list[Any]:
        signals.check()
        return list(map(examine, files[start : start + size]))

    found: list[Any] = []
    with concurrent.futures.ThreadPoolExecutor(threads) as pool, console.progress(title, 0, len(files)) as show:
        for part in pool.map(some, range(0, len(files), size)):
            found += part
            show(completed=len(found))
    return found
