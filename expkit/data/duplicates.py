"""Finds the examples of one set that are copies of examples in another."""

import numpy as np

from expkit.data.source import Source


def originals(hashes: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """Returns for each hash the first place in `earlier` that has it, or -1. A hash of 0 matches nothing."""
    known, first = np.unique(earlier, return_index=True)
    if not known.size:
        return np.full(len(hashes), -1)
    places = np.searchsorted(known, hashes).clip(max=len(known) - 1)
    return np.where((known[places] == hashes) & (hashes != 0), first[places], -1)


def copies(source: Source, other: Source) -> list[tuple[str, str]]:
    """Returns the name of each example of `source` that `other` has too, with its name there."""
    own, theirs = source.content_hashes(), other.content_hashes()
    if own is None or theirs is None or not (rows := np.flatnonzero((found := originals(own, theirs)) >= 0)).size:
        return []
    names, other_names = (one.example_names() or range(one.info.examples) for one in (source, other))
    return [(str(names[row]), str(other_names[found[row]])) for row in rows.tolist()]
