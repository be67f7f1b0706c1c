"""A source of image files."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from expkit.data.catalog import Files, Kind, Label
from expkit.data.faults import read_in_python
from expkit.data.file_names import composed
from expkit.data.identities import Identities
from expkit.data.images import survey
from expkit.data.images.decoder import Decoder
from expkit.data.images.store import ADVICE, Store
from expkit.data.indexed import IndexedSource
from expkit.data.source import DataInfo, Features, parallel_batches
from expkit.data.tabular.columns import moments
from expkit.errors import UsageError, abridged
from expkit.storage import file_index

_SAMPLED_FILES = 1024
_SAMPLED_BYTES = 2**16
_DESCRIBED_IMAGES = 16
_MOST_NAMED = 10


class ImageFiles(IndexedSource):
    """The images of one split, whose pixels come from `store`.

    With several labels or with values, `label` is float32 [names], `info.class_names` names its entries, and
    `info.facts['target']` has its `kind`. With deep images, `image` is float32 and `info.facts` has a `window`.

    Args:
        window: The values that become 0 and 1, for a deep image. None takes each channel's range.
    """

    def __init__(
        self,
        store: Store,
        files: Files,
        class_names: Sequence[str],
        kind: Kind,
        window: tuple[float, float] | None,
        is_test: bool,
    ) -> None:
        self.root, self.paths, self._files = store.root, files.paths, files
        self._store, self._decoder, self._kind, self._window = store, store.decoder, kind, window
        names = tuple(class_names) if files.labels else ()
        self._labels = _encoded(files.labels or [], names, kind)
        shape = [*(self._decoder.size or (None, None)), self._decoder.channels]
        features = {"image": tf.TensorSpec(shape, self._decoder.dtype)}
        if names:
            features["label"] = tf.TensorSpec(self._labels.shape[1:], self._labels.dtype)
        fingerprint = self._fingerprint(names)
        facts = self.facts_for(np.arange(len(self.paths)))
        self.info = DataInfo(len(self.paths), features, names, fingerprint, is_test, facts)

    def facts_for(self, rows: np.ndarray) -> dict[str, Any]:
        facts: dict[str, Any] = {"decoder": self._decoder.as_json()}
        if self._labels.size and self._kind != "classes":
            columns = [moments(column) for column in self._labels[rows].T] if self._kind == "values" else []
            facts["target"] = {"kind": self._kind, "columns": columns}
        if self._decoder.stored_bands:
            low, high = np.repeat([self._window], self._decoder.channels, 0).T if self._window else self._range(rows)
            facts["window"] = {"low": low.tolist(), "high": high.tolist(), "is_given": bool(self._window)}
        return facts

    def overview(self, rows: np.ndarray | None) -> str:
        rows = np.arange(len(self.paths)) if rows is None else rows
        facts, decoder, kind = self._store.facts[rows], self._decoder, self._kind
        parts = [_describe_sizes(facts, decoder)]
        if decoder.stored_bands:
            low, high = self._range(rows)
            parts.append(f"values from {low.min():g} to {high.max():g}")
        else:
            parts.append(_describe_values(self._store, rows[facts["height"] > 0]))
        if self._labels.size:
            parts.append(_describe_labels(self._labels[rows], self.info.class_names, kind))
        return "; ".join(filter(None, parts))

    def identities(self) -> Identities:
        return survey.identities(self._store.facts).grouped(self._files.groups)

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
        return self._files.strata() if self._kind == "labels" else super().example_strata()

    def checksum(self) -> str:
        return file_index.checksum(self.root, self.paths)

    def load_batches(self, references: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
        """Calls Python once per batch, because for small images a call per example would cost more than decoding."""

        specs = {name: tf.TensorSpec([batch_size, *own.shape], own.dtype) for name, own in self.info.features.items()}

        def load(indices: tf.Tensor) -> Features:
            return read_in_python(self._read_batch, [indices], specs)

        return references.map(load, num_parallel_calls=parallel_batches(), deterministic=True)

    def _read_batch(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        images = self._store.batch(indices.tolist())
        return {"image": images} | ({"label": self._labels[indices]} if self._labels.size else {})

    def _range(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the least and the greatest value of each channel."""
        low, high = self._ranges[rows, 0].min(axis=0), self._ranges[rows, 1].max(axis=0)
        return np.where(np.isfinite(low), low, 0), np.where(np.isfinite(high), high, 0)

    @functools.cached_property
    def _ranges(self) -> np.ndarray:
        unscaled = dataclasses.replace(self._decoder, size=None)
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


def _describe_sizes(facts: np.ndarray, decoder: Decoder) -> str:
    """Takes the `survey.FACTS` of the files."""
    known = facts[facts["height"] > 0]
    if not known.size:
        return ""
    areas = known["height"].astype(int) * known["width"]
    ends = dict.fromkeys(f"{one['height']}×{one['width']}" for one in known[[areas.argmin(), areas.argmax()]])
    read = " read as {}×{}".format(*decoder.size) if decoder.size else ""
    bits = f"{known['bits'].max()} bits" if decoder.stored_bands else "8 bits"
    return f"{' to '.join(ends)} pixels{read}, {decoder.channels} channel(s) of {bits}"


def _describe_values(store: Store, rows: np.ndarray) -> str:
    try:
        images = (store.one(row) for row in rows[:: -(-len(rows) // _DESCRIBED_IMAGES) or 1].tolist())
        ends = [end for image in images for end in (image.min(), image.max())]
    except UsageError:  # The error is raised later, if the run needs that image.
        return ""
    sample = " in a sample" if len(rows) > _DESCRIBED_IMAGES else ""
    return f"values from {min(ends)} to {max(ends)}{sample}" if ends else ""


def _describe_labels(values: np.ndarray, names: Sequence[str], kind: Kind) -> str:
    if kind == "values":
        items = [f"{name} from {own.min():g} to {own.max():g}" for name, own in zip(names, values.T, strict=True)]
        return f"regression on {abridged(items, _MOST_NAMED)}"
    counts = np.bincount(values, minlength=len(names)) if kind == "classes" else values.sum(axis=0).astype(int)
    title = f"{len(names):,} classes" if kind == "classes" else f"any of {len(names):,} labels"
    spread = f", of {counts.min():,} to {counts.max():,} images each" if len(names) > _MOST_NAMED else ""
    items = [f"{name} ({count:,})" for name, count in zip(names, counts, strict=True)]
    return f"{title}{spread}: {abridged(items, _MOST_NAMED)}"
