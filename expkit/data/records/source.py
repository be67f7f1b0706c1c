"""Sources that stream records from files."""

import abc
import dataclasses
import itertools
from collections.abc import Sequence

import tensorflow as tf

from expkit.data.faults import ENDS_EARLY, cause, require
from expkit.data.order import permutations, shuffle
from expkit.data.source import Features, Source, untuned
from expkit.errors import UsageError
from expkit.randomness import fold
from expkit.runtime import machine

# These decide the order, so they are constants and owe nothing to the machine.
_BUFFER_BYTES = 512 * 2**20
_MIN_BUFFER_RECORDS = 64
_OPEN_FILES = 16

_GROUP_BYTES = 2**21  # Each open file holds a group of records in memory, and 48 files can be open or opening.

READ_BYTES = 2**18  # TensorFlow's default, which it announces on the console unless it is given.


@dataclasses.dataclass(frozen=True)
class Shard:
    """A file that holds exactly `records` records, of which those in `[start, stop)` belong to the split."""

    path: str
    records: int
    start: int = 0
    stop: int | None = None

    @property
    def examples(self) -> int:
        return (self.records if self.stop is None else self.stop) - self.start


class RecordSource(Source):
    """Streams files of records. Each epoch mixes the files in a fresh order and passes them through a buffer.

    Set `info` and `shards`, and write `decode`. Override `records` unless the files are uncompressed TFRecords.
    """

    shards: Sequence[Shard]

    @abc.abstractmethod
    def decode(self, record: tf.Tensor) -> Features:
        """Returns the example in a scalar string, as `info.features` describes it. Traced into a graph."""

    def records(self, path: tf.Tensor) -> tf.data.Dataset:
        """Returns one file's records as scalar strings, always in the same order."""
        return tf.data.TFRecordDataset(path, buffer_size=READ_BYTES)

    def record_bytes(self) -> float:
        """Returns the mean size of a record in memory, which sizes the buffer. Override it for compressed files."""
        try:
            total = sum(tf.io.gfile.stat(str(shard.path)).length for shard in self.shards)
        except tf.errors.OpError as error:
            raise UsageError(f"Cannot read the data: {cause(error)}") from None
        return total / sum(shard.records for shard in self.shards)

    def load(self, reference: tf.Tensor) -> Features:
        example, specs = self.decode(reference), self.info.features
        found = {name: value.dtype.name for name, value in example.items()}
        declared = {name: spec.dtype.name for name, spec in specs.items()}
        if found != declared:
            raise UsageError(f"{type(self).__name__}.decode returns {found}, but the data set declares {declared}.")
        return {name: tf.ensure_shape(example[name], spec.shape) for name, spec in specs.items()}

    def shuffled(self, key: tf.Tensor, start: int, batch_size: int) -> tf.data.Dataset:
        table, size = _columns(self._used_shards(), self.record_bytes()), self.info.examples
        files = len(table[0])
        buffer_size = min(size, max(_MIN_BUFFER_RECORDS, int(_BUFFER_BYTES / max(self.record_bytes(), 64))))

        def epoch(number: tf.Tensor) -> tf.data.Dataset:
            order = permutations(fold(key, number, 0), files)
            shards = tf.data.Dataset.from_tensor_slices(tuple(tf.gather(column, order) for column in table))
            open_files = min(files, _OPEN_FILES)
            records = shards.interleave(self._counted, open_files, num_parallel_calls=open_files, deterministic=True)
            return shuffle(records, fold(key, number, 1), buffer_size)

        records = tf.data.Dataset.counter(start // size).flat_map(epoch).skip(start % size)
        return records.batch(batch_size, drop_remainder=True)

    def ordered(self, examples: int, batch_size: int) -> tf.data.Dataset:
        return self._in_order(self._used_shards()).take(examples).batch(batch_size)

    def find_damage(self) -> str | None:
        # Reading alone is much faster than decoding, and finds the commoner faults.
        for decoding, shard in itertools.product((False, True), self._used_shards()):
            records = self._in_order([shard])
            if decoding:
                records = records.map(self.load, num_parallel_calls=machine.cores())
            try:
                for _ in untuned(records.map(lambda _: 0).batch(4096)):
                    pass
            except tf.errors.OpError as error:
                if decoding:
                    return f"{shard.path} cannot be decoded: {self.explain(shard, error)}"
                return f"{shard.path} cannot be read: {cause(error)}"
        return None

    def explain(self, shard: Shard, error: tf.errors.OpError) -> str:
        """Says why a shard that can be read failed to decode. Override it to name the record and the key."""
        return cause(error)

    def _used_shards(self) -> list[Shard]:
        total = sum(shard.examples for shard in self.shards)
        if total != self.info.examples:
            raise UsageError(f"{type(self).__name__} declares {self.info.examples} examples, but its shards {total}.")
        return [shard for shard in self.shards if shard.examples]

    def _in_order(self, shards: Sequence[Shard]) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensor_slices(_columns(shards, self.record_bytes())).flat_map(self._counted)

    def _counted(
        self, path: tf.Tensor, records: tf.Tensor, start: tf.Tensor, examples: tf.Tensor, group: tf.Tensor
    ) -> tf.data.Dataset:
        """Returns the split's share of one file, and fails if the file holds more or fewer than `records`."""

        def check(number: tf.Tensor, batch: tf.Tensor) -> tf.Tensor:
            found = tf.size(batch, tf.int64)
            expected = tf.minimum(records - number * group, group)
            complaint = tf.where(found < expected, ENDS_EARLY, "holds more records")
            words = [path, complaint, "than the", tf.as_string(records), "that the data set declares."]
            require(found == expected, tf.strings.join(words, " "))
            return batch

        # The empty group exposes a file that ends early, just after a full group. Not `from_tensors`, for whose sake
        # op determinism would take every thread and all reading ahead out of the pipeline.
        empty = tf.data.Dataset.from_tensor_slices(tf.zeros([1, 0], tf.string))
        groups = self.records(path).batch(group).concatenate(empty)
        return groups.enumerate().map(check).unbatch().skip(start).take(examples)


def _columns(shards: Sequence[Shard], record_bytes: float) -> tuple[tf.Tensor, ...]:
    """Returns the arguments of `RecordSource._counted`, with a row for each shard."""
    # Records are counted in groups whose size does not divide their number. The last group is then short, so a
    # surplus shows before the last record is handed on: no reader asks for one more after that.
    least = min(16, max(2, int(_GROUP_BYTES / max(record_bytes, 1))))
    groups = [next(size for size in itertools.count(least) if shard.records % size) for shard in shards]
    numbers = [s.records for s in shards], [s.start for s in shards], [s.examples for s in shards], groups
    return tf.constant([str(shard.path) for shard in shards]), *(tf.constant(column, tf.int64) for column in numbers)
