"""One split of a table, held in memory as raw values, and the identities of its rows."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from expkit.data import chance, hashing
from expkit.data.identities import Identities
from expkit.data.indexed import IndexedSource
from expkit.data.parts import Selection
from expkit.data.source import DataInfo, Features, Source
from expkit.data.spelling import plain
from expkit.data.splits import is_by_name
from expkit.data.tabular import categories, roles
from expkit.data.tabular.columns import Column, Schema, Values


@dataclasses.dataclass(frozen=True)
class Rows:
    """Some rows of one file.

    Attributes:
        arrays: Each input by name, and `label`.
        places: Each row's place below the header, which no way of saving the file changes.
    """

    arrays: dict[str, Values]
    places: np.ndarray
    groups: np.ndarray | None
    identities: Identities

    def select(self, rows: np.ndarray) -> "Rows":
        arrays = {name: values[rows] for name, values in self.arrays.items()}
        groups = None if self.groups is None else self.groups[rows]
        return Rows(arrays, self.places[rows], groups, self.identities.select(rows))


class TableRows(IndexedSource):
    """Has a scalar feature for each input, and `label`: a class index, or a float32 number.

    `info.facts['table']` has `target` and `columns`, with their statistics and vocabularies over these rows.

    Args:
        prefix: Precedes the number by which each row is named.
        read_again: Returns the same rows as another schema and other class names read them.
    """

    def __init__(
        self,
        rows: Rows,
        schema: Schema,
        class_names: Sequence[str],
        is_test: bool,
        vocabulary_size: int,
        prefix: str,
        read_again: Callable[[Schema, Sequence[str]], "TableRows"],
    ) -> None:
        self._rows, self._schema, self._vocabulary_size, self._prefix = rows, schema, vocabulary_size, prefix
        self._read_again = read_again
        digest = hashlib.sha256(repr((tuple(class_names), [(c.name, c.kind) for c in schema.inputs])).encode())
        for array in map(np.asarray, rows.arrays.values()):
            digest.update(b"\0".join(array.tolist()) if array.dtype == object else array.data)
        self.info = DataInfo(
            examples=len(rows.places),
            features={name: tf.TensorSpec([], tf.as_dtype(array.dtype)) for name, array in rows.arrays.items()},
            class_names=tuple(class_names),
            fingerprint=digest.hexdigest()[:16],
            is_test=is_test,
            facts={"table": schema.facts(rows.arrays, vocabulary_size)},
        )

    def facts_for(self, rows: np.ndarray) -> dict[str, Any]:
        return {"table": self._schema.facts(self._rows.select(rows).arrays, self._vocabulary_size)}

    def as_trained(self, trained: DataInfo) -> "TableRows":
        """Returns these rows as training's schema reads them. A separately bound file has inferred its own schema."""
        own, schema = Schema.from_facts(self.info.facts["table"]), Schema.from_facts(trained.facts["table"])
        is_alike = (own.inputs, own.reading.mark, own.target_unit) == (
            schema.inputs,
            schema.reading.mark,
            schema.target_unit,
        )
        is_alike &= self.info.class_names == trained.class_names
        if is_alike and not any(
            categories.respellings(own.spellings[n], known) for n, known in schema.spellings.items()
        ):
            return self
        return self._read_again(schema, trained.class_names)

    def load(self, reference: tf.Tensor) -> Features:
        return {name: tf.gather(values, reference) for name, values in self._tensors.items()}

    def load_batches(self, references: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
        return references.map(self.load)

    @property
    def only_copies(self) -> bool:
        return True

    def labels(self) -> np.ndarray:
        return np.asarray(self._rows.arrays["label"])

    def example_names(self) -> Sequence[str]:
        return [f"{self._prefix}{place + 1}" for place in self._rows.places.tolist()]

    def example_groups(self) -> Sequence[Hashable] | None:
        return None if self._rows.groups is None else self._rows.groups.tolist()

    def identities(self) -> Identities:
        return self._rows.identities

    @functools.cached_property
    def _tensors(self) -> Features:
        with tf.init_scope(), tf.device("CPU:0"):
            return {
                name: tf.constant(np.asarray(own), self.info.features[name].dtype)
                for name, own in self._rows.arrays.items()
            }


def as_trained(source: Source, trained: DataInfo) -> Source:
    """Returns an evaluation set as training's schema reads it, if the set is a table or a part of one."""
    if isinstance(source, Selection) and (full := as_trained(source.full, trained)) is not source.full:
        return Selection(full, np.isin(np.arange(full.info.examples), source.rows))
    if isinstance(source, TableRows) and "table" in trained.facts and not is_by_name():
        return source.as_trained(trained)
    return source


def identify_rows(inputs: Mapping[Column, Values], ignored: Mapping[Column, Values], labels: np.ndarray) -> Identities:
    """Identifies the rows of one stored split by their parsed values, which saving or sorting a file leaves alone.

    Copies have equal `inputs`. Splits go by the `ignored` columns too, so that runs which ignore different columns hold
    out the same rows. An identifier counts for neither, nor do the calendar fields that a date's 'days' imply.
    """
    own = [c for c in inputs if c.part in ("", "days", "hour") and not roles.is_named_identifier(c.heading)]
    kept = {column: inputs[column] for column in own or inputs}
    copied = list(kept)
    kept |= {column: values for column, values in ignored.items() if column.part in ("", "days", "hour")}
    hashes = {c: _hashes(kept[c]) for c in sorted(kept, key=lambda c: (plain(c.heading), c.part))}
    keys, ties = hashing.mix(*hashes.values()), hashing.of_rows(labels)
    contents = keys if len(copied) == len(kept) else hashing.mix(*(hashes[c] for c in hashes if c in copied))
    del hashes
    # Numbers come first, since they soonest rule out a coincidence.
    ordered = (np.asarray(inputs[column]) for column in sorted(copied, key=lambda column: column.kind != "number"))
    found = Identities.of(contents, chance.bits_of_columns(ordered, contents))
    places = hashing.mix(keys.sum(), hashing.numbered(keys, ties))
    return dataclasses.replace(found, places=places, keys=keys, ties=ties)


def _hashes(values: Values) -> np.ndarray:
    return hashing.of_rows(values) if isinstance(values, np.ndarray) else hashing.of_rows(values.values)[values.codes]
