"""Sources that can fetch any example by its index."""

from collections.abc import Mapping

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from expkit.data.faults import read_in_python
from expkit.data.order import permutations
from expkit.data.source import Features, Source
from expkit.errors import UsageError
from expkit.randomness import fold

# The shuffled order is computed for at least this many positions at once, to avoid a call for every tiny epoch.
_MIN_STRETCH = 16_384
_GATHERED_BYTES = 2**18
_MOST_BATCHES = 64


class IndexedSource(Source):
    """Base class for data sets with random access by index, such as those with one file per example.

    A subclass sets `info`, and implements either `read` in Python or `load` in TensorFlow ops. References are int64
    indices, and every training epoch is a full permutation of them.
    """

    def read(self, index: int) -> Mapping[str, npt.ArrayLike]:
        """Returns the example at `index` as arrays by feature name. Must be thread-safe.

        The names and shapes must match `info.features`. Values are cast to the declared dtypes, and a cast to an
        integer or boolean dtype must be exact. A mismatch, or any exception raised here, is reported as a `UsageError`
        that names the example with `describe`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define read or load")

    def describe(self, index: int) -> str:
        """Names an example in error messages. Override it to return the example's file, if it has one."""
        return f"Example {index} of {type(self).__name__}"

    def load(self, reference: tf.Tensor) -> Features:
        """Returns the example at a scalar index. The default calls `read` through `tf.numpy_function`."""
        return read_in_python(self._read_checked, [reference], self.info.features)

    def shuffled(self, key: tf.Tensor, start: int, batch_size: int) -> tf.data.Dataset:
        """Returns endless batches of int64 indices from position `start`, with a new permutation for each epoch."""
        size = self.info.examples
        stretch = -(-max(size, _MIN_STRETCH) // batch_size) * batch_size

        def batches(first: tf.Tensor) -> tf.data.Dataset:
            epochs = tf.range(first // size, (first + stretch - 1) // size + 1)
            indices = tf.reshape(permutations(fold(key, epochs), size), [-1])[first % size :][:stretch]
            return tf.data.Dataset.from_tensor_slices(tf.reshape(tf.cast(indices, tf.int64), [-1, batch_size]))

        return tf.data.Dataset.counter(start, stretch).flat_map(batches)

    def ordered(self, examples: int, batch_size: int) -> tf.data.Dataset:
        """Returns the indices from 0 to `examples - 1` in batches. The last batch may be smaller."""
        return tf.data.Dataset.range(examples).batch(batch_size)

    def _read_checked(self, index: np.ndarray) -> dict[str, np.ndarray]:
        specs = self.info.features
        try:
            example = self.read(int(index))
            if set(example) != set(specs):
                raise UsageError(f"has the features {sorted(example)}, but the data set declares {sorted(specs)}.")
            return {name: _conform(name, example[name], spec) for name, spec in specs.items()}
        except Exception as error:
            where = self.describe(int(index))
            what = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
            raise UsageError(what if what.startswith(where) else f"{where}: {what}") from None


def gather_batches(source: Source, references: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
    """Implements `load_batches` for a source whose `load` accepts a batch of indices.

    If loading only copies from memory, several small batches are gathered in one call.
    """
    if not source.only_copies:  # An overridden `load` may assume a single batch axis.
        return references.map(source.load)
    example_bytes = sum(spec.shape.num_elements() * spec.dtype.size for spec in source.info.features.values())
    at_once = min(_MOST_BATCHES, _GATHERED_BYTES // max(1, example_bytes * batch_size))
    return references.batch(at_once).map(source.load).unbatch() if at_once > 1 else references.map(source.load)


def _conform(name: str, value: npt.ArrayLike, spec: tf.TensorSpec) -> np.ndarray:
    """Checks the shape of `value` and casts it to the declared dtype. A cast to an integer or bool must be exact."""
    array = np.asarray(value)
    if not spec.shape.is_compatible_with(array.shape):
        raise UsageError(f"{name!r} has shape {list(array.shape)}, but the data set declares {spec.shape.as_list()}.")
    converted = array.astype(spec.dtype.as_numpy_dtype, copy=False)
    if converted is not array and (spec.dtype.is_integer or spec.dtype.is_bool) and np.any(converted != array):
        raise UsageError(f"{name!r} has {array.dtype} values that the declared {spec.dtype.name} cannot hold.")
    return converted
