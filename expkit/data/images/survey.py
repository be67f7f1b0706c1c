"""Learns each image file's size, depth and content once, and again only when the file has changed."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from expkit.data import chance, hashing
from expkit.data.identities import Identities
from expkit.data.images import decoding, deep, jpeg
from expkit.data.images.decoder import Decoder, read_file
from expkit.storage import file_index

# `file` hashes every byte, and `content` only the picture. `bands` is 0 for an ordinary 8-bit picture, and `detail` is
# its `chance.bits_of_arrays`. All fields but `file` are 0 for a file that cannot be read.
FACTS = np.dtype(
    [
        ("file", "u8"),
        ("content", "u8"),
        ("height", "i4"),
        ("width", "i4"),
        ("bands", "i2"),
        ("bits", "i2"),
        ("detail", "i2"),
    ]
)
_VERSION = 1


def of_files(root: Path, paths: Sequence[str]) -> np.ndarray:
    """Returns `FACTS` for each file."""
    return file_index.facts(root, paths, FACTS, _examine, "Surveying images", _VERSION)


def identities(facts: np.ndarray) -> Identities:
    """A file that cannot be decoded goes by its bytes."""
    return Identities.of(np.where(facts["content"] > 0, facts["content"], facts["file"]), facts["detail"])


def ranges(root: Path, paths: Sequence[str], decoder: Decoder) -> np.ndarray:
    """Returns the least and the greatest finite value of each file's channels, [files, 2, channels]."""

    def extremes(file: str) -> tuple[bool, list[np.ndarray]] | None:
        with contextlib.suppress(decoding.UnreadableImage):
            values = decoder(file)
            options: dict[str, Any] = {"axis": (0, 1), "where": np.isfinite(values)}
            return True, [values.min(initial=np.inf, **options), values.max(initial=-np.inf, **options)]
        return None

    dtype = np.dtype([("is_read", "?"), ("ends", "f4", (2, decoder.channels))])
    found = file_index.facts(root, paths, dtype, extremes, "Measuring values", decoder.identity)
    found["ends"][~found["is_read"]] = [[np.inf], [-np.inf]]
    return found["ends"]


def faults(root: Path, paths: Sequence[str], decoder: Decoder) -> dict[int, str]:
    """Tries to decode every file, and returns the error of each that fails, by its place in `paths`."""
    errors = {}

    def decodes(file: str) -> bool | None:
        try:
            decoder(file)
        except decoding.UnreadableImage as error:
            errors[Path(file)] = str(error)
            return None
        return True

    is_sound = file_index.facts(root, paths, np.dtype(bool), decodes, "Checking images", decoder.identity)
    return {row: errors[root / paths[row]] for row in np.flatnonzero(~is_sound).tolist()}


def _examine(file: str) -> tuple[int, ...] | None:
    file_hash = 0
    try:
        file_hash = xxhash.xxh3_64_intdigest(data := read_file(file))
        if jpeg.is_jpeg(data):
            with contextlib.suppress(ValueError):
                content = xxhash.xxh3_64_intdigest(jpeg.pixel_data(data))
                return file_hash, content, *jpeg.size(data), 0, 8, int(chance.CERTAIN)
        stored = deep.read(data)
        values = np.ascontiguousarray(decoding.picture(data, 3, None) if stored is None else stored)
        values, bands = np.atleast_3d(values), 0 if stored is None else values.shape[2]
        detail = int(chance.bits_of_arrays(values[None])[0])
        return file_hash, hashing.of_picture(values), *values.shape[:2], bands, 8 * values.itemsize, detail
    except MemoryError:
        raise
    except Exception:  # The error is raised, with its reason, when the image is needed.
        return (file_hash, 0, 0, 0, 0, 0, 0) if file_hash else None
