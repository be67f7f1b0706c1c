"""Finds TFRecord files, and counts their records without parsing them."""

import glob
import gzip
import hashlib
import logging
import re
import struct
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

from expkit.errors import UsageError, suggest
from expkit.storage import file_index

log = logging.getLogger(__name__)

_SHARD = re.compile(r"(\.(records?|tfrec(ords?)?)(-\d+)?|-\d+-of-\d+)(\.gz)?$", re.IGNORECASE)
_SIDE_FILES = (".json", ".geojson")
_HEADER = struct.Struct("<QI")  # A record's length, and the checksum of that length.
_LARGEST_RECORD = 2**31  # Protocol buffers allow no more.
_INDEXED = np.dtype([("records", "i8"), ("length", "i8"), ("gzipped", "?"), ("digest", "U16")])


class Survey(NamedTuple):
    """The result of scanning one record file.

    Attributes:
        length: The uncompressed size of all records, in bytes.
        digest: A hash of every record's checksum, which changes with the contents.
    """

    records: int
    length: int
    gzipped: bool
    digest: str


def list_shards(path: Path) -> list[Path]:
    """Returns the shards at `path`, which is a folder, a single file, or a path whose last part is a glob pattern."""
    if path.is_file():
        return [path]
    try:
        if path.is_dir():
            entries = _visible(path, "*")
            shards = [entry for entry in entries if _SHARD.search(entry.name)]
            _mention_others(path, set(entries) - set(shards))
        elif glob.has_magic(path.name) and path.parent.is_dir():
            shards = _visible(path.parent, path.name)
        else:
            siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
            raise UsageError(f"{path} does not exist.{suggest(path.name, siblings)}")
    except OSError as error:
        raise UsageError(f"Cannot list {error.filename}: {error.strerror}.") from None
    if not shards:
        raise UsageError(f"{path} holds no record files, such as 0.records, a.tfrecord.gz or train-00000-of-00002.")
    _mention_gaps(path, shards)
    return sorted(shards, key=lambda shard: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), shard.name), shard))


def surveys(shards: Sequence[Path], schema: str, check: Callable[[Path, bytes], None]) -> list[Survey]:
    """Returns a `Survey` of each file, reading only the files that are new or have changed.

    Args:
        shards: Files that are all in the same folder.
        schema: A description of everything that `check` tests. Files are read again if it changes.
        check: Takes a file and its first record, and raises if the record is invalid.
    """

    def examine(file: str) -> Survey:
        found, first = survey(Path(file))
        check(Path(file), first)
        return found

    names = [shard.name for shard in shards]
    rows = file_index.facts(shards[0].parent, names, _INDEXED, examine, "Counting records", schema)
    return list(map(Survey._make, rows.tolist()))


def survey(path: Path) -> tuple[Survey, bytes]:
    """Scans a file, and returns its `Survey` and its first record.

    Raises `UsageError` if the file is empty or ends within a record. TensorFlow's own reader does not notice when a
    file ends within a record's header.
    """
    try:
        with path.open("rb") as file:
            start = file.read(_HEADER.size)
            file.seek(0)
            # The header's checksum is tested first, because the length of an uncompressed file's first record can equal
            # gzip's magic number.
            gzipped = not _is_header(start) and start.startswith(b"\x1f\x8b")
            if not start:
                raise UsageError(f"{path} is empty. Write it again, or delete it.")
            return _walk(gzip.GzipFile(fileobj=file) if gzipped else file, path)
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _walk(file: IO[bytes] | gzip.GzipFile, path: Path) -> tuple[Survey, bytes]:
    records, digest, first = 0, hashlib.sha256(), b""
    while header := file.read(_HEADER.size):
        if not records and not _is_header(header):
            raise UsageError(f"{path} is not a TFRecord file, plain or gzipped.")
        length = int.from_bytes(header[:8], "little")
        if records:
            file.seek(min(length, _LARGEST_RECORD), 1)
        else:
            first = file.read(min(length, _LARGEST_RECORD))
        checksum = file.read(4)
        if len(checksum) < 4 or length > _LARGEST_RECORD:
            raise UsageError(f"{path} is truncated or damaged: it ends within record {records + 1}.")
        digest.update(checksum)
        records += 1
    if not records:
        raise UsageError(f"{path} holds no records. Write it again, or delete it.")
    return Survey(records, file.tell(), isinstance(file, gzip.GzipFile), digest.hexdigest()[:16]), first


def _is_header(header: bytes) -> bool:
    """Returns whether `header` is a TFRecord header: a length followed by its masked CRC-32C."""
    return len(header) == _HEADER.size and _HEADER.unpack(header)[1] == masked_crc32c(header[:8])


def _visible(folder: Path, pattern: str) -> list[Path]:
    return [entry for entry in folder.iterdir() if entry.match(pattern) and not entry.name.startswith(".")]


def _mention_others(folder: Path, entries: set[Path]) -> None:
    if others := sorted(entry.name for entry in entries if entry.suffix.lower() not in _SIDE_FILES):
        log.warning("Leaving out %d name(s) in %s that are not those of shards: %s.", len(others), folder, others[:5])


def _mention_gaps(path: Path, shards: list[Path]) -> None:
    """Warns if the numbering shows a missing shard, as after an interrupted copy. A gap may be intentional."""
    matches = [re.search(r"^(\d+)\.|-(\d+)-of-(\d+)", shard.name) for shard in shards]
    numbers = {int(match[1] or match[2]) for match in matches if match}
    if numbers:
        span = max(numbers) + 1 - min(*numbers, 1)
        expected = max(span, *(int(match[3] or 0) for match in matches if match))
        if len(numbers) < expected:
            log.warning("By their numbers, %s should have %d shards, and it has %d.", path, expected, len(numbers))
