"""The assignment of images to classes and splits, as read from either folders or a table."""

import collections
import dataclasses
import hashlib
import math
from collections.abc import Sequence
from pathlib import Path

from expkit.data.images.listing import composed

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclasses.dataclass(frozen=True)
class Files:
    """The images of one split, as parallel lists. `labels` and `groups` are None if the split has none."""

    paths: list[str]
    labels: list[str] | None = None
    groups: list[str] | None = None

    def select(self, rows: Sequence[int]) -> "Files":
        def pick(column: list[str]) -> list[str]:
            return [column[row] for row in rows]

        return Files(pick(self.paths), self.labels and pick(self.labels), self.groups and pick(self.groups))


@dataclasses.dataclass(frozen=True)
class Catalog:
    """The non-empty splits among 'train', 'validation' and 'test'. Paths are absolute or relative to `root`."""

    root: Path
    splits: dict[str, Files]


def divide(files: Files, validation: float, test: float, seed: int) -> dict[str, Files]:
    """Holds out the fractions `validation` and `test` of each class, and returns the resulting splits by name.

    Each count is rounded, and is at least one for a non-zero fraction, but one example of each class always remains for
    training. If there are groups, whole groups are counted and moved, and each belongs to its most common class.

    Files or groups are ranked by a hash of the seed and their name. The result therefore depends neither on the listing
    order nor on a library's random generator, and a new file displaces at most one other from each split. The test
    split is taken first, so `validation` does not affect it.
    """
    units = files.groups or files.paths
    strata: dict[str, list[str]] = collections.defaultdict(list)
    for unit, label in _labelled_units(files).items():
        strata[label].append(unit)
    salt = f"{seed}/"

    def rank(unit: str) -> bytes:
        return hashlib.blake2s((salt + composed(unit)).encode(errors="surrogateescape"), digest_size=8).digest()

    held_out: dict[str, str] = {}
    for members in strata.values():
        members.sort(key=rank)
        start = 0
        for split, fraction in (("test", test), ("validation", validation)):
            stop = min(start + share(fraction, len(members)), len(members) - 1)
            held_out.update(dict.fromkeys(members[start:stop], split))
            start = stop
    rows: dict[str, list[int]] = collections.defaultdict(list)
    for row, unit in enumerate(units):
        rows[held_out.get(unit, "train")].append(row)
    return {split: files.select(chosen) for split, chosen in rows.items()}


def share(fraction: float, count: float) -> int:
    """Returns `fraction * count` rounded to the nearest integer, and at least 1 unless `fraction` is 0."""
    return max(1, math.floor(fraction * count + 0.5)) if fraction else 0


def _labelled_units(files: Files) -> dict[str, str]:
    labels = files.labels or [""] * len(files.paths)
    if not files.groups:
        return dict(zip(files.paths, labels, strict=True))
    counts = collections.Counter(zip(files.groups, labels, strict=True))
    # The most common label sorts last and is kept.
    return dict(sorted(counts, key=lambda pair: (counts[pair], pair[1])))
