"""Some of the examples of another source."""

import dataclasses
import hashlib
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from expkit.data.identities import Identities
from expkit.data.indexed import IndexedSource
from expkit.data.padding import Padding
from expkit.data.source import Features, Source, untuned

_SCANNED_AT_ONCE = 256


class Part(Source):
    """Describes the examples of the source `full` that `mask` selects.

    Attributes:
        full: The whole source.
        rows: The places of the selected examples in `full`.
    """

    def __init__(self, full: Source, mask: np.ndarray) -> None:
        self.full, self.rows = full, np.flatnonzero(mask)
        fingerprint = hashlib.sha256(full.info.fingerprint.encode() + mask.tobytes()).hexdigest()[:16]
        self.info = dataclasses.replace(
            full.info, examples=len(self.rows), fingerprint=fingerprint, facts=full.facts_for(self.rows)
        )

    @property
    def only_copies(self) -> bool:
        return self.full.only_copies

    def labels(self) -> np.ndarray:
        return self.full.labels()[self.rows]

    def example_names(self) -> Sequence[str] | None:
        return self._selected(self.full.example_names())

    def example_groups(self) -> Sequence[Hashable] | None:
        return self._selected(self.full.example_groups())

    def example_strata(self) -> Sequence[Hashable] | None:
        return self._selected(self.full.example_strata())

    def _selected(self, column: Sequence[Any] | None) -> list[Any] | None:
        return None if column is None else [column[row] for row in self.rows.tolist()]

    def facts_for(self, rows: np.ndarray) -> dict[str, Any]:
        return self.full.facts_for(self.rows[rows])

    def overview(self, rows: np.ndarray | None) -> str:
        return self.full.overview(self.rows if rows is None else self.rows[rows])

    def identities(self) -> Identities:
        return self.full.identities().select(self.rows)

    def padding(self) -> Padding | None:
        return self.full.padding()

    def checksum(self) -> str:
        return self.full.checksum()

    def find_damage(self) -> str | None:
        return self.full.find_damage()


class Selection(Part, IndexedSource):
    """Keeps the references of the selected examples in memory: indices, or undecoded records for a streamed source."""

    def __init__(self, full: Source, mask: np.ndarray) -> None:
        super().__init__(full, mask)
        kept, start = [], 0
        with tf.device("CPU:0"):
            for references in untuned(full.ordered(len(mask), _SCANNED_AT_ONCE)):
                stop = start + len(tf.nest.flatten(references)[0])
                kept.append(_gather(references, np.flatnonzero(mask[start:stop])))
                start = stop
            self._references = tf.nest.map_structure(lambda *parts: tf.concat(parts, axis=0), *kept)

    def load(self, reference: tf.Tensor) -> Features:
        return self.full.load(_gather(self._references, reference))

    def load_batches(self, references: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
        return self.full.load_batches(references.map(lambda rows: _gather(self._references, rows)), batch_size)


class Remainder(Part):
    """A part for evaluation only. It skips the unselected examples as it reads, so it holds nothing in memory."""

    def __init__(self, full: Source, mask: np.ndarray) -> None:
        super().__init__(full, mask)
        self._mask = mask

    def shuffled(self, key: tf.Tensor, start: int, batch_size: int) -> tf.data.Dataset:
        raise NotImplementedError("What is left of an evaluation set is read in order.")

    def ordered(self, examples: int, batch_size: int) -> tf.data.Dataset:
        references = self.full.ordered(int(self.rows[examples - 1]) + 1, _SCANNED_AT_ONCE).unbatch()
        flagged = tf.data.Dataset.zip(references, tf.data.Dataset.from_tensor_slices(self._mask))
        return flagged.filter(lambda _, is_kept: is_kept).map(lambda reference, _: reference).batch(batch_size)

    def load(self, reference: tf.Tensor) -> Features:
        return self.full.load(reference)

    def load_batches(self, references: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
        return self.full.load_batches(references, batch_size)


def _gather(references: Any, rows: Any) -> Any:
    return tf.nest.map_structure(lambda part: tf.gather(part, rows), references)
