"""The hashes that identify examples, within a data set and across data sets."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import numpy.typing as npt

from expkit.data import chance, hashing


@dataclasses.dataclass(frozen=True)
class Identities:
    """The identity of each example of a source, in the order of `Source.ordered`. A hash of 0 matches nothing.

    Attributes:
        contents: uint64, a hash of its inputs, which copies share.
        bits: How unlikely it is that another example has those inputs by chance. See `chance`.
        places: uint64, a hash of which example of which data set it is. It recognises what `contents` cannot, such as
            a row of a few categories. Splits and folds of one data set agree on it.
        groups: uint64, a hash of its patient or other group.
        keys: uint64, the hashes that decide splits in place of `contents`, where the contents depend on settings.
        ties: Puts examples with equal keys into an order that does not depend on their position.
        later: The `contents` of a sample of the examples that only later epochs give. It may have any length.
    """

    contents: np.ndarray
    bits: np.ndarray
    places: np.ndarray
    groups: np.ndarray
    keys: np.ndarray | None = None
    ties: np.ndarray | None = None
    later: np.ndarray | None = None

    @classmethod
    def of(cls, contents: npt.ArrayLike, bits: npt.ArrayLike = chance.CERTAIN) -> "Identities":
        """Returns the identities of a whole data set without groups."""
        hashes = np.asarray(contents).astype(np.uint64)
        own_bits = np.broadcast_to(bits, hashes.shape).astype(np.uint8)
        places, doubtful = np.zeros_like(hashes), own_bits < chance.CERTAIN
        if doubtful.any():
            places[doubtful] = hashing.mix(hashes.sum(), hashing.numbered(hashes[doubtful]))
        return cls(hashes, own_bits, places, np.zeros_like(hashes))

    def __len__(self) -> int:
        return len(self.contents)

    def select(self, rows: np.ndarray | Sequence[int]) -> "Identities":
        columns = {name: own for name, own in vars(self).items() if own is not None and name != "later"}
        return dataclasses.replace(self, **{name: own[rows] for name, own in columns.items()})

    def grouped(self, groups: Iterable[Hashable] | None) -> "Identities":
        """Gives each example its group. 7, 7.0 and '7' are one group, as are 'P1' and 'p1', and '' is none."""
        if groups is None:
            return self
        names = list(map(_group_name, groups))
        if len(names) != len(self):
            raise ValueError(f"There are {len(names):,} groups for {len(self):,} examples.")
        return dataclasses.replace(self, groups=hashing.of_texts(names) * np.array(list(map(bool, names))))

    def marks(self) -> np.ndarray:
        """Returns the hashes that weights remember of these examples. A group makes a place redundant."""
        marks = np.concatenate([self.contents, np.where(self.groups > 0, self.groups, self.places)])
        return marks[marks > 0]

    def units(self) -> np.ndarray:
        """Returns a uint64 for each example, equal for all examples that copies and groups link, also indirectly.

        The number does not depend on the order of the examples. Adding examples changes it only if they link two units.
        """
        keys = self.contents if self.keys is None else self.keys
        is_certain = chance.is_ruled_out(self.bits, len(self)) & (self.contents > 0)
        units = np.where(is_certain, keys, hashing.numbered(keys, self.ties))
        units = np.where(self.groups > 0, self.groups, units)
        rows = np.flatnonzero(is_certain)
        rows = rows[np.argsort(self.contents[rows])]
        is_copy = (self.contents[rows[1:]] == self.contents[rows[:-1]]) & (units[rows[1:]] != units[rows[:-1]])
        if not is_copy.any():
            return units
        # Imported here because it takes a while, and is seldom needed.
        from scipy.sparse import coo_array, csgraph

        distinct, nodes = np.unique(units, return_inverse=True)
        pairs = nodes[rows[1:][is_copy]], nodes[rows[:-1][is_copy]]
        links = coo_array((np.ones(len(pairs[0]), bool), pairs), shape=(len(distinct),) * 2)
        parts = csgraph.connected_components(links, directed=False)[1]
        return distinct[np.unique(parts, return_index=True)[1]][parts[nodes]]


def _group_name(group: Hashable) -> str:
    text = group.decode(errors="surrogateescape") if isinstance(group, bytes) else str(group)
    return (text[:-2] if text.endswith(".0") and text[:-2].isdecimal() else text).strip().casefold()
