"""Sources that stream records from files."""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
import xxhash

from expkit.data import census, hashing
from expkit.data.faults import ENDS_EARLY, cause, require
from expkit.data.order import permutations, shuffle
from expkit.data.source import Features, Source, glimpse, take_census, untuned
from expkit.errors import UsageError
from expkit.randomness import fold
from expkit.runtime import machine
from expkit.storage import file_index

# These affect the order of examples, so they must not depend on the machine.
_BUFFER_BYTES = 512 * 2**20
_MIN_BUFFER_RECORDS = 64
_OPEN_FILES = 16

_GROUP_BYTES = 2**21  # Each open file holds a group of records in memory, and 48 files can be open or opening.

READ_BYTES = 2**18  # TensorFlow's default, which it announces on the console unless it is given.


@dataclasses.dataclass(frozen=True)
class Shard:
    """One file of a `RecordSource`, and the range of its records that belongs to the split.

    Attributes:
        path: The file's path.
        records: The exact number of records in the whole file. Reading fails if the file holds more or fewer.
        start: The index of the first record that belongs to the split.
        stop: The index after the last record that belongs to the split. None means the end of the file.
    """

    path: str
    records: int
    start: int = 0
    stop: int | None = None

    @property
    def examples(self) -> int:
        """The number of records that belong to the split."""
        return (self.records if self.stop is None else self.stop) - self.start


class RecordSource(Source):
    """Base class for data sets that are streamed from files of records.

    A subclass sets `info` and `shards`, and implements `decode`. It also overrides `records` unless the files are
    uncompressed TFRecords. References are undecoded records. Each training epoch interleaves the files in a new order,
    and passes the records through a shuffle buffer of about 512 MiB.

    Attributes:
        shards: The files of the split. Their `examples` must add up to `info.examples`.
    """

    shards: Sequence[Shard]
    _taken: census.Census | None = None

    @abc.abstractmethod
    def decode(self, record: tf.Tensor) -> Features:
        """Decodes a scalar string into one example, as `info.features` describes it. Traced into a `tf.data` graph."""

    def records(self, path: tf.Tensor) -> tf.data.Dataset:
        """Returns the records of the file at the scalar string `path`, as scalar strings in a fixed order."""
        return tf.data.TFRecordDataset(path, buffer_size=READ_BYTES)

    def record_bytes(self) -> float:
        """Returns the mean size of a record in memory, in bytes, which determines the length of the shuffle buffer.

        The default estimates it from the file sizes, so override it for compressed files.
        """
        try:
            total = sum(tf.io.gfile.stat(str(shard.path)).length for shard in self.shards)
        except tf.errors.OpError as error:
            raise UsageError(f"Cannot read the data: {cause(error)}") from None
        return total / sum(shard.records for shard in self.shards)

    def load(self, reference: tf.Tensor) -> Features:
        """Calls `decode`, and checks the names, dtypes and shapes of its result against `info.features`."""
        example, specs = self.decode(reference), self.info.features
        found = {name: value.dtype.name for name, value in example.items()}
        declared = {name: spec.dtype.name for name, spec in specs.items()}
        if found != declared:
            raise UsageError(f"{type(self).__name__}.decode returns {found}, but the data set declares {declared}.")
        return {name: tf.ensure_shape(example[name], spec.shape) for name, spec in specs.items()}

    def shuffled(self, key: tf.Tensor, start: int, batch_size: int) -> tf.data.Dataset:
        """Returns endless batches of shuffled records from position `start`.

        Starting in the middle of an epoch reads that epoch's earlier records, but does not decode them.
        """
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
        """Returns the first `examples` records in batches, in the order of `shards`. The last batch may be smaller."""
        return self._in_order(self._used_shards()).take(examples).batch(batch_size)

    def find_damage(self) -> str | None:
        """Returns an error message that names a shard that cannot be read or decoded, or None if there is none."""
        # All shards are read before any is decoded, because reading is much faster and finds the more common errors.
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
        """Returns the reason why a readable shard failed to decode. Override it to name the record and the key."""
        return cause(error)

    def identify_from(self, copy: Source) -> None:
        """Computes the examples' identities from a `copy` of the data in memory, unless they are known already."""
        self._census(copy)

    def _census(self, through: Source | None = None) -> census.Census:
        """Reads the records only if their files have changed. `through` is a copy in memory to read in their place."""
        if self._taken is None:
            self._taken = census.remembered(self._state(), lambda: self._placed(take_census(through or self)))
        return self._taken

    def _state(self) -> object:
        """Returns a cache key that changes with the files and their decoding, or None if there is no reliable key."""
        shards = self._used_shards()
        paths = [str(shard.path) for shard in shards]
        try:
            if any("://" in path for path in paths):
                files: object = [(path, (found := tf.io.gfile.stat(path)).length, found.mtime_nsec) for path in paths]
            else:
                files = file_index.joint_stamp(paths)
        except (OSError, tf.errors.OpError):  # Reading will name the fault.
            return None
        return files and (files, [(shard.start, shard.examples) for shard in shards], self._decoding())

    def _decoding(self) -> object:
        """Returns a cache key that changes with `decode`. A user's own `decode` is judged by its first results."""
        return self.info.fingerprint, glimpse(self)

    def _placed(self, found: census.Census) -> census.Census:
        return found._replace(identities=dataclasses.replace(found.identities, places=self._places(_file_hash)))

    def _places(self, file_hash: Callable[[str], int]) -> np.ndarray:
        """Returns a hash of each example's file and its index in that file, on which all slices agree."""
        shards = self._used_shards()
        return np.concatenate([hashing.mix(file_hash(str(s.path)), s.start + np.arange(s.examples)) for s in shards])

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
        """Returns the records of one file that belong to the split. Fails unless the file holds exactly `records`."""

        def check(number: tf.Tensor, batch: tf.Tensor) -> tf.Tensor:
            found = tf.size(batch, tf.int64)
            expected = tf.minimum(records - number * group, group)
            complaint = tf.where(found < expected, ENDS_EARLY, "holds more records")
            words = [path, complaint, "than the", tf.as_string(records), "that the data set declares."]
            require(found == expected, tf.strings.join(words, " "))
            return batch

        # The appended empty group detects a file that ends early, exactly after a full group. `from_tensors` is avoided
        # because, with op determinism, it makes TensorFlow remove all parallelism and prefetching from the pipeline.
        empty = tf.data.Dataset.from_tensor_slices(tf.zeros([1, 0], tf.string))
        groups = self.records(path).batch(group).concatenate(empty)
        return groups.enumerate().map(check).unbatch().skip(start).take(examples)


def _file_hash(path: str) -> int:
    with tf.io.gfile.GFile(path, "rb") as file:
        return xxhash.xxh3_64_intdigest(file.read(READ_BYTES), file.size())


def _columns(shards: Sequence[Shard], record_bytes: float) -> tuple[tf.Tensor, ...]:
    """Returns the arguments of `RecordSource._counted`, with a row for each shard."""
    # Records are counted in groups whose size does not divide the file's record count. The last group is then partial,
    # so surplus records are detected before the last expected record is yielded. A later check would never run, because
    # readers stop at that record.
    least = min(16, max(2, int(_GROUP_BYTES / max(record_bytes, 1))))
    groups = [next(size for size in itertools.count(least) if shard.records % size) for shard in shards]
    numbers = [s.records for s in shards], [s.start for s in shards], [s.examples for s in shards], groups
    return tf.constant([str(shard.path) for shard in shards]), *(tf.constant(column, tf.int64) for column in numbers)
