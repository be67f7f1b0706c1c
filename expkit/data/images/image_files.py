"""A source of image files."""

import concurrent.futures
import contextlib
import hashlib
import logging
import os
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from expkit.data import checksums, disk_cache
from expkit.data.faults import checked, complain
from expkit.data.images import decoding
from expkit.data.images.catalog import Files
from expkit.data.images.listing import composed
from expkit.data.indexed import IndexedSource
from expkit.data.source import DataInfo, Features, parallel_batches
from expkit.errors import UsageError
from expkit.runtime import console, signals

log = logging.getLogger(__name__)

_SAMPLED_FILES = 1024
_SAMPLED_BYTES = 2**16
_CHECKED_AT_ONCE = 256
_ADVICE = "Mend or remove it, or set dataset.image_folder.skip_unreadable = True."


class ImageFiles(IndexedSource):
    """Decodes image files on demand, and caches up to `cache_bytes` of decoded pixels for later epochs."""

    def __init__(
        self,
        root: Path,
        files: Files,
        class_names: Sequence[str],
        channels: int,
        size: decoding.Size | None,
        cache_bytes: int,
        division: str,
    ) -> None:
        self.root, self.paths, self._groups = root, files.paths, files.groups
        self._channels, self._size = channels, size
        self._cache: dict[int, np.ndarray] = {}
        self._room, self._lock = cache_bytes, threading.Lock()
        features = {"image": tf.TensorSpec([*(size or (None, None)), channels], tf.uint8)}
        names = tuple(class_names) if files.labels else ()
        index = {name: place for place, name in enumerate(names)}
        self._labels = np.array([index[label] for label in files.labels or ()], np.int32)
        if names:
            features["label"] = tf.TensorSpec([], tf.int32)
        self.info = DataInfo(len(self.paths), features, names, self._fingerprint(names), division)

    def read(self, index: int) -> dict[str, np.ndarray]:
        return {"image": self._pixels(index)} | ({"label": self._labels[index]} if self._labels.size else {})

    def describe(self, index: int) -> str:
        return str(self.root / self.paths[index])

    def labels(self) -> np.ndarray:
        return self._labels

    def example_names(self) -> Sequence[str]:
        return [composed(path) for path in self.paths]

    def example_groups(self) -> Sequence[str] | None:
        return self._groups

    def checksum(self) -> str:
        return checksums.of_files(self.root, self.paths)

    def load_batches(self, references: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
        """Calls Python once per batch, because for small images a call per example would cost more than decoding."""

        def load(indices: tf.Tensor) -> Features:
            fault, *values = tf.numpy_function(
                self._read_batch, [indices], [tf.string, tf.uint8, tf.int32], stateful=False
            )
            pixels, labels = checked(fault, values)
            pixels.set_shape([batch_size, *self.info.features["image"].shape])
            return {"image": pixels} | ({"label": tf.reshape(labels, [batch_size])} if self._labels.size else {})

        return references.map(load, num_parallel_calls=parallel_batches(), deterministic=True)

    def _read_batch(self, indices: np.ndarray) -> tuple[bytes, np.ndarray, np.ndarray]:
        labels = self._labels[indices] if self._labels.size else self._labels
        try:
            return b"", np.stack([self._pixels(index) for index in indices.tolist()]), labels
        except UsageError as error:
            return complain(str(error)), np.zeros([0], np.uint8), labels

    def _pixels(self, index: int) -> np.ndarray:
        if (pixels := self._cache.get(index)) is None:
            try:
                pixels = decoding.decode(self.describe(index), self._channels, self._size)
            except decoding.UnreadableImage as error:
                raise UsageError(f"{error} {_ADVICE}") from None
            with self._lock:
                if pixels.nbytes <= self._room and index not in self._cache:
                    self._cache[index] = pixels
                    self._room -= pixels.nbytes
        return pixels

    def _fingerprint(self, class_names: tuple[str, ...]) -> str:
        """Hashes every file's name, label and size, and the first bytes of a sample of the files.

        Modification times are left out, because copying the data changes them.
        """
        digest = hashlib.sha256(repr(class_names).encode() + self._labels.tobytes())
        digest.update(composed("\0".join(self.paths)).encode(errors="surrogateescape"))
        folder = os.open(self.root, os.O_RDONLY)
        try:
            lengths = np.array([os.stat(path, dir_fd=folder).st_size for path in self.paths], np.int64)
            for path in self.paths[:: -(-len(self.paths) // _SAMPLED_FILES)]:
                with (self.root / path).open("rb") as file:
                    digest.update(file.read(_SAMPLED_BYTES))
        except OSError as error:
            raise UsageError(f"{self.root / error.filename} cannot be read: {error.strerror}. {_ADVICE}") from None
        finally:
            os.close(folder)
        if not lengths.all():
            raise UsageError(f"{self.describe(int(lengths.argmin()))} is empty. {_ADVICE}")
        digest.update(lengths.tobytes())
        return digest.hexdigest()[:16]


def readable(root: Path, files: Files, split: str, channels: int, size: decoding.Size | None) -> Files:
    """Returns the files that can be decoded, and logs a warning that lists the others.

    All files are tried up front, so that the number of examples and their order are known exactly.
    """

    def fault(path: str) -> str | None:
        try:
            decoding.decode(root / path, channels, size)
        except decoding.UnreadableImage as error:
            return str(error)
        return None

    total = len(files.paths)
    cache, state = disk_cache.Entry("unreadable-images", (str(root), split, channels, size)), None
    with contextlib.suppress(OSError):  # A missing file is among the faults.
        state = checksums.state([str(root / path) for path in files.paths])
    faults: list[str | None] = []
    if state and (known := cache.read()).get("state") == state:
        faults = [known["faults"].get(path) for path in files.paths]
    else:
        with concurrent.futures.ThreadPoolExecutor() as pool, console.progress(f"Checking {split}", 0, total) as update:
            for start in range(0, total, _CHECKED_AT_ONCE):
                signals.check()
                faults += pool.map(fault, files.paths[start : start + _CHECKED_AT_ONCE])
                update(completed=len(faults))
        cache.write(
            {"state": state, "faults": {path: found for path, found in zip(files.paths, faults, strict=True) if found}}
        )
    rows = [row for row, found in enumerate(faults) if not found]
    if not rows:
        raise UsageError(f"No image of the split {split!r} is readable. {faults[0]}")
    if len(rows) < total:
        listed = "\n  ".join(filter(None, faults))
        log.warning("Skipping %d of the %d images in the split %r:\n  %s", total - len(rows), total, split, listed)
    return files.select(rows)
