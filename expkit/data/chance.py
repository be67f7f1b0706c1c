"""Estimates how unlikely it is that two different examples have the same inputs.

A table of a few categories repeats rows by chance. They are no copies, and a score without them would be biased towards
rare rows. The unit is the bit: an example with b bits equals another with a probability of 2 ** -b.
"""

import itertools
from collections.abc import Iterable

import numpy as np

CERTAIN = 64.0
# An input with at most this many values is taken column by column.
MOST_COLUMNS = 256

# A match counts as a copy if chance explains fewer than one in 2 ** _MARGIN. That leaves room for dependent columns.
_MARGIN = 10
_BITS_OF_A_LETTER = 1.5
_BITS_OF_A_PIXEL = 4
_BITS_OF_A_COLOUR = 24
_LONGEST_CATEGORY = 24  # Letters, on average.
_MOST_DECIMALS = 6


def is_ruled_out(bits: np.ndarray, among: int) -> np.ndarray:
    """Returns for each example whether chance is ruled out, if an equal example turns up `among` so many others."""
    return bits >= min(CERTAIN, np.log2(max(among, 1)) + _MARGIN)


def bits_of_columns(columns: Iterable[np.ndarray], contents: np.ndarray) -> np.ndarray:
    """Returns the bits of each row, as if the columns were independent.

    A value is as likely as it is frequent among the rows with other `contents`, so that copies do not make each other
    look common. A value that none of those has is as likely as the column's precision allows.
    """
    columns = list(columns)
    if any(total >= CERTAIN for total in itertools.accumulate(map(_fewest_bits, columns))):
        return np.full(len(contents), CERTAIN)
    _, first, distinct, repeats = np.unique(contents, return_index=True, return_inverse=True, return_counts=True)
    others, bits = np.maximum(len(contents) - repeats, 1), np.zeros(len(first))
    for column in columns:
        values, codes = _coded(column[first])
        elsewhere = np.bincount(codes, repeats)[codes] - repeats
        if values.dtype.kind in "biuf":  # A lone row cannot show a column's range, so that is taken to start at 0.
            rarest = np.full(len(values), _rarest_number(np.union1d(values, [0]) if len(first) == 1 else values))
        else:
            rarest = _rarest_text(values, len(first), len(contents))
        bits -= np.log2(np.maximum(elsewhere / others, rarest[codes]))
        if bits.min() >= CERTAIN:
            break
    return np.minimum(bits, CERTAIN)[distinct]


def bits_of_arrays(values: np.ndarray) -> np.ndarray:
    """Returns the bits of each picture or other large array, from how many values differ from its first pixel."""
    flat = values.reshape(len(values), -1, values.shape[-1] if values.ndim > 3 else 1)
    varying = _BITS_OF_A_PIXEL * np.count_nonzero(flat != flat[:, :1], axis=(1, 2))
    has_colour = (flat[:, 0] != flat[:, 0, :1]).any(axis=1)  # Blank pictures are black, white or grey.
    return np.minimum(varying + _BITS_OF_A_COLOUR * has_colour, CERTAIN)


def _fewest_bits(column: np.ndarray) -> float:
    """Returns a lower bound on the bits that a column of floats gives every row. It is far faster than exact bits."""
    if column.dtype.kind != "f" or len(column) < 2:
        return 0.0
    values, counts = np.unique(column, return_counts=True)
    return -np.log2(max(counts.max() / len(column), _rarest_number(values)))


def _coded(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct values, and each entry's place among them."""
    if column.dtype.kind in "biuf":
        return np.unique(column, return_inverse=True)
    places: dict[object, int] = {}
    codes = np.fromiter((places.setdefault(value, len(places)) for value in column.tolist()), np.int64)
    return np.array(list(places), object), codes


def _rarest_number(values: np.ndarray) -> float:
    """Returns one over the number of values that the column's range and its decimals allow."""
    finite = values[np.isfinite(values)].astype(np.float64)
    if len(finite) < 2:
        return 1 / len(values)
    span, noise = finite[-1] - finite[0], np.abs(finite) * np.finfo(np.float32).eps
    for decimals in range(_MOST_DECIMALS + 1):
        if all((np.abs(finite[:n] - finite[:n].round(decimals)) <= noise[:n]).all() for n in (100, None)):
            return 1 / (span * 10**decimals + 1)
    return min(1 / len(values), noise.max() / span)


def _rarest_text(values: np.ndarray, distinct_rows: int, rows: int) -> np.ndarray:
    """Free text is as unlikely as it is long. A category that occurs once is merely rare."""
    letters = np.array([len(value if isinstance(value, bytes) else str(value)) for value in values])
    is_free = 2 * len(values) > (distinct_rows if letters.mean() > _LONGEST_CATEGORY else rows)
    return np.minimum(1 / len(values), 2 ** -np.minimum(_BITS_OF_A_LETTER * letters * is_free, CERTAIN))
