"""Data held in memory."""

import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from expkit.data import census
from expkit.data.indexed import IndexedSource, gather_batches
from expkit.data.source import DataInfo, Features
from expkit.errors import UsageError

_HASHED_AT_ONCE = 2**24  # Bytes.


class ArraySource(IndexedSource):
    """A data set held in memory as named arrays, with examples along the first axis.

    Batches are gathered from the arrays in one operation. float64 is converted to float32, and text to UTF-8 bytes.
    `info` is derived from the arrays, and its fingerprint is a hash of their contents. Raises `UsageError` if the
    arrays are empty, ragged or of different lengths, or if a label is out of range.

    Args:
        features: The arrays by feature name, each of shape [examples, ...], holding numbers or text.
        class_names: The name of each class. If given, the feature `label` must hold indices into it, and is converted
            to int32.
        is_test: Whether this is a test split, whose scores may not choose anything.
    """

    def __init__(
        self, features: Mapping[str, npt.ArrayLike], class_names: Sequence[str] = (), is_test: bool = False
    ) -> None:
        names = tuple(str(name) for name in class_names)
        arrays = {name: _storable(name, values) for name, values in features.items()}
        lengths = {name: len(array) for name, array in arrays.items()}
        if len(set(lengths.values())) != 1 or not all(lengths.values()):
            raise UsageError(
                f"The arrays of a data set must be equally long and not empty, but have lengths {lengths}."
            )
        if names and "label" in arrays:
            arrays["label"] = _class_indices(arrays["label"], len(names))
        self._arrays = arrays
        self.info = DataInfo(
            examples=max(lengths.values()),
            features={name: tf.TensorSpec(array.shape[1:], tf.as_dtype(array.dtype)) for name, array in arrays.items()},
            class_names=names,
            fingerprint=_fingerprint(arrays, names),
            is_test=is_test,
        )
        self._digest = self.info.fingerprint

    def load(self, reference: tf.Tensor) -> Features:
        """Returns the example at a scalar index, or the batch of examples at a tensor of indices."""
        return {name: tf.gather(values, reference) for name, values in self._tensors.items()}

    def load_batches(self, references: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
        """Turns batches of indices into batches of examples, gathering whole batches at once."""
        return gather_batches(self, references, batch_size)

    @property
    def only_copies(self) -> bool:
        """True unless a subclass overrides `load`."""
        return type(self).load is ArraySource.load

    def labels(self) -> np.ndarray:
        """Returns the array `label`."""
        return self._tensors["label"].numpy()

    def _census(self) -> census.Census:
        if not self.only_copies:
            return super()._census()
        return census.remembered(self._digest, lambda: census.take(self._batches()))

    def _batches(self) -> Iterator[census.Batch]:
        arrays = self._arrays or {name: values.numpy() for name, values in self._tensors.items()}
        size = max(1, _HASHED_AT_ONCE // max(1, sum(array[:1].nbytes for array in arrays.values())))
        for start in range(0, self.info.examples, size):
            yield {name: array[start : start + size] for name, array in arrays.items()}

    @functools.cached_property
    def _tensors(self) -> Features:
        # Eager tensors are captured by reference. A graph constant would embed the data, which fails at 2 GB.
        with tf.init_scope(), tf.device("CPU:0"):
            return {name: tf.constant(self._arrays.pop(name)) for name in list(self._arrays)}


def _storable(name: str, values: npt.ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError:
        raise UsageError(f"The examples of {name!r} differ in shape. Read them with an IndexedSource.") from None
    if array.ndim == 0 or array.dtype.kind not in "biufcSU":
        raise UsageError(f"{name!r} must be an array of numbers or text with one row per example.")
    if array.dtype.kind == "U":
        return np.char.encode(array, "utf-8")
    narrow = array.dtype.kind == "f" and array.dtype.itemsize > 4
    return np.ascontiguousarray(array, np.float32 if narrow else array.dtype.newbyteorder("="))


def _class_indices(labels: np.ndarray, classes: int) -> np.ndarray:
    wrong = labels[~np.isin(labels, np.arange(classes))] if labels.dtype.kind in "biuf" else labels.ravel()
    if wrong.size:
        raise UsageError(
            f"'label' holds {wrong[0]}, but with {classes} class names it must be from 0 to {classes - 1}."
        )
    return labels.astype(np.int32)


def _fingerprint(arrays: Mapping[str, np.ndarray], class_names: tuple[str, ...]) -> str:
    digest = hashlib.sha256(repr(class_names).encode())
    for name, array in sorted(arrays.items()):
        digest.update(repr((name, array.dtype.str, array.shape)).encode())
        digest.update(array.data)
    return digest.hexdigest()[:16]
