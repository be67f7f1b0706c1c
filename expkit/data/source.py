"""What a data set tells the framework, and how it is read."""

import abc
import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from expkit.runtime import machine

Features = dict[str, tf.Tensor]


def parallel_batches() -> int:
    """Returns how many whole batches to load at once. One for each of many cores would take too much memory."""
    return min(machine.cores(), 8)


def untuned(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Turns off the autotuner. Closing an iterator waits for its thread, which can sleep for up to a minute."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


@dataclasses.dataclass(frozen=True)
class DataInfo:
    """Describes one split.

    Attributes:
        examples: The exact count.
        features: Shape and dtype of one example's features; a size that varies is None. By convention `image` is
            uint8 [height, width, channels] and `label` is an int32 index into `class_names`.
        class_names: Empty for data without labels.
        fingerprint: Changes when the data does, and not when it moves. Empty if unknown.
        division: For a split that was drawn from a pool of examples, 'pool/training part', each as a hash.
        facts: JSON values that a task needs to build its model, such as the classes of each of several outputs.
    """

    examples: int
    features: dict[str, tf.TensorSpec]
    class_names: tuple[str, ...] = ()
    fingerprint: str = ""
    division: str = ""
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)

    def may_overlap(self, other: "DataInfo") -> bool:
        """Tells whether the two come from one pool that was divided in two ways, as by different split seeds."""
        return self.division != other.division and self.division.split("/")[0] == other.division.split("/")[0]


class Source(abc.ABC):
    """One split of a data set. Start from `ArraySource`, `IndexedSource` or `RecordSource`, which settle the order.

    A source puts references in order and loads them in a separate step. A reference is a scalar that is cheap to
    pass over, such as an index or an undecoded record, so a worker loads only the examples that it trains on.
    """

    info: DataInfo

    @abc.abstractmethod
    def shuffled(self, key: tf.Tensor, start: int, batch_size: int) -> tf.data.Dataset:
        """Returns endless references [batch_size], from position `start` of one epoch after another.

        Each epoch holds every example once, in an order fixed by the uint64 `key` and the epoch's number alone.
        """

    @abc.abstractmethod
    def ordered(self, examples: int, batch_size: int) -> tf.data.Dataset:
        """Returns references to the first `examples` examples in a fixed order, in batches; the last may be short."""

    @abc.abstractmethod
    def load(self, reference: tf.Tensor) -> Features:
        """Returns one example. Traced into a graph, and must draw no random numbers."""

    def load_batches(self, references: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
        """Turns full batches of references into batches of examples. Called only if no size varies."""
        examples = references.unbatch().map(self.load, num_parallel_calls=machine.cores(), deterministic=True)
        return examples.batch(batch_size, drop_remainder=True)

    @property
    def only_copies(self) -> bool:
        """Whether loading merely copies from memory, which is faster than taking a batch over from another thread."""
        return False

    def labels(self) -> np.ndarray:
        """Returns every example's `label`, in the order of `ordered`. Override it if loading them all is slow."""
        references = self.ordered(self.info.examples, 256).unbatch()
        labels = references.map(lambda reference: self.load(reference)["label"], machine.cores(), deterministic=True)
        return np.concatenate(list(untuned(labels.batch(4096)).as_numpy_iterator()))

    def find_damage(self) -> str | None:
        """Returns a message naming a file that cannot be read, if there is one. Called once reading has failed."""
        return None
