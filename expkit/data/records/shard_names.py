"""Reads from the names of shards whether one is missing or there twice, as after an interrupted copy."""

import collections
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

COMPRESSED = r"(\.(gz|gzip|zlib|zz|z|deflate))?"

_ONE_OF = re.compile(r"(\d+)[-_.]?of[-_.]?(\d+)", re.IGNORECASE)
_FIRST_YEAR = 1900
_MOST_MISSING = 100_000


class Series(NamedTuple):
    """Names that differ by a shard's number.

    Attributes:
        members: The number and the name of each, sorted.
        around: What precedes and follows the number in the first name.
        width: The number of digits to which numbers are padded.
        totals: The numbers of shards that names such as train-00000-of-00004 state.
    """

    members: list[tuple[int, str]]
    around: tuple[str, str]
    width: int
    totals: frozenset[int]

    def doubled(self) -> tuple[str, str] | None:
        """Returns two names that cannot both belong to the data."""
        pairs = itertools.pairwise(self.members)
        clashes = ((a, b) for (one, a), (other, b) in pairs if one == other or _total(a) != _total(b))
        return next(clashes, None)

    def missing(self) -> Iterator[str]:
        present = {number for number, _ in self.members}
        absent = (number for number in self._expected(sorted(present)) if number not in present)
        return (f"{self.around[0]}{n:0{self.width}}{self.around[1]}" for n in itertools.islice(absent, _MOST_MISSING))

    def _expected(self, numbers: list[int]) -> range:
        first, last = numbers[0], numbers[-1]
        if self.totals:
            total = max(self.totals)
            start = int(first > 0 and last >= total)  # Some writers count from 1.
            return range(start, max(start + total, last + 1))
        step = math.gcd(*(number - first for number in numbers))
        if step >= 10 and not first % step:  # Each is named after its first record.
            return range(first, last + 1, step)
        if first <= 1 or last < 2 * len(numbers):
            return range(min(first, 1), last + 1)
        # A split may continue the numbers of another. Years, dates and scattered identifiers are no count.
        return range(first, last + 1) if first < _FIRST_YEAR and last - first < 2 * len(numbers) else range(0)


def series(names: Sequence[str]) -> list[Series]:
    """Groups names by what they have besides a shard's number. A name without a number counts as number 0."""
    alike = collections.defaultdict[tuple[str, ...], list[str]](list)
    for name in names:
        stated = _ONE_OF.search(name)
        alike[(name[: stated.start()], "of") if stated else (outline(name),)].append(name)
    return [found for group in alike.values() for found in _divided(group)]


def outline(name: str) -> str:
    """Returns a name without its numbers and the ending of its compression."""
    return re.sub(r"\d+", "/", re.sub(f"{COMPRESSED}$", "", name, flags=re.IGNORECASE))


def _divided(names: list[str]) -> Iterator[Series]:
    """Of several numbers in a name, the shard's is the first that tells all names apart, as in train07-2071.tfrec.

    If there is none, as in fold1-part0, it is the last that varies, and the others tell the series apart.
    """
    if _total(names[0]) is not None:
        yield _series([(stated.span(1), name) for name in names if (stated := _ONE_OF.search(name))])
        return
    rows = [list(re.finditer(r"\d+", name)) for name in names]
    counts = [len({int(digits[0]) for digits in column}) for column in zip(*rows, strict=True)]
    if max(counts, default=1) == 1:
        yield Series([(0, name) for name in names], ("", ""), 0, frozenset())
        return
    is_one = len(names) in counts
    place = counts.index(len(names)) if is_one else max(at for at, count in enumerate(counts) if count > 1)
    groups = collections.defaultdict[tuple[int, ...], list[tuple[tuple[int, int], str]]](list)
    for row, name in zip(rows, names, strict=True):
        groups[() if is_one else tuple(int(digits[0]) for digits in row[:place])].append((row[place].span(), name))
    yield from map(_series, groups.values())


def _series(spans: list[tuple[tuple[int, int], str]]) -> Series:
    """Takes each name with the span of its shard's number."""
    members = sorted((int(name[start:stop]), name) for (start, stop), name in spans)
    (start, stop), name = spans[0]
    width = min(stop - start for (start, stop), _ in spans)
    is_padded = any(name[start] == "0" for (start, _), name in spans)
    totals = frozenset(total for _, name in spans if (total := _total(name)) is not None)
    return Series(members, (name[:start], name[stop:]), width if is_padded else 0, totals)


def _total(name: str) -> int | None:
    return int(stated[2]) if (stated := _ONE_OF.search(name)) else None
