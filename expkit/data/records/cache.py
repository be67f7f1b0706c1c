"""Keeps a stream in memory."""

import functools

import tensorflow as tf

from expkit.data.faults import reading
from expkit.data.indexed import IndexedSource, gather_batches
from expkit.data.records.source import RecordSource
from expkit.data.source import Features, untuned


class CachedSource(IndexedSource):
    """Reads a stream once, when it is first needed, and from then on serves it in full permutations.

    Examples of one size are kept decoded. Those of varying size are kept as records, which are far smaller.
    """

    def __init__(self, source: RecordSource) -> None:
        self.info = source.info
        self._source = source
        self._decoded = all(spec.shape.is_fully_defined() for spec in source.info.features.values())

    def load(self, reference: tf.Tensor) -> Features:
        stored = tf.nest.map_structure(lambda values: tf.gather(values, reference), self._stored)
        return stored if self._decoded else self._source.load(stored)

    def load_batches(self, references: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
        return gather_batches(self, references, batch_size)

    @property
    def only_copies(self) -> bool:
        return self._decoded and type(self).load is CachedSource.load

    def shuffled(self, key: tf.Tensor, start: int, batch_size: int) -> tf.data.Dataset:
        _ = self._stored  # Read now, outside any traced function.
        return super().shuffled(key, start, batch_size)

    def ordered(self, examples: int, batch_size: int) -> tf.data.Dataset:
        _ = self._stored
        return super().ordered(examples, batch_size)

    def find_damage(self) -> str | None:
        return self._source.find_damage()

    @functools.cached_property
    def _stored(self) -> Features | tf.Tensor:
        size = self.info.examples
        with tf.init_scope(), tf.device("CPU:0"), reading(self._source):
            everything = self._source.ordered(size, size)
            return next(iter(untuned(self._source.load_batches(everything, size) if self._decoded else everything)))
