"""A fraction of a labelled data set, for experiments with few labels."""

import dataclasses
import hashlib
import logging
from collections.abc import Hashable, Sequence
from typing import Annotated, Any

import numpy as np
import tensorflow as tf

from expkit.data.faults import reading
from expkit.data.images.catalog import share
from expkit.data.indexed import IndexedSource
from expkit.data.order import permutations
from expkit.data.source import Features, Source, untuned
from expkit.errors import UsageError
from expkit.parameters import DatasetFactory, Range
from expkit.randomness import fold
from expkit.registry import register

log = logging.getLogger(__name__)

# Makes the selection independent of a run's other random streams, even if `seed` equals `Experiment.seed`.
_STREAM = 0x5AB5E7
_SCANNED_AT_ONCE = 256


@register("dataset")
def subset(
    source: DatasetFactory,
    fraction: Annotated[float, Range(above=0, at_most=1)] = 1.0,
    seed: Annotated[int, Range(at_least=0, below=2**32)] = 0,
    equal_classes: bool = False,
) -> Source:
    """A fraction of each class of another data set.

    For a given seed, a smaller fraction is a subset of every larger one.

    Args:
        source: The data set to sample from. It must give one labelled split.
        fraction: The fraction of each class to keep. The count is rounded, and is at least one example per class.
        seed: The seed that selects the examples. `Experiment.seed` does not affect the selection.
        equal_classes: Whether to take the same number from each class instead of keeping the class proportions. A class
            with too few examples contributes all of them.
    """
    whole = source()
    if not isinstance(whole, Source):
        raise UsageError(f"dataset.subset.source must give one split, and {source!r} does not.")
    if fraction == 1 and not equal_classes:
        return whole
    label = whole.info.features.get("label")
    if label is None or not whole.info.class_names or label.shape.rank != 0:
        raise UsageError(f"dataset.subset takes a fraction of each class, but {source!r} has no class labels.")
    with reading(whole):
        labels = whole.labels()
        chosen = Selection(whole, _choose(labels, fraction, seed, equal_classes))
    log.info("Using %s of the %s labelled examples.", f"{chosen.info.examples:,}", f"{len(labels):,}")
    return chosen


def _choose(labels: np.ndarray, fraction: float, seed: int, equal_classes: bool) -> np.ndarray:
    """Returns a mask that selects the first examples of each class in a seeded order, so that subsets are nested."""
    order = permutations(fold(seed, _STREAM), len(labels)).numpy()
    by_class = order[np.argsort(labels[order], kind="stable")]
    counts = np.unique(labels, return_counts=True)[1]
    mask = np.zeros(len(labels), bool)
    for members in np.split(by_class, np.cumsum(counts)[:-1]):
        mask[members[: share(fraction, counts.mean() if equal_classes else len(members))]] = True
    return mask


class Selection(IndexedSource):
    """Keeps the references of the selected examples in memory: indices, or undecoded records for a streamed source.

    Attributes:
        rows: The places of the selected examples in `whole`.
    """

    def __init__(self, whole: Source, mask: np.ndarray) -> None:
        self._whole, self.rows = whole, np.flatnonzero(mask)
        kept, start = [], 0
        with tf.device("CPU:0"):
            for references in untuned(whole.ordered(len(mask), _SCANNED_AT_ONCE)):
                stop = start + len(tf.nest.flatten(references)[0])
                kept.append(_gather(references, np.flatnonzero(mask[start:stop])))
                start = stop
            self._references = tf.nest.map_structure(lambda *parts: tf.concat(parts, axis=0), *kept)
        fingerprint = hashlib.sha256(whole.info.fingerprint.encode() + mask.tobytes()).hexdigest()[:16]
        self.info = dataclasses.replace(
            whole.info, examples=len(self.rows), fingerprint=fingerprint, facts=whole.facts_for(self.rows)
        )

    def load(self, reference: tf.Tensor) -> Features:
        return self._whole.load(_gather(self._references, reference))

    def load_batches(self, references: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
        return self._whole.load_batches(references.map(lambda rows: _gather(self._references, rows)), batch_size)

    @property
    def only_copies(self) -> bool:
        return self._whole.only_copies

    def labels(self) -> np.ndarray:
        return self._whole.labels()[self.rows]

    def example_names(self) -> Sequence[str] | None:
        return self._selected(self._whole.example_names())

    def example_groups(self) -> Sequence[Hashable] | None:
        return self._selected(self._whole.example_groups())

    def example_strata(self) -> Sequence[Hashable] | None:
        return self._selected(self._whole.example_strata())

    def _selected(self, column: Sequence[Any] | None) -> list[Any] | None:
        return None if column is None else [column[row] for row in self.rows.tolist()]

    def facts_for(self, rows: np.ndarray) -> dict[str, Any]:
        return self._whole.facts_for(self.rows[rows])

    def overview(self, rows: np.ndarray | None) -> str:
        return self._whole.overview(self.rows if rows is None else self.rows[rows])

    def content_hashes(self) -> np.ndarray | None:
        hashes = self._whole.content_hashes()
        return None if hashes is None else hashes[self.rows]

    def checksum(self) -> str:
        return self._whole.checksum()

    def find_damage(self) -> str | None:
        return self._whole.find_damage()


def _gather(references: Any, rows: Any) -> Any:
    return tf.nest.map_structure(lambda part: tf.gather(part, rows), references)
