"""Validates every file of a split before training starts, and collects statistics of its labels."""

import collections
import dataclasses
import functools
import hashlib
import logging
from pathlib import Path

import numpy as np

from expkit.data.hdf5.files import MISSING, Entry, Layout, opened
from expkit.data.hdf5.staging import state_of
from expkit.errors import UsageError

log = logging.getLogger(__name__)

SUFFIXES = (".hdf5", ".h5")
_MOST_CLASSES = 256


@dataclasses.dataclass
class Tally:
    """Statistics of one label over the files of a split.

    Attributes:
        counts: The number of positions that have each class. The class is the index for a one-hot label, and otherwise
            the value. None if the values are not integers, or if there are too many distinct values to be classes.
        missing: Whether the missing-label marker -1 occurs.
        times: Whether the label is a valid survival pair (event, time) in every file.
        by_file: The `counts` of each file, while that is not None.
    """

    shape: tuple[int, ...]
    one_hot: bool
    counts: collections.Counter[int] | None = dataclasses.field(default_factory=collections.Counter)
    missing: bool = False
    times: bool = True
    by_file: list[dict[int, int]] = dataclasses.field(default_factory=list)

    def add(self, array: np.ndarray, where: str) -> None:
        absent = array == MISSING
        self.missing |= bool(absent.any())
        self.times &= array.shape == (2,) and array[0] in (MISSING, 0, 1) and bool(array[1] >= 0 or absent[1])
        if self.one_hot:
            # The class axis is moved first, because NumPy is slow to reduce a short last axis.
            rows = np.ascontiguousarray(array.reshape(-1, array.shape[-1]).T)
            ones = rows == 1
            single = (ones.sum(axis=0) == 1) & (ones | (rows == 0)).all(axis=0)
            if not (single | (rows == MISSING).all(axis=0)).all():
                raise UsageError(f"{where} is marked one-hot, but has a position that is neither that nor all -1.")
            values, counts = np.arange(len(rows)), ones.sum(axis=1)
        elif self.counts is not None:
            values, counts = np.unique(array[~absent], return_counts=True)
            if np.any(values != values.astype(np.int64)) or len({*self.counts, *values.tolist()}) > _MOST_CLASSES:
                self.counts = None
        if self.counts is not None:
            self.by_file.append(dict(zip(map(int, values), map(int, counts), strict=True)))
            self.counts.update(self.by_file[-1])


@dataclasses.dataclass
class Survey:
    """The result of scanning the files of one split.

    Attributes:
        names: The sorted file names.
        subjects: The subject of each file.
        aliases: Maps each subject name, whether from a file name or from an attribute, to a file's place in `names`.
        size: The size of all arrays in memory, in bytes.
        layouts: The layout of each file, or None for a file that must be read through h5py.
    """

    folder: Path
    names: tuple[str, ...]
    schema: dict[str, Entry] = dataclasses.field(default_factory=dict)
    subjects: list[str] = dataclasses.field(default_factory=list)
    aliases: dict[str, int] = dataclasses.field(default_factory=dict)
    labels: dict[str, Tally] = dataclasses.field(default_factory=dict)
    size: int = 0
    fingerprint: str = ""
    layouts: list[Layout | None] = dataclasses.field(default_factory=list)

    @property
    def first(self) -> Path:
        return self.folder / self.names[0]


def survey(folder: Path, separate: tuple[str, ...]) -> Survey:
    """Scans the files in `folder`. The result is cached in this process until the files change."""
    try:
        entries = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise UsageError(f"{folder} cannot be read: {error.strerror}.") from None
    names = tuple(name for name in entries if name.lower().endswith(SUFFIXES))
    if not names:
        raise UsageError(f"{folder} has no .hdf5 files.")
    others = tuple(name for name in entries if not name.lower().endswith(SUFFIXES))
    return _survey(folder, names, others, separate, state_of(folder, names))


@functools.lru_cache(maxsize=4)
def _survey(
    folder: Path, names: tuple[str, ...], others: tuple[str, ...], separate: tuple[str, ...], state: str
) -> Survey:
    if others:
        log.warning("Leaving out %d item(s) that are not .hdf5 files, such as %s.", len(others), folder / others[0])
    found, digest = Survey(folder, names), hashlib.sha256()
    for place, name in enumerate(names):
        with opened(folder / name) as file:
            found.schema = found.schema or file.schema
            file.require(found.schema, found.first)
            found.subjects.append(file.subject)
            found.layouts.append(file.layout())
            found.aliases |= {file.subject: place, file.subject_in_name: place}
            found.size += file.size
            digest.update(repr((name, file.subject)).encode() + file.glimpse())
            for key, (array, one_hot) in file.labels(separate).items():
                found.labels.setdefault(key, Tally(array.shape, one_hot)).add(array, f"{folder / name}: /{key}")
                digest.update(array.tobytes())
    found.fingerprint = digest.hexdigest()
    return found
