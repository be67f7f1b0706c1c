"""The examples that a run's weights have seen, in its own training or in that of a parent or teacher."""

import dataclasses
import functools
import hashlib
import io
from pathlib import Path

import numpy as np

from expkit.errors import RunError
from expkit.storage import atomic

# Of a hash's 8 bytes. A million examples then take at most 14 MB, and scoring a million against them gives a false
# match once in 18,000 runs.
_BYTES = 7
_DROPPED = np.uint64(8 * (8 - _BYTES))
_NONE = np.zeros(0, np.uint64)


@dataclasses.dataclass(frozen=True, eq=False)
class Seen:
    """Two sets of `Identities.marks`, shortened and sorted.

    Attributes:
        labelled: The hashes of examples that were trained on with their targets.
        unlabelled: The hashes of examples whose inputs alone were used.
        unknown: Names the runs that have seen further examples, of which nothing is known.
    """

    labelled: np.ndarray = dataclasses.field(default_factory=_NONE.copy)
    unlabelled: np.ndarray = dataclasses.field(default_factory=_NONE.copy)
    unknown: tuple[str, ...] = ()

    @classmethod
    def of(cls, marks: np.ndarray, with_labels: bool) -> "Seen":
        own = _distinct(marks >> _DROPPED)
        return cls(labelled=own) if with_labels else cls(unlabelled=own)

    def __or__(self, other: "Seen") -> "Seen":
        labelled, unlabelled = _union(self.labelled, other.labelled), _union(self.unlabelled, other.unlabelled)
        unknown = tuple(sorted({*self.unknown, *other.unknown}))
        return Seen(labelled, unlabelled[~_are_in(unlabelled, labelled)], unknown)

    def __len__(self) -> int:
        return len(self.labelled) + len(self.unlabelled)

    def has(self, marks: np.ndarray, only_labelled: bool = False) -> np.ndarray:
        """Returns for each of these hashes whether it was seen. 0 never was."""
        short = marks >> _DROPPED
        return (marks > 0) & (
            _are_in(short, self.labelled) | _are_in(short, _NONE if only_labelled else self.unlabelled)
        )

    @functools.cached_property
    def name(self) -> str:
        """The name of its file, which is a hash of its contents."""
        digest = hashlib.sha256(repr((len(self.labelled), self.unknown)).encode())
        for marks in (self.labelled, self.unlabelled):
            digest.update(marks.astype("<u8", copy=False).data)
        return f"{digest.hexdigest()[:16]}.npz"

    def write(self, folder: Path) -> None:
        """Stores it once, however many checkpoints name it."""
        if not (folder / self.name).exists():
            sets = {name: _packed(getattr(self, name)) for name in ("labelled", "unlabelled")}
            np.savez(content := io.BytesIO(), unknown=np.array(self.unknown, str), allow_pickle=False, **sets)
            atomic.write_bytes(folder / self.name, content.getbuffer())

    @classmethod
    def read(cls, file: Path) -> "Seen":
        try:
            with np.load(file, allow_pickle=False) as stored:
                return cls(
                    _unpacked(stored["labelled"]), _unpacked(stored["unlabelled"]), tuple(stored["unknown"].tolist())
                )
        except Exception as error:  # NumPy and zipfile raise half a dozen kinds.
            raise RunError(f"{file}, which lists what the weights have seen, cannot be read: {error}") from None


def _distinct(marks: np.ndarray) -> np.ndarray:
    ranked = np.sort(marks)  # Several times faster than np.unique, which builds a hash table.
    return ranked[np.r_[True, ranked[1:] != ranked[:-1]]] if ranked.size else ranked


def _union(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return _distinct(np.concatenate([one, other])) if one.size and other.size else max(one, other, key=len)


def _are_in(marks: np.ndarray, ranked: np.ndarray) -> np.ndarray:
    if not ranked.size:
        return np.zeros(len(marks), bool)
    return ranked[np.searchsorted(ranked, marks).clip(max=len(ranked) - 1)] == marks


def _packed(marks: np.ndarray) -> np.ndarray:
    return marks.astype("<u8").view(np.uint8).reshape(-1, 8)[:, :_BYTES]


def _unpacked(rows: np.ndarray) -> np.ndarray:
    return np.pad(rows, ((0, 0), (0, 8 - _BYTES))).view("<u8").ravel()
