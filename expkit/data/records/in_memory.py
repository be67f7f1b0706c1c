"""Holds a streamed source in memory."""

import functools

import tensorflow as tf

from expkit.data.faults import reading
from expkit.data.identities import Identities
from expkit.data.indexed import IndexedSource, gather_batches
from expkit.data.records.source import RecordSource
from expkit.data.source import Features, untuned


class CachedSource(IndexedSource):
    """Holds a `RecordSource` in memory, so that every training epoch is a full permutation.

    The files are read once, on first use. If every feature has a fixed shape, examples are stored decoded. Otherwise
    they are stored as undecoded records, which are much smaller, and are decoded on each load.

    Args:
        source: The source to cache. Its `info` is used unchanged.
    """

    def __init__(self, source: RecordSource) -> None:
        self.info = source.info
        self._source = source
        self._decoded = all(spec.shape.is_fully_defined() for spec in source.info.features.values())

    def load(self, reference: tf.Tensor) -> Features:
        """Returns the example at a scalar index. If examples are stored decoded, it also accepts a batch of indices."""
        stored = tf.nest.map_structure(lambda values: tf.gather(values, reference), self._stored)
        return stored if self._decoded else self._source.load(stored)

    def load_batches(self, references: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
        """Turns batches of indices into batches of examples, gathering whole batches at once."""
        return gather_batches(self, references, batch_size)

    @property
    def only_copies(self) -> bool:
        """True if examples are stored decoded, unless a subclass overrides `load`."""
        return self._decoded and type(self).load is CachedSource.load

    def shuffled(self, key: tf.Tensor, start: int, batch_size: int) -> tf.data.Dataset:
        """Fills the cache if necessary, and returns endless batches of shuffled indices from position `start`."""
        _ = self._stored  # Read now, outside any traced function.
        return super().shuffled(key, start, batch_size)

    def ordered(self, examples: int, batch_size: int) -> tf.data.Dataset:
        """Fills the cache if necessary, and returns the indices from 0 to `examples - 1` in batches."""
        _ = self._stored
        return super().ordered(examples, batch_size)

    def identities(self) -> Identities:
        """Returns the wrapped source's identities, for which the files are not read a second time."""
        self._source.identify_from(self)
        return self._source.identities()

    def checksum(self) -> str:
        self._source.identify_from(self)  # The wrapped source's checksum may come from that pass.
        return self._source.checksum()

    def find_damage(self) -> str | None:
        """Returns the result of the wrapped source's `find_damage`."""
        return self._source.find_damage()

    @functools.cached_property
    def _stored(self) -> Features | tf.Tensor:
        size = self.info.examples
        with tf.init_scope(), tf.device("CPU:0"), reading(self._source):
            everything = self._source.ordered(size, size)
            return next(iter(untuned(self._source.load_batches(everything, size) if self._decoded else everything)))
