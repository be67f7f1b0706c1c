"""Finds TFRecord files, and counts their records without parsing them."""

import glob
import gzip
import hashlib
import io
import logging
import re
import struct
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

from expkit.data.records import shard_names
from expkit.errors import UsageError, abridged, suggest
from expkit.storage import file_index

log = logging.getLogger(__name__)

_SHARD = re.compile(
    rf"(\.(records?|tfr|tfrec(ords?)?)([-_.]\d+)?|\d+[-_]of[-_]\d+){shard_names.COMPRESSED}$", re.IGNORECASE
)
_SIDE_FILES = (".json", ".geojson")
_LEFTOVER = re.compile(r"(\.(part|partial|crdownload|te?mp|bak|old|orig)|~)$", re.IGNORECASE)
_CHOOSE = "Remove one of them, or choose the files with a pattern as the `split`."
_HEADER = struct.Struct("<QI")  # A record's length, and the checksum of that length.
_LARGEST_RECORD = 2**31  # Protocol buffers allow no more.
_INDEXED = np.dtype([("records", "i8"), ("length", "i8"), ("compression", "U4"), ("digest", "U16")])


class Survey(NamedTuple):
    """The result of scanning one record file.

    Attributes:
        length: The uncompressed size of all records, in bytes.
        compression: 'GZIP', 'ZLIB' or '', as TensorFlow names it.
        digest: A hash of every record's checksum, which changes with the contents.
    """

    records: int
    length: int
    compression: str
    digest: str


def list_shards(path: Path, allow_missing: bool = False) -> list[Path]:
    """Returns the shards at `path`, which is a folder, a single file, or a path whose last part is a glob pattern.

    Raises `UsageError` if their names show that one is there twice or, unless that is allowed, that one is missing.
    """
    if path.is_file():
        return [path]
    try:
        if path.is_dir():
            shards = _shards_in(path)
        elif glob.has_magic(path.name) and path.parent.is_dir():
            shards = _visible(path.parent, path.name)
        else:
            siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
            raise UsageError(f"{path} does not exist.{suggest(path.name, siblings)}")
    except OSError as error:
        raise UsageError(f"Cannot list {error.filename}: {error.strerror}.") from None
    if not shards:
        raise UsageError(f"{path} holds no record files, such as 0.records, a.tfrecord.gz or train-00000-of-00002.")
    _check_names(path, [shard.name for shard in shards], allow_missing)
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


def refuse_copies(shards: Sequence[Path], found: Sequence[Survey]) -> None:
    """Refuses a shard that is there again under another kind of name, such as 'a (1).tfrecord'."""
    first: dict[str, Path] = {}
    repeated = []
    for shard, own in zip(shards, found, strict=True):
        twin = first.setdefault(own.digest, shard)
        if shard_names.outline(twin.name) != shard_names.outline(shard.name):
            raise UsageError(f"{twin} and {shard.name} hold the same records, which would count twice. {_CHOOSE}")
        repeated += [shard.name] if twin != shard else []
    if repeated:
        log.warning(
            "%d shard(s) in %s repeat the records of another: %s.", len(repeated), shards[0].parent, repeated[:5]
        )


def survey(path: Path) -> tuple[Survey, bytes]:
    """Scans a file, and returns its `Survey` and its first record.

    Raises `UsageError` if the file is empty or ends within a record. TensorFlow's own reader does not notice when a
    file ends within a record's header.
    """
    try:
        with path.open("rb") as file:
            if not file.peek(1):
                raise UsageError(f"{path} is empty. Write it again, or delete it.")
            return _walk(*_decompressed(file), path)
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _decompressed(file: io.BufferedReader) -> tuple[Any, str]:
    """Returns a stream of the file's records, and its compression, which only the content tells."""
    start = file.peek(_HEADER.size)[: _HEADER.size]
    # The header's checksum is tested first, because the length of a plain file's first record can equal a magic number.
    if _is_header(start):
        return file, ""
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file), "GZIP"
    is_zlib = len(start) > 1 and start[0] & 0x8F == 8 and not int.from_bytes(start[:2]) % 31  # RFC 1950, section 2.2.
    return (_ZlibFile(file), "ZLIB") if is_zlib else (file, "")


class _ZlibFile:
    """Reads a zlib stream forwards, for which the standard library has no file object."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._inflater, self._position = file, zlib.decompressobj(), 0

    def read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size and not self._inflater.eof:
            packed = self._inflater.unconsumed_tail or self._file.read(io.DEFAULT_BUFFER_SIZE)
            unpacked = self._inflater.decompress(packed, size - len(data))
            if not (packed or unpacked or self._inflater.eof):
                raise EOFError("it is truncated within its compressed data")
            data += unpacked
        if len(data) < size and (self._inflater.unused_data or self._file.read(1)):
            raise EOFError("more data follows its compressed records, as if files had been joined")
        self._position += len(data)
        return bytes(data)

    def seek(self, offset: int, whence: int) -> None:
        assert whence == io.SEEK_CUR
        self.read(offset)

    def tell(self) -> int:
        return self._position


def _walk(file: IO[bytes], compression: str, path: Path) -> tuple[Survey, bytes]:
    records, digest, first = 0, hashlib.sha256(), b""
    while header := file.read(_HEADER.size):
        if not records and not _is_header(header):
            raise UsageError(f"{path} is not a TFRecord file, plain, GZIP or ZLIB.")
        length = int.from_bytes(header[:8], "little")
        if records:
            file.seek(min(length, _LARGEST_RECORD), io.SEEK_CUR)
        else:
            first = file.read(min(length, _LARGEST_RECORD))
        checksum = file.read(4)
        if len(checksum) < 4 or length > _LARGEST_RECORD:
            raise UsageError(f"{path} is truncated or damaged: it ends within record {records + 1}.")
        digest.update(checksum)
        records += 1
    if not records:
        raise UsageError(f"{path} holds no records. Write it again, or delete it.")
    return Survey(records, file.tell(), compression, digest.hexdigest()[:16]), first


def _is_header(header: bytes) -> bool:
    """Returns whether `header` is a TFRecord header: a length followed by its masked CRC-32C."""
    return len(header) == _HEADER.size and _HEADER.unpack(header)[1] == masked_crc32c(header[:8])


def _visible(folder: Path, pattern: str) -> list[Path]:
    return [entry for entry in folder.iterdir() if entry.match(pattern) and not entry.name.startswith(".")]


def _shards_in(folder: Path) -> list[Path]:
    """Returns the files that are named like shards or, if there are none, those that hold records."""
    entries = sorted(entry for entry in _visible(folder, "*") if entry.suffix.lower() not in _SIDE_FILES)
    named = [entry for entry in entries if _SHARD.search(entry.name)]
    unnamed = [entry for entry in entries if not _SHARD.search(entry.name) and _holds_records(entry)]
    if named and unnamed:
        raise UsageError(
            f"{unnamed[0]} holds records, but is not named like the shard {named[0].name}, so it is unclear whether it "
            "belongs to the data. Rename or remove it, or choose the files with a pattern as the `split`."
        )
    if others := sorted(entry.name for entry in set(entries) - {*named, *unnamed}):
        log.warning("Leaving out %d name(s) in %s that are not those of shards: %s.", len(others), folder, others[:5])
    return named or unnamed


def _holds_records(path: Path) -> bool:
    if not path.is_file() or _LEFTOVER.search(path.name):
        return False
    with path.open("rb") as file:
        try:
            return _is_header(_decompressed(file)[0].read(_HEADER.size))
        except (gzip.BadGzipFile, EOFError, zlib.error):
            return False


def _check_names(path: Path, names: Sequence[str], allow_missing: bool) -> None:
    """A shard that a pattern would not match is not missing: the pattern has left it out."""
    pattern = "*" if path.is_dir() else path.name
    missing: list[str] = []
    for series in shard_names.series(sorted(names)):
        if pair := series.doubled():
            raise UsageError(
                f"{path} has both {pair[0]} and {pair[1]}, which are one shard twice or from two writings of the data. "
                + _CHOOSE
            )
        missing += [name for name in series.missing() if Path(name).match(pattern)]
    if missing:
        problem = (
            f"By their numbers, {path} has {len(names):,} shard(s) and lacks {len(missing):,}: {abridged(missing)}."
        )
        if not allow_missing:
            raise UsageError(
                f"{problem} Copy the data again. If the gap is intended, set the data set's "
                "allow_missing_shards = True."
            )
        log.info("%s", problem)
