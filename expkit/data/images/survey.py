"""Learns each image file's size, depth and content once, and again only when the file has changed."""

import contextlib
import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from expkit.data import chance, hashing
from expkit.data.identities import Identities
from expkit.data.images import decoding, deep, jpeg
from expkit.data.images.decoder import Decoder, read_file
from expkit.errors import UsageError
from expkit.storage import file_index

log = logging.getLogger(__name__)

# `file` hashes every byte, and `content` only the picture. `bands` is 0 for an ordinary 8-bit picture, and `detail` is
# its `chance.bits_of_arrays`. `missing` counts values that are NaN or have no data, and `is_stack` marks a TIFF whose
# pages are not known to be bands. All fields but `file` are 0 for a file that cannot be read.
FACTS = np.dtype(
    [
        ("file", "u8"),
        ("content", "u8"),
        ("height", "i4"),
        ("width", "i4"),
        ("bands", "i2"),
        ("bits", "i2"),
        ("detail", "i2"),
        ("is_float", "?"),
        ("missing", "i8"),
        ("frames", "i4"),
        ("is_stack", "?"),
    ]
)
_VERSION = 2


def of_files(root: Path, paths: Sequence[str], pages: deep.Pages) -> np.ndarray:
    """Returns `FACTS` for each file."""
    examine = functools.partial(_examine, pages=pages)
    return file_index.facts(root, paths, FACTS, examine, "Surveying images", (_VERSION, pages))


def refuse_stacks(paths: Sequence[str], facts: np.ndarray) -> None:
    if (rows := np.flatnonzero(facts["is_stack"])).size:
        raise UsageError(
            f"{len(rows):,} TIFF file(s), such as {paths[rows[0]]}, have several pages. Set dataset.image_folder.pages "
            "to 'bands' to read all as the bands of one image, or to 'first'."
        )


def name_losses(paths: Sequence[str], facts: np.ndarray) -> None:
    """Warns of animations and of missing pixels, which do not reach the model as they are stored."""
    if (rows := np.flatnonzero(facts["frames"] > 1)).size:
        log.warning("Only the first frame is read of %d animation(s), such as %s.", len(rows), paths[rows[0]])
    if (rows := np.flatnonzero(facts["missing"])).size:
        log.warning(
            "%d value(s) in %d image(s), such as %s, are NaN or have no data. Each gets the mean of its image's band.",
            *(facts["missing"].sum(), len(rows), paths[rows[0]]),
        )


def identities(facts: np.ndarray) -> Identities:
    """Identifies images by their pixels, and a file that cannot be decoded by its bytes."""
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


def _examine(file: str, pages: deep.Pages) -> tuple[int, ...] | None:
    file_hash = 0
    try:
        file_hash = xxhash.xxh3_64_intdigest(data := read_file(file))
        if jpeg.is_jpeg(data):
            with contextlib.suppress(ValueError):
                content = xxhash.xxh3_64_intdigest(jpeg.pixel_data(data))
                return file_hash, content, *jpeg.size(data), 0, 8, int(chance.CERTAIN), False, 0, 1, False
        is_stack = deep.is_stack(data)
        stored = deep.read(data, pages or ("first" if is_stack else None))
        if stored:
            values, missing = stored.values, int(np.count_nonzero(~np.isfinite(stored.values)))
        else:
            picture = decoding.picture(data, 3, None)
            values, missing = np.asarray(picture), picture.info.get(decoding.FILLED, 0)
        values = np.ascontiguousarray(values)
        bands, detail = values.shape[2] if stored else 0, int(chance.bits_of_arrays(values[None])[0])
        shape = (*values.shape[:2], bands, 8 * values.itemsize)
        losses = (missing, deep.frames_in(data), is_stack)
        return file_hash, hashing.of_picture(values), *shape, detail, bool(stored and stored.is_float), *losses
    except MemoryError:
        raise
    except Exception:  # The error is raised, with its reason, when the image is needed.
        return (file_hash, *[0] * (len(FACTS.names or ()) - 1)) if file_hash else None
