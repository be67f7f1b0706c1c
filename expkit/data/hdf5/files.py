"""Reads one HDF5 file in the layout of PrognosAIs: arrays under /feature and /label."""

import contextlib
import math
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from expkit.errors import UsageError

INPUT, LABEL = "feature/", "label/"
MISSING = -1


class Entry(NamedTuple):
    """The properties of one array that must be the same in all files.

    The dtype is not among them, because writers choose the smallest dtype that fits each file's values.
    """

    shape: tuple[int, ...]
    one_hot: bool

    def __str__(self) -> str:
        return f"{'one-hot with' if self.one_hot else 'of'} shape {list(self.shape)}"


class Example:
    """The arrays of one file and their `schema`, both indexed by keys such as 'feature/T1' or 'label/mask'."""

    def __init__(self, path: Path, schema: dict[str, Entry], arrays: dict[str, Any]) -> None:
        self._path, self.schema, self._arrays = path, schema, arrays

    def inputs(self) -> dict[str, np.ndarray]:
        return {key: self._finite(key) for key in self.schema if key.startswith(INPUT)}

    def labels(self, separate: Collection[str]) -> dict[str, tuple[np.ndarray, bool]]:
        """Returns each label's array and whether it is one-hot, by key.

        A stack of one-hot vectors, and any label named in `separate`, is split into `<key>_0`, `<key>_1` and so on.
        """
        found = []
        for key, (shape, one_hot) in self.schema.items():
            if not key.startswith(LABEL):
                continue
            array = self._finite(key)
            if key.removeprefix(LABEL) in separate or (one_hot and len(shape) == 2):
                if len(shape) <= one_hot:
                    raise UsageError(f"{self._path}: /{key} is a single label, which cannot be separated.")
                stack = np.moveaxis(array, -2 if one_hot else -1, 0)
                found += [(f"{key}_{place}", (np.asarray(part), one_hot)) for place, part in enumerate(stack)]
            else:
                found.append((key, (array, one_hot)))
        if len(labels := dict(found)) < len(found):
            raise UsageError(f"{self._path}: once separated, two labels have one name: {[key for key, _ in found]}.")
        return labels

    def _finite(self, key: str) -> np.ndarray:
        try:
            array = np.asarray(self._arrays[key][()])
        except OSError as error:
            raise UsageError(f"{self._path}: /{key} is damaged: {error}") from None
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            hint = f" A missing label is written as {MISSING}." if key.startswith(LABEL) else ""
            raise UsageError(f"{self._path}: /{key} holds NaN or infinity.{hint}")
        return array


class Layout(NamedTuple):
    """The byte offsets of a file's arrays, which allow reading them without h5py.

    Direct reads are faster, because h5py allows only one thread at a time.

    Attributes:
        length: The file's size in bytes.
        modified: The file's modification time in nanoseconds. With `length`, it shows whether the layout is still
            valid.
        places: The offset and dtype of each array, in the order of the schema.
    """

    length: int
    modified: int
    places: tuple[tuple[int, np.dtype], ...]

    def read(self, path: Path, schema: dict[str, Entry], is_copy: bool) -> Example | None:
        """Reads the arrays directly, or returns None if the file has changed or cannot be read.

        With `is_copy`, only the size is compared, because a copy has a different modification time.
        """
        with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            if status.st_size == self.length and (is_copy or status.st_mtime_ns == self.modified):
                arrays = {}
                for (key, entry), (offset, dtype) in zip(schema.items(), self.places, strict=True):
                    file.seek(offset)
                    arrays[key] = np.fromfile(file, dtype, math.prod(entry.shape)).reshape(entry.shape)
                return Example(path, schema, arrays)
        return None


class ExampleFile(Example):
    """An example in a file that is open in h5py.

    Attributes:
        subject: The file's HDF5 attribute `sample_name` if it has one, and otherwise `subject_in_name`.
        size: The size of the arrays in memory, in bytes.
        subject_in_name: The file's name without its extension and without a trailing `_patch_<number>`.
    """

    def __init__(self, path: Path, file: Any, with_labels: bool = True) -> None:
        super().__init__(path, {}, {})
        self._file = file
        for prefix in (INPUT, LABEL) if with_labels else (INPUT,):
            group = file.get(prefix[:-1])
            if not hasattr(group, "items") or not len(group):
                raise UsageError(f"{path} has no arrays under /{prefix[:-1]}.")
            for name, array in sorted(group.items()):
                if not hasattr(array, "dtype") or array.dtype.kind not in "biuf" or not array.size:
                    raise UsageError(f"{path}: /{prefix}{name} is not an array of numbers.")
                # An array whose last axis has size 1 holds class values, even if it is marked as one-hot.
                one_hot = prefix == LABEL and array.shape[-1:] > (1,) and bool(np.all(array.attrs.get("one_hot")))
                self._arrays[prefix + name] = array
                self.schema[prefix + name] = Entry(array.shape, one_hot)
        self.subject_in_name = re.sub(r"_patch_\d+$", "", path.stem)
        stated = np.ravel(file.attrs.get("sample_name", ""))[0]
        stated = stated.decode(errors="replace") if isinstance(stated, bytes) else str(stated)
        self.subject: str = stated or self.subject_in_name
        self.size: int = sum(array.nbytes for array in self._arrays.values())

    def require(self, schema: dict[str, Entry], first: Path) -> None:
        """Raises `UsageError` if this file's schema differs from `schema`, which is that of the file `first`."""
        for key in sorted({*schema, *self.schema}):
            if (own := self.schema.get(key, "absent")) != (expected := schema.get(key, "absent")):
                raise UsageError(f"{self._path}: /{key} is {own}, but in {first} it is {expected}.")

    def glimpse(self) -> bytes:
        """Returns the bytes of each input's middle slice, to fingerprint the file without reading all of it."""
        arrays = (array for key, array in self._arrays.items() if key.startswith(INPUT))
        return b"".join(np.asarray(array[len(array) // 2 if array.ndim > 2 else ()]).tobytes() for array in arrays)

    def layout(self) -> Layout | None:
        """Returns the layout, or None unless every array is stored contiguously in this file in NumPy's format."""
        from h5py import h5t

        places = []
        for array in self._arrays.values():
            own, offset = array.id, array.id.get_offset()
            whole = offset is not None and own.get_storage_size() == array.nbytes and own.fileno == self._file.id.fileno
            if not whole or self._file.userblock_size or own.get_type() != h5t.py_create(array.dtype, logical=True):
                return None
            places.append((offset, array.dtype))
        status = os.fstat(self._file.id.get_vfd_handle())
        return Layout(status.st_size, status.st_mtime_ns, tuple(places))


@contextlib.contextmanager
def opened(path: Path, with_labels: bool = True) -> Iterator[ExampleFile]:
    """Opens an HDF5 file. Any problem with it is raised as a `UsageError` that names the file."""
    import h5py

    try:
        # Many cluster file systems do not support locking.
        with h5py.File(path, "r", locking=False) as file:
            yield ExampleFile(path, file, with_labels)
    except (OSError, KeyError, RuntimeError) as error:
        raise UsageError(f"{path} is truncated, damaged or not an HDF5 file: {error}") from None
