"""A source of image files."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from expkit.data.faults import checked, complain
from expkit.data.identities import Identities
from expkit.data.images import decoding, overview, survey
from expkit.data.images.catalog import Files, Kind, Label
from expkit.data.images.decoder import Decoder
from expkit.data.images.listing import composed
from expkit.data.images.store import ADVICE, Store
from expkit.data.indexed import IndexedSource
from expkit.data.source import DataInfo, Features, parallel_batches
from expkit.data.tabular.columns import moments
from expkit.errors import UsageError
from expkit.storage import file_index

_SAMPLED_FILES = 1024
_SAMPLED_BYTES = 2**16


@dataclasses.dataclass(frozen=True)
class Reading:
    """How `ImageFiles` reads, beyond 8-bit pictures with one class.

    Attributes:
        facts: The `survey.FACTS` of each file.
        window: The values that become 0 and 1, for a deep image. None takes each channel's range.
        disk_bytes: The limit of the disk cache.
    """

    decoder: Decoder
    facts: np.ndarray
    kind: Kind = "classes"
    window: tuple[float, float] | None = None
    disk_bytes: int = 0


class ImageFiles(IndexedSource):
    """Decodes image files on demand, and caches up to `cache_bytes` of decoded pixels for later epochs.

    With several labels or with values, `label` is float32 [names], `info.class_names` names its entries, and
    `info.facts['target']` has its `kind`. With deep images, `image` is float32 and `info.facts` has a `window`.
    """

    def __init__(
        self,
        root: Path,
        files: Files,
        class_names: Sequence[str],
        channels: int,
        size: decoding.Size | None,
        cache_bytes: int,
        is_test: bool = False,
        reading: Reading | None = None,
    ) -> None:
        self.root, self.paths, self._files = root, files.paths, files
        self._reading = reading = reading or Reading(Decoder(channels, size), survey.of_files(root, files.paths))
        names = tuple(class_names) if files.labels else ()
        self._labels = _encoded(files.labels or [], names, reading.kind)
        features = {"image": tf.TensorSpec([*(size or (None, None)), channels], reading.decoder.dtype)}
        if names:
            features["label"] = tf.TensorSpec(self._labels.shape[1:], self._labels.dtype)
        fingerprint = self._fingerprint(names)
        self._store = Store(root, files.paths, reading.facts, reading.decoder, cache_bytes, reading.disk_bytes)
        facts = self.facts_for(np.arange(len(self.paths)))
        self.info = DataInfo(len(self.paths), features, names, fingerprint, is_test, facts)

    def facts_for(self, rows: np.ndarray) -> dict[str, Any]:
        reading = self._reading
        facts: dict[str, Any] = {"decoder": reading.decoder.as_json()}
        if self._labels.size and reading.kind != "classes":
            columns = [moments(column) for column in self._labels[rows].T] if reading.kind == "values" else []
            facts["target"] = {"kind": reading.kind, "columns": columns}
        if reading.decoder.stored_bands:
            low, high = (
                np.repeat([reading.window], reading.decoder.channels, 0).T if reading.window else self._range(rows)
            )
            facts["window"] = {"low": low.tolist(), "high": high.tolist(), "is_given": bool(reading.window)}
        return facts

    def overview(self, rows: np.ndarray | None) -> str:
        rows = np.arange(len(self.paths)) if rows is None else rows
        facts, decoder, kind = self._reading.facts[rows], self._reading.decoder, self._reading.kind
        parts = [overview.sizes(facts, decoder)]
        if decoder.stored_bands:
            low, high = self._range(rows)
            parts.append(f"values from {low.min():g} to {high.max():g}")
        else:
            parts.append(overview.sampled_values(self._store, rows[facts["height"] > 0]))
        if self._labels.size:
            parts.append(overview.labels(self._labels[rows], self.info.class_names, kind))
        return "; ".join(filter(None, parts))

    def identities(self) -> Identities:
        return survey.identities(self._reading.facts).grouped(self._files.groups)

    def read(self, index: int) -> dict[str, np.ndarray]:
        return {"image": self._store.one(index)} | ({"label": self._labels[index]} if self._labels.size else {})

    def describe(self, index: int) -> str:
        return str(self.root / self.paths[index])

    def labels(self) -> np.ndarray:
        return self._labels

    def example_names(self) -> Sequence[str]:
        return [composed(path) for path in self.paths]

    def example_groups(self) -> Sequence[str] | None:
        return self._files.groups

    def example_strata(self) -> Sequence[Hashable] | None:
        return self._files.strata() if self._reading.kind == "labels" else super().example_strata()

    def checksum(self) -> str:
        return file_index.checksum(self.root, self.paths)

    def load_batches(self, references: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
        """Calls Python once per batch, because for small images a call per example would cost more than decoding."""

        specs = self.info.features

        def load(indices: tf.Tensor) -> Features:
            dtypes = [tf.string, specs["image"].dtype, tf.as_dtype(self._labels.dtype)]
            fault, *values = tf.numpy_function(self._read_batch, [indices], dtypes, stateful=False)
            parts = dict(zip(("image", "label"), checked(fault, values), strict=True))
            return {name: tf.ensure_shape(parts[name], [batch_size, *spec.shape]) for name, spec in specs.items()}

        return references.map(load, num_parallel_calls=parallel_batches(), deterministic=True)

    def _read_batch(self, indices: np.ndarray) -> tuple[bytes, np.ndarray, np.ndarray]:
        labels = self._labels[indices] if self._labels.size else self._labels
        try:
            return b"", self._store.batch(indices.tolist()), labels
        except UsageError as error:
            return complain(str(error)), np.zeros([0], self._reading.decoder.dtype), labels

    def _range(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the least and the greatest value of each channel."""
        low, high = self._ranges[rows, 0].min(axis=0), self._ranges[rows, 1].max(axis=0)
        return np.where(np.isfinite(low), low, 0), np.where(np.isfinite(high), high, 0)

    @functools.cached_property
    def _ranges(self) -> np.ndarray:
        unscaled = dataclasses.replace(self._reading.decoder, size=None)
        return survey.ranges(self.root, self.paths, unscaled)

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
            raise UsageError(f"{self.root / error.filename} cannot be read: {error.strerror}. {ADVICE}") from None
        finally:
            os.close(folder)
        if not lengths.all():
            raise UsageError(f"{self.describe(int(lengths.argmin()))} is empty. {ADVICE}")
        digest.update(lengths.tobytes())
        return digest.hexdigest()[:16]


def _encoded(labels: Sequence[Label], names: Sequence[str], kind: Kind) -> np.ndarray:
    index = {name: place for place, name in enumerate(names)}
    if kind == "classes":
        return np.array([index[label] for label in labels], np.int32)
    if kind == "values":
        return np.array(labels, np.float32)
    flags = np.zeros((len(labels), len(names)), np.float32)
    for row, label in zip(flags, labels, strict=True):
        row[[index[name] for name in label]] = 1
    return flags
