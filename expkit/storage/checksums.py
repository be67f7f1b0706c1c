"""Hashes the contents of many files, and reads again only those that have changed since."""

import collections
import concurrent.futures
import hashlib
import os
import zlib
from collections.abc import Sequence
from pathlib import Path

from expkit.errors import UsageError
from expkit.runtime import console, signals
from expkit.storage import disk_cache, stamps

# Files are hashed in groups, so that the cache stays small and one new file does not have them all read again.
_GROUPS = 1024
_MOST_REMEMBERED = 16 * _GROUPS


def of_files(root: Path, paths: Sequence[str]) -> str:
    """Returns a hash of every byte of these files below `root`. Their folder and times do not count."""
    groups: dict[int, list[str]] = collections.defaultdict(list)
    for path in paths:
        groups[zlib.crc32(os.fsencode(path.rpartition("/")[2])) % _GROUPS].append(os.path.join(root, path))  # noqa: PTH118
    cache = disk_cache.Entry("checksums", str(root.resolve()))
    known = cache.read()
    try:
        states = {number: state(files) for number, files in sorted(groups.items())}
        digests = {number: known[key] for number, key in states.items() if key in known}
        unknown = [number for number in states if number not in digests]
        with concurrent.futures.ThreadPoolExecutor() as pool, console.progress("Hashing data", 0, len(unknown)) as show:
            for number, digest in zip(unknown, pool.map(_contents, map(groups.get, unknown)), strict=True):
                digests[number] = digest
                show(advance=1)
    except OSError as error:
        raise UsageError(f"{error.filename} cannot be read: {error.strerror}.") from None
    if new := {key: digests[number] for number in unknown if (key := states[number])}:
        cache.write(dict(list((cache.read() | new).items())[-_MOST_REMEMBERED:]))
    return hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()[:16]


def state(files: Sequence[str]) -> str | None:
    """Returns a hash that changes when one of the files does, or None if one has changed too recently to be sure."""
    found = [stamps.stamp(os.stat(file)) for file in files]  # noqa: PTH116
    return None if None in found else hashlib.sha256(repr((files, found)).encode()).hexdigest()[:16]


def _contents(files: list[str] | None) -> str:
    digest = hashlib.sha256()
    for name in files or ():
        signals.check()
        with Path(name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
