"""One split of a table, held in memory as raw values, and the identities of its rows."""

import contextlib
import dataclasses
import functools
import hashlib
import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from expkit.data import chance, hashing
from expkit.data.catalog import Files
from expkit.data.identities import Identities
from expkit.data.indexed import IndexedSource
from expkit.data.source import DataInfo, Features
from expkit.data.tabular import columns
from expkit.data.tabular.columns import Column
from expkit.data.tabular.numbers import Numbers
from expkit.data.tabular.text import plain
from expkit.errors import UsageError

_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?id|index|row|unnamed.*)|.*[a-z](Id|ID)")


class TableRows(IndexedSource):
    """Has a scalar feature for each column, and `label`: a class index, or a float32 number.

    `info.facts['table']` has `target` and `columns`, with their statistics and vocabularies over these rows.

    Args:
        files: The name and group of each row.
        reading: The settings that `--mode=predict` needs to read another file in the same way.
    """

    def __init__(
        self,
        arrays: dict[str, np.ndarray],
        inputs: Sequence[Column],
        files: Files,
        class_names: Sequence[str],
        identities: Identities,
        is_test: bool,
        vocabulary_size: int,
        reading: dict[str, Any],
    ) -> None:
        self._arrays, self._columns, self._files = arrays, inputs, files
        self._vocabulary_size, self._reading, self._identities = vocabulary_size, reading, identities
        digest = hashlib.sha256(repr((tuple(class_names), [(c.name, c.kind) for c in inputs])).encode())
        for array in arrays.values():
            digest.update(b"\0".join(array) if array.dtype == object else array.tobytes())
        self.info = DataInfo(
            examples=len(files.paths),
            features={name: tf.TensorSpec([], tf.as_dtype(array.dtype)) for name, array in arrays.items()},
            class_names=tuple(class_names),
            fingerprint=digest.hexdigest()[:16],
            is_test=is_test,
            facts=self.facts_for(np.arange(len(files.paths))),
        )

    def facts_for(self, rows: np.ndarray) -> dict[str, Any]:
        described = [columns.describe(c, self._arrays[c.name][rows], self._vocabulary_size) for c in self._columns]
        target = self._arrays["label"][rows]
        moments = columns.moments(target) if target.dtype.kind == "f" else {}
        return {"table": {"columns": described, "target": moments, **self._reading}}

    def load(self, reference: tf.Tensor) -> Features:
        return {name: tf.gather(values, reference) for name, values in self._tensors.items()}

    def load_batches(self, references: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
        return references.map(self.load)

    @property
    def only_copies(self) -> bool:
        return True

    def labels(self) -> np.ndarray:
        return self._arrays["label"]

    def example_names(self) -> Sequence[str]:
        return self._files.paths

    def example_groups(self) -> Sequence[Hashable] | None:
        return self._files.groups

    def identities(self) -> Identities:
        return self._identities

    @functools.cached_property
    def _tensors(self) -> Features:
        with tf.init_scope(), tf.device("CPU:0"):
            return {name: tf.constant(array, self.info.features[name].dtype) for name, array in self._arrays.items()}


def identify_rows(
    inputs: Mapping[str, np.ndarray], ignored: Mapping[str, np.ndarray], labels: np.ndarray
) -> Identities:
    """Identifies the rows of one stored split by their parsed values, which saving or sorting a file leaves alone.

    Copies have equal `inputs`. Splits go by the `ignored` columns too, so that runs which ignore different columns hold
    out the same rows. A column that only numbers the rows counts for neither.
    """
    own = [heading for heading in inputs if not _IDENTIFIER.fullmatch(heading)] or list(inputs)
    kept = {heading: inputs[heading] for heading in own}
    kept |= {heading: values for heading, values in ignored.items() if not _IDENTIFIER.fullmatch(heading)}
    hashes = {heading: hashing.of_rows(kept[heading]) for heading in sorted(kept, key=plain)}
    keys, ties = hashing.mix(*hashes.values()), hashing.of_rows(labels)
    contents = keys if len(own) == len(kept) else hashing.mix(*(hashes[name] for name in hashes if name in own))
    found = Identities.of(contents, chance.bits_of_columns((inputs[heading] for heading in own), contents))
    return dataclasses.replace(
        found, places=hashing.mix(keys.sum(), hashing.numbered(keys, ties)), keys=keys, ties=ties
    )


def read_ignored(numbers: Numbers, headings: Sequence[str], missing: Collection[str]) -> dict[str, np.ndarray]:
    """Reads those of the columns that could be inputs. Others, such as dates, differ with how the file was saved."""
    sheet, found = numbers.sheet, dict[str, np.ndarray]()
    for heading in headings:
        with contextlib.suppress(UsageError):
            if kind := columns.infer_kind(sheet, heading, range(len(sheet.lines)), missing):
                own = dataclasses.replace(numbers, headings=[*numbers.headings, heading])
                found |= columns.read_values(sheet, [columns.Column(heading, heading, kind)], own)
    return found
