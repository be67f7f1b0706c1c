"""The interface of a data set: `DataInfo` describes a split, and `Source` reads it."""

import abc
import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from expkit.data import census
from expkit.data.census import GROUP_NAMES
from expkit.data.identities import Identities
from expkit.data.padding import Padding
from expkit.runtime import console, machine, signals

Features = dict[str, tf.Tensor]

_BATCH_BYTES = 2**22
_GLIMPSE = 4


def parallel_batches() -> int:
    """Returns how many batches to load in parallel: one per core, but at most 8 to limit memory use."""
    return min(machine.cores(), 8)


def untuned(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Turns off the `tf.data` autotuner.

    Closing an iterator waits for the autotuner's thread, which can sleep for up to a minute.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


@dataclasses.dataclass(frozen=True)
class DataInfo:
    """Describes one split of a data set. `Task.build` receives the description of the training split.

    Attributes:
        examples: The exact number of examples.
        features: The shape and dtype of each feature of one example, without a batch axis. A dimension that varies
            between examples is None. By convention `image` is uint8 [height, width, channels] and `label` is an int32
            index into `class_names`.
        class_names: The class names in index order. Empty for unlabelled data.
        fingerprint: A hash that changes with the data's contents but not with its location. It is how expkit
            notices changed data. If it is empty, only changes to the other attributes are noticed.
        is_test: Whether this is a test split, whose scores may be reported but may never choose or steer anything. A
            data set whose `split` setting names a test split counts as one without this.
        facts: Further JSON values that a task needs to build its model, such as the classes of each of several outputs.
    """

    examples: int
    features: dict[str, tf.TensorSpec]
    class_names: tuple[str, ...] = ()
    fingerprint: str = ""
    is_test: bool = False
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)


class Source(abc.ABC):
    """One split of a data set.

    Most data sets should use `ArraySource`, or subclass `IndexedSource` or `RecordSource`, which already implement
    `shuffled` and `ordered`.

    Reading has two stages: a source first orders references to its examples, and then loads them. A reference is a
    scalar tensor that is cheap to skip, such as an index or an undecoded record, or a dict of tensors. Every
    worker computes the same order and loads only the examples of its own replicas.

    Attributes:
        info: The description of the split. A subclass must set it.
    """

    info: DataInfo

    @abc.abstractmethod
    def shuffled(self, key: tf.Tensor, start: int, batch_size: int) -> tf.data.Dataset:
        """Returns an endless dataset of references in training order, in batches of shape [batch_size].

        Each epoch must contain every example once, in an order that depends only on `key` and the epoch number.

        Args:
            key: A scalar uint64 random key.
            start: The number of examples to skip, counted from the start of the first epoch. A resumed run passes the
                number that it has already consumed.
            batch_size: The global batch size. A batch can span an epoch boundary.
        """

    @abc.abstractmethod
    def ordered(self, examples: int, batch_size: int) -> tf.data.Dataset:
        """Returns batches of references to the first `examples` examples in a fixed order. The last may be smaller."""

    @abc.abstractmethod
    def load(self, reference: tf.Tensor) -> Features:
        """Returns the example for a scalar reference, as `info.features` describes it.

        It is traced into a `tf.data` graph, and must not draw random numbers.
        """

    def load_batches(self, references: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
        """Turns a dataset of references [batch_size] into a dataset of batches of examples, in the same order.

        It is called only if every feature has a fixed shape. The default maps `load` over the references in parallel.
        Override it if loading a whole batch at once is faster.
        """
        examples = references.unbatch().map(self.load, num_parallel_calls=machine.cores(), deterministic=True)
        return examples.batch(batch_size, drop_remainder=True)

    @property
    def only_copies(self) -> bool:
        """Whether loading only copies from memory.

        If so, batches are not prefetched, because the copy is faster than receiving a batch from another thread.
        """
        return False

    def labels(self) -> np.ndarray:
        """Returns every example's `label`, in the order of `ordered`.

        The default loads every example. Override it if the labels can be obtained faster.
        """
        return _column(self, "label")

    def example_names(self) -> Sequence[str] | None:
        """Returns each example's path or other name, in the order of `ordered`, or None if they have none."""
        return None

    def example_groups(self) -> Sequence[Hashable] | None:
        """Returns each example's group, such as its patient. Evaluation leaves out a group that the weights have seen.

        The default is the scalar feature `group`, `patient` or `subject`, each also with `_id`, or else None.
        """
        features = self.info.features
        found = (name for name in GROUP_NAMES if name in features and features[name].shape.rank == 0)
        return _column(self, name).tolist() if (name := next(found, None)) else None

    def example_strata(self) -> Sequence[Hashable] | None:
        """Returns a value for each example that cross-validation spreads evenly. The default is its class, if any."""
        label = self.info.features.get("label")
        has_classes = label is not None and label.shape.rank == 0 and label.dtype.is_integer
        return self.labels().tolist() if has_classes else None

    def facts_for(self, rows: np.ndarray) -> dict[str, Any]:
        """Returns `info.facts` for a subset or a fold, from its places in the order of `ordered`.

        Override it if the facts hold statistics, which must not include held-out examples.
        """
        return self.info.facts

    def overview(self, rows: np.ndarray | None) -> str:
        """Returns a line about all examples or those at `rows`, such as their classes, to print before training."""
        return ""

    def content_hashes(self) -> np.ndarray | None:
        """Returns a uint64 for each example that is equal for copies and only for them. 0 matches nothing.

        The default is None, which has expkit read every example once and hash its inputs. Override it if you have such
        hashes already, or if `load` alters the examples so that copies differ.
        """
        return None

    def identities(self) -> Identities:
        """Returns the contents and the group of each example, by which weights remember it."""
        if (hashes := self.content_hashes()) is not None:
            return Identities.of(hashes).grouped(self.example_groups())
        found = self._census().identities
        return found if type(self).example_groups is Source.example_groups else found.grouped(self.example_groups())

    def further_identities(self, drawn: int) -> tuple[Identities | None, bool]:
        """Returns the identities of the first `drawn` training examples if they may exceed one epoch's, or else None.

        The second value says whether these, together with `identities`, cover every example that training will see.
        """
        return None, True

    def padding(self) -> Padding | None:
        """Returns how the examples were padded, if they come from padded batches of varying length."""
        return None

    def _census(self) -> census.Census:
        if not (checksum := self.checksum()):
            return take_census(self)
        # A fingerprint of the user's may be that of all splits, or may not cover the settings that change an example.
        key = checksum, self.info.fingerprint, self.info.examples, glimpse(self)
        return census.remembered(key, lambda: take_census(self))

    def checksum(self) -> str:
        """Returns a hash of all of the data, or '' if there is none. The default is `info.fingerprint`.

        Override it if the fingerprint covers only a sample. It is asked for whenever a run starts or is checked.
        """
        return self.info.fingerprint

    def find_damage(self) -> str | None:
        """Searches for an unreadable file and returns an error message that names it, or None if there is none.

        It is called only after reading has failed, so it may be slow. The default returns None.
        """
        return None


def examples_of(source: Source, count: int) -> Iterator[dict[str, Any]]:
    """Yields the first `count` examples one at a time, as NumPy values."""
    return untuned(source.ordered(count, 1).unbatch().map(source.load)).as_numpy_iterator()


def batches_of(source: Source, count: int) -> Iterator[dict[str, np.ndarray]]:
    """Yields the first `count` examples as batches of NumPy values, each of one example if their shapes vary."""
    return batched(source.ordered(count, 256).unbatch().map(source.load, machine.cores(), deterministic=True))


def batched(examples: tf.data.Dataset) -> Iterator[dict[str, np.ndarray]]:
    specs = examples.element_spec.values()
    size = 1
    if all(spec.shape.is_fully_defined() for spec in specs):
        # The length of a string is unknown, and it may be a whole file.
        each = sum(
            spec.shape.num_elements() * (2**14 if spec.dtype == tf.string else spec.dtype.size) for spec in specs
        )
        size = max(1, min(4096, _BATCH_BYTES // max(1, each)))
    return untuned(examples.batch(size)).as_numpy_iterator()


def take_census(source: Source, count: int | None = None) -> census.Census:
    """Reads every example of `source`, or the first `count`."""
    count = count or source.info.examples

    def batches() -> Iterator[census.Batch]:
        with console.progress("Identifying examples", 0, count) as show:
            for batch in batches_of(source, count):
                signals.check()
                yield batch
                show(advance=len(next(iter(batch.values()))))

    return census.take(batches())


def glimpse(source: Source) -> int:
    """Returns a hash of the first few examples."""
    return census.take(batches_of(source, min(_GLIMPSE, source.info.examples))).digest


def _column(source: Source, feature: str) -> np.ndarray:
    references = source.ordered(source.info.examples, 256).unbatch()
    values = references.map(lambda reference: source.load(reference)[feature], machine.cores(), deterministic=True)
    return np.concatenate(list(untuned(values.batch(4096)).as_numpy_iterator()))
