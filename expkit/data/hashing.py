"""64-bit hashes of examples. Runs store them, so a change here would hide what stored weights have seen."""

from collections.abc import Iterable, Sequence

import numpy as np
import xxhash


def mix(*parts: np.ndarray | int) -> np.ndarray:
    """Combines uint64 arrays and numbers elementwise. Their order counts."""
    state = np.zeros(np.broadcast_shapes((1,), *map(np.shape, parts)), np.uint64)
    shifted = np.empty_like(state)
    for part in parts:  # Each round is the output function of SplitMix64, in place.
        state += np.asarray(part, np.uint64)
        state += np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            state ^= np.right_shift(state, np.uint64(shift), out=shifted)
            state *= np.uint64(factor)
        state ^= np.right_shift(state, np.uint64(31), out=shifted)
    return state


def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Combines the hashes of examples' inputs. A single input keeps its hash, so that all data formats agree."""
    return parts[0] if len(parts) == 1 else mix(*parts)


def of_texts(texts: Iterable[str | bytes]) -> np.ndarray:
    encoded = (text.encode(errors="surrogateescape") if isinstance(text, str) else text for text in texts)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, encoded), np.uint64)


def of_picture(values: np.ndarray) -> int:
    """Hashes [height, width, bands]. 8-bit grey counts as the RGB picture that looks the same."""
    values = values.repeat(3, axis=2) if values.shape[2] == 1 and values.dtype == np.uint8 else values
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(values).data, values.shape[0])


def of_rows(values: np.ndarray) -> np.ndarray:
    """Returns a hash of each entry along the first axis of an array of numbers or text."""
    if values.dtype.kind in "OSU":
        return of_texts(values.tolist() if values.ndim == 1 else (repr(row.tolist()) for row in values))
    if values.dtype == np.uint8 and values.ndim in (3, 4) and values.size:
        return np.fromiter(map(of_picture, values if values.ndim == 4 else values[..., None]), np.uint64)
    if values.dtype.kind == "f":  # Zero and NaN each have several bit patterns.
        values = np.where(np.isnan(values), np.nan, values + 0).astype(np.float32)
    elif values.dtype.kind in "biu":
        values = values.astype(np.int64)
    if values.ndim == 1 and values.itemsize in (4, 8):
        return mix(values.view(f"u{values.itemsize}"))
    rows = np.ascontiguousarray(values.reshape(len(values), -1))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64)


def numbered(hashes: np.ndarray, ties: np.ndarray | None = None) -> np.ndarray:
    """Makes equal hashes differ, by numbering them in the order of `ties` and then by position.

    The first of each keeps its value, so new examples change no earlier one's.
    """
    if np.diff(np.sort(hashes)).all():  # Testing for repeats is ten times faster than locating them.
        return hashes.copy()
    order = np.argsort(hashes, kind="stable") if ties is None else np.lexsort((ties, hashes))
    ranked, places = hashes[order], np.arange(len(hashes))
    starts = np.maximum.accumulate(np.where(np.r_[True, ranked[1:] != ranked[:-1]], places, 0))
    numbers = np.empty(len(hashes), np.uint64)
    numbers[order] = places - starts
    return np.where(numbers == 0, hashes, mix(hashes, numbers))
