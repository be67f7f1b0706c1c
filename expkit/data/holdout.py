"""expkit's own validation and test splits, for data that comes without them."""

import collections
import hashlib
import math
from collections.abc import Hashable, Sequence

import numpy as np

from expkit.data import hashing

DEFAULT_VALIDATION = 0.2
_FEW_STRATA = 100
_NAMES = np.array(["train", "validation", "test"], object)
_TRAIN, _VALIDATION, _TEST = range(3)


def by_content(
    units: np.ndarray, strata: Sequence[Hashable], validation: float, test: float, seed: int, every_stratum: bool
) -> list[str]:
    """Returns the split of each example, from its `Identities.units`.

    Each unit draws a number from its own hash, and that alone decides its split. So no example moves when others are
    added, removed, sorted or renamed, and a run without labels holds out what one with labels does. The price is that
    the fractions hold only on average. Two exceptions matter for tiny data: every stratum keeps a unit for training,
    and a split that would be empty takes one if a stratum can spare it.

    Args:
        every_stratum: A split also takes one of each stratum that it lacks, if those are few, so that scores such as
            AUC exist. That depends on the labels, so it is for data that is never read without them.
    """
    draws = hashing.mix(units, seed) / 2.0**64
    splits = np.where(draws < validation, _VALIDATION, np.where(1 - draws < test, _TEST, _TRAIN))
    numbers = {stratum: number for number, stratum in enumerate(dict.fromkeys(strata))}
    kinds = np.fromiter(map(numbers.__getitem__, strata), np.int64)

    def untrained(splits: np.ndarray) -> np.ndarray:
        return np.bincount(kinds[splits == _TRAIN], minlength=len(numbers))[kinds] == 0

    rows = np.flatnonzero(untrained(splits))
    rows = rows[np.argsort(-draws[rows])]
    splits[np.isin(units, units[rows[np.unique(kinds[rows], return_index=True)[1]]])] = _TRAIN
    for split, fraction, order in ((_TEST, test, -draws), (_VALIDATION, validation, draws)):
        parts = kinds if every_stratum and len(numbers) <= _FEW_STRATA else np.zeros_like(kinds)
        lacking = np.flatnonzero(np.bincount(parts[splits == split], minlength=parts.max(initial=-1) + 1) == 0)
        for part in lacking if fraction else ():
            rows = np.flatnonzero((parts == part) & (splits == _TRAIN))
            for row in rows[np.argsort(order[rows])] if split not in splits[parts == part] else ():
                moved = np.where(units == units[row], split, splits)
                if not untrained(moved).any():
                    splits = moved
                    break
    return _NAMES[splits].tolist()


def by_time(times: np.ndarray, validation: float, test: float) -> list[str]:
    """Returns the split of each example: the latest test, and those before validate. Equal times stay together."""
    distinct, places, counts = np.unique(times, return_inverse=True, return_counts=True)
    later, splits, stop = np.cumsum(counts[::-1])[::-1], np.full(len(distinct), _TRAIN), len(distinct)
    for split, fraction, total in ((_TEST, test, test), (_VALIDATION, validation, validation + test)):
        if fraction and stop > 1:
            start = 1 + int(np.abs(later[1:stop] - total * len(times)).argmin())
            splits[start:stop], stop = split, start
    return _NAMES[splits[places]].tolist()


def by_name(names: Sequence[str], strata: Sequence[str], validation: float, test: float, seed: int) -> list[str]:
    """Returns the split of each example, for a run whose record says that it was divided by names.

    The fractions are those of each stratum, whose names are ranked by a hash. A name that several examples share
    counts towards their most common stratum.
    """
    counts = collections.Counter(zip(names, strata, strict=True))
    members = collections.defaultdict(list)
    for name, stratum in dict(sorted(counts, key=lambda pair: (counts[pair], pair[1]))).items():
        members[stratum].append(name)

    def rank(name: str) -> bytes:
        return hashlib.blake2s(f"{seed}/{name}".encode(errors="surrogateescape"), digest_size=8).digest()

    held_out: dict[str, str] = {}
    for own in members.values():
        own.sort(key=rank)
        start = 0
        for split, fraction in (("test", test), ("validation", validation)):
            stop = min(start + share(fraction, len(own)), len(own) - 1)
            held_out.update(dict.fromkeys(own[start:stop], split))
            start = stop
    return [held_out.get(name, "train") for name in names]


def share(fraction: float, count: float) -> int:
    """Returns `fraction * count` rounded to the nearest integer, and at least 1 unless `fraction` is 0."""
    return max(1, math.floor(fraction * count + 0.5)) if fraction else 0
