"""Learns each image file's size, depth and content once, and again only when the file has changed."""

import concurrent.futures
import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from expkit.data import chance, hashing
from expkit.data.identities import Identities
from expkit.data.images import decoding, deep, jpeg
from expkit.data.images.decoder import Decoder, read_file
from expkit.runtime import console, machine, signals
from expkit.storage import disk_cache, stamps

# `file` hashes every byte, and `content` only the picture. `bands` is 0 for an ordinary 8-bit picture, and `detail` is
# its `chance.bits_of_arrays`. All fields but `stamp` and `file` are 0 for a file that cannot be read.
FACTS = np.dtype(
    [
        ("stamp", "u8"),
        ("file", "u8"),
        ("content", "u8"),
        ("height", "i4"),
        ("width", "i4"),
        ("bands", "i2"),
        ("bits", "i2"),
        ("detail", "i2"),
    ]
)
_AT_ONCE = 64
_FORMAT = 2


def of_files(root: Path, paths: Sequence[str]) -> np.ndarray:
    """Returns `FACTS` for each file."""
    cache, folder = disk_cache.Entry("image-facts", (str(root), _FORMAT)), f"{root}/"
    known, facts = cache.read_array(), np.zeros(len(paths), FACTS)
    known = np.zeros(0, FACTS) if known is None else known
    files = [path if path.startswith("/") else folder + path for path in paths]
    facts["stamp"] = np.fromiter(map(_stamp, files), np.uint64, len(files))
    places = np.searchsorted(known["stamp"], facts["stamp"])
    is_known = places < len(known)
    is_known[is_known] = known["stamp"][places[is_known]] == facts["stamp"][is_known]
    facts[is_known] = known[places[is_known]]
    unknown = np.flatnonzero(~is_known)
    for row, found in zip(unknown, _each("Surveying images", _examine, [files[row] for row in unknown]), strict=True):
        facts[row] = (facts["stamp"][row], *found)
    if (is_settled := (facts["stamp"] > 0) & (facts["file"] > 0))[unknown].any():
        # Other files of this folder stay for as long as they are not too many.
        others = known[~np.isin(known["stamp"], facts["stamp"])][: max(4 * len(facts), 100_000)]
        merged = np.concatenate([others, facts[is_settled]])
        cache.write(merged[np.argsort(merged["stamp"])])
    return facts


def identities(facts: np.ndarray) -> Identities:
    """A file that cannot be decoded goes by its bytes."""
    return Identities.of(np.where(facts["content"] > 0, facts["content"], facts["file"]), facts["detail"])


def ranges(root: Path, paths: Sequence[str], facts: np.ndarray, decoder: Decoder) -> np.ndarray:
    """Returns the least and the greatest finite value of each file's channels, [files, 2, channels]."""

    def extremes(path: str) -> np.ndarray:
        with contextlib.suppress(decoding.UnreadableImage):
            values = decoder(str(root / path))
            options: dict[str, Any] = {"axis": (0, 1), "where": np.isfinite(values)}
            return np.stack([values.min(initial=np.inf, **options), values.max(initial=-np.inf, **options)])
        return np.repeat([[np.inf], [-np.inf]], decoder.channels, axis=1)

    cache = disk_cache.Entry("image-ranges", (xxhash.xxh3_128_hexdigest(facts["file"].tobytes()), decoder.identity))
    if (found := cache.read_array()) is None:
        cache.write(found := np.array(_each("Measuring values", extremes, paths), np.float32))
    return found


def _each(title: str, function: Callable[[str], Any], files: Sequence[str]) -> list[Any]:
    def some(start: int) -> list[Any]:
        signals.check()
        return list(map(function, files[start : start + _AT_ONCE]))

    found: list[Any] = []
    with concurrent.futures.ThreadPoolExecutor(machine.cores()) as pool, console.progress(title, 0, len(files)) as show:
        for part in pool.map(some, range(0, len(files), _AT_ONCE)):
            found += part
            show(completed=len(found))
    return found


def _stamp(file: str) -> int:
    """Returns 0 if the file is missing or has changed too recently to be sure."""
    try:
        stamp = stamps.stamp(os.stat(file))  # noqa: PTH116
    except (OSError, ValueError):
        return 0
    return xxhash.xxh3_64_intdigest(repr((file, stamp)).encode()) if stamp else 0


def _examine(file: str) -> tuple[int, ...]:
    whole = 0
    try:
        whole = xxhash.xxh3_64_intdigest(data := read_file(file))
        if jpeg.is_jpeg(data):
            with contextlib.suppress(ValueError):
                return (
                    whole,
                    xxhash.xxh3_64_intdigest(jpeg.pixel_data(data)),
                    *jpeg.size(data),
                    0,
                    8,
                    int(chance.CERTAIN),
                )
        stored = deep.read(data)
        values = np.ascontiguousarray(decoding.picture(data, 3, None) if stored is None else stored)
        values, bands = np.atleast_3d(values), 0 if stored is None else values.shape[2]
        detail = int(chance.bits_of_arrays(values[None])[0])
        return whole, hashing.of_picture(values), *values.shape[:2], bands, 8 * values.itemsize, detail
    except MemoryError:
        raise
    except Exception:  # The error is raised, with its reason, when the image is needed.
        return whole, 0, 0, 0, 0, 0, 0
