"""Sources that can fetch any example by its index."""

from collections.abc import Mapping

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from expkit.data.faults import checked, complain
from expkit.data.order import permutations
from expkit.data.source import Features, Source
from expkit.errors import UsageError
from expkit.randomness import fold

# Orders are worked out for at least this many positions at once, so that tiny epochs do not cost a call each.
_MIN_STRETCH = 16_384
_GATHERED_BYTES = 2**18
_MOST_BATCHES = 64


class IndexedSource(Source):
    """Reads one example at a time, as from a file per example. Every epoch is a full permutation.

    Set `info`, then write either `read` in Python or `load` in TensorFlow ops.
    """

    def read(self, index: int) -> Mapping[str, npt.ArrayLike]:
        """Returns the example at `index`, as `info.features` describes it. Called from several threads at once."""
        raise NotImplementedError(f"{type(self).__name__} must define read or load")

    def describe(self, index: int) -> str:
        """Names an example in error messages. Return its file, if it has one."""
        return f"Example {index} of {type(self).__name__}"

    def load(self, reference: tf.Tensor) -> Features:
        specs = self.info.features
        dtypes = [tf.string, *(spec.dtype for spec in specs.values())]
        fault, *values = tf.numpy_function(self._read_or_complain, [reference], dtypes, stateful=False)
        values = checked(fault, values)
        for value, spec in zip(values, specs.values(), strict=True):
            value.set_shape(spec.shape)
        return dict(zip(specs, values, strict=True))

    def shuffled(self, key: tf.Tensor, start: int, batch_size: int) -> tf.data.Dataset:
        size = self.info.examples
        stretch = -(-max(size, _MIN_STRETCH) // batch_size) * batch_size

        def batches(first: tf.Tensor) -> tf.data.Dataset:
            epochs = tf.range(first // size, (first + stretch - 1) // size + 1)
            indices = tf.reshape(permutations(fold(key, epochs), size), [-1])[first % size :][:stretch]
            return tf.data.Dataset.from_tensor_slices(tf.reshape(tf.cast(indices, tf.int64), [-1, batch_size]))

        return tf.data.Dataset.counter(start, stretch).flat_map(batches)

    def ordered(self, examples: int, batch_size: int) -> tf.data.Dataset:
        return tf.data.Dataset.range(examples).batch(batch_size)

    def _read_or_complain(self, index: np.ndarray) -> list[object]:
        """Returns a complaint, empty if all is well, and the features: TensorFlow would log a raised error's stack."""
        specs = self.info.features
        try:
            example = self.read(int(index))
            if set(example) != set(specs):
                raise UsageError(f"has the features {sorted(example)}, but the data set declares {sorted(specs)}.")
            return [b"", *(_conform(name, example[name], spec) for name, spec in specs.items())]
        except Exception as error:
            where = self.describe(int(index))
            what = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
            message = what if what.startswith(where) else f"{where}: {what}"
            blanks = (np.zeros([0], spec.dtype.as_numpy_dtype) for spec in specs.values())
            return [complain(message), *blanks]


def gather_batches(source: Source, references: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
    """Is `load_batches` for a `load` that takes a batch of indices. It copies small batches many at a time."""
    if not source.only_copies:  # A subclass's own `load` may count on a single batch axis.
        return references.map(source.load)
    example_bytes = sum(spec.shape.num_elements() * spec.dtype.size for spec in source.info.features.values())
    at_once = min(_MOST_BATCHES, _GATHERED_BYTES // max(1, example_bytes * batch_size))
    return references.batch(at_once).map(source.load).unbatch() if at_once > 1 else references.map(source.load)


def _conform(name: str, value: npt.ArrayLike, spec: tf.TensorSpec) -> np.ndarray:
    """Returns `value` in the declared dtype. Only floats may be rounded on the way."""
    array = np.asarray(value)
    if not spec.shape.is_compatible_with(array.shape):
        raise UsageError(f"{name!r} has shape {list(array.shape)}, but the data set declares {spec.shape.as_list()}.")
    converted = array.astype(spec.dtype.as_numpy_dtype, copy=False)
    if converted is not array and (spec.dtype.is_integer or spec.dtype.is_bool) and np.any(converted != array):
        raise UsageError(f"{name!r} has {array.dtype} values that the declared {spec.dtype.name} cannot hold.")
    return converted
