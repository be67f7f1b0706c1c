"""TFRecord files of `tf.train.Example`s, plain or compressed."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError

from expkit.data.faults import cause
from expkit.data.records.fields import Field, decode, parse_field
from expkit.data.records.files import list_shards, refuse_copies, surveys
from expkit.data.records.source import READ_BYTES, RecordSource, Shard
from expkit.data.source import DataInfo, Features, Source, parallel_batches
from expkit.data.splits import names_test
from expkit.errors import UsageError, suggest
from expkit.parameters import Operating
from expkit.registry import register


@register("dataset")
def example_records(
    path: Path,
    features: Mapping[str, Mapping[str, Any]],
    split: str | Sequence[str] = "",
    class_names: Sequence[str] = (),
    allow_missing_shards: Operating[bool] = False,
) -> Source | dict[str, Source]:
    """TFRecord files of `tf.train.Example`s, plain or compressed, parsed according to a description of their features.

    Args:
        path: The folder that `split` is relative to. If `split` is empty, the folder, file or pattern to read.
        features: Maps each feature's name to a dict with the entries 'dtype', 'shape' (by default a scalar), 'encoding'
            ('list', the default, or 'raw', 'image' or 'tensor') and 'key' (its key in the record, by default its name).
        split: A folder, a shard or a pattern such as 'train-*', under `path`. A list gives several evaluation sets.
        class_names: The class names in index order. They require a feature `label` that is an int32 scalar.
        allow_missing_shards: Whether to read shards whose numbers have a gap.
    """
    place = "dataset.example_records.features"
    fields = {name: parse_field(place, name, entry) for name, entry in sorted(features.items())}
    if not fields:
        raise UsageError(f"{place} is empty.")
    if len({field.key for field in fields.values()}) < len(fields):
        raise UsageError(f"{place} reads one key under two names.")
    if class_names and ("label" not in fields or (fields["label"].dtype, fields["label"].shape) != (tf.int32, ())):
        raise UsageError("dataset.example_records.class_names needs a feature 'label' that is an int32 scalar.")

    def read(where: Path) -> Source:
        return ExampleSource(list_shards(where, allow_missing_shards), fields, place, tuple(class_names))

    return open_splits(path, split, read)


def open_splits(path: Path, split: str | Sequence[str], read: Callable[[Path], Source]) -> Source | dict[str, Source]:
    """Reads one split, or a list of splits as evaluation sets.

    The first set has the key '', so it takes the name that it is bound to. The others are named after their paths.
    """
    if isinstance(split, str):
        return read(path / Path(split).expanduser())
    places = [path / Path(entry).expanduser() for entry in split]
    names = ["", *(place.name.replace("*", "").strip("-_.") for place in places[1:])]
    if len(set(names)) != len(places) or len(set(places)) != len(places):
        raise UsageError(f"A list of splits needs at least one, and a different name for each: it is {list(split)}.")
    sources = {name: read(place) for name, place in zip(names, places, strict=True)}
    for source, entry in zip(sources.values(), split, strict=True):
        source.info = dataclasses.replace(source.info, is_test=names_test(Path(entry).name))
    return sources


class ExampleSource(RecordSource):
    """Shards whose records all contain `fields`.

    The first record of each shard is validated on construction, and the others when they are read.

    Args:
        described_in: The setting or file that defines `fields`, for error messages.
    """

    def __init__(
        self, files: Sequence[Path], fields: Mapping[str, Field], described_in: str, class_names: tuple[str, ...] = ()
    ) -> None:
        self._fields, self._described_in, self._classes = fields, described_in, len(class_names)
        self._schema = schema = repr((sorted(fields.items()), class_names))
        found = surveys(files, schema, self._check_first)
        refuse_copies(files, found)
        self.shards = [Shard(str(file), survey.records) for file, survey in zip(files, found, strict=True)]
        self._compressions = [survey.compression for survey in found]
        self._record_bytes = sum(survey.length for survey in found) / sum(survey.records for survey in found)
        self.info = DataInfo(
            sum(shard.records for shard in self.shards),
            {name: tf.TensorSpec(field.shape, field.dtype) for name, field in fields.items()},
            class_names,
            hashlib.sha256(" ".join(survey.digest for survey in found).encode()).hexdigest()[:16],
        )

    def records(self, path: tf.Tensor) -> tf.data.Dataset:
        is_own = tf.constant([shard.path for shard in self.shards]) == path
        compression = tf.gather(self._compressions, tf.argmax(tf.cast(is_own, tf.int32)))
        return tf.data.TFRecordDataset(path, compression, buffer_size=READ_BYTES)

    def record_bytes(self) -> float:
        return self._record_bytes

    def decode(self, record: tf.Tensor) -> Features:
        return self._decode(record, self._fields)

    def load_batches(self, references: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
        # A subclass that overrides `decode` or `load` expects one example at a time.
        plain = (type(self).decode, type(self).load) == (ExampleSource.decode, ExampleSource.load)
        if not (plain and all(field.decodes_batches for field in self._fields.values())):
            return super().load_batches(references, batch_size)

        def decode(records: tf.Tensor) -> Features:
            return self._decode(tf.ensure_shape(records, [batch_size]), self._fields)

        return references.map(decode, num_parallel_calls=parallel_batches(), deterministic=True)

    def explain(self, shard: Shard, error: tf.errors.OpError) -> str:
        for number, record in enumerate(self.records(tf.constant(shard.path)).as_numpy_iterator(), start=1):
            if fault := self._fault(record):
                return f"record {number} {fault}"
        return cause(error)

    def _decoding(self) -> object:
        return self._schema if type(self) is ExampleSource else super()._decoding()

    def _decode(self, record: tf.Tensor, fields: Mapping[str, Field]) -> Features:
        example = decode(record, fields)
        if self._classes and "label" in example:
            known = (example["label"] >= 0) & (example["label"] < self._classes)
            words = ["the label", example["label"], f"is none of {self._classes} classes"]
            tf.raw_ops.Assert(condition=tf.reduce_all(known), data=words, name="ParseExample_label")
        return example

    def _check_first(self, file: Path, record: bytes) -> None:
        if fault := self._fault(record):
            raise UsageError(f"{file} cannot be decoded: record 1 {fault}")

    def _fault(self, record: bytes) -> str | None:
        """Returns what is wrong with a record, or None if it is valid.

        Each key is decoded separately, because TensorFlow's errors seldom name the key.
        """
        with contextlib.suppress(tf.errors.OpError):
            self.decode(tf.constant(record))
            return None
        try:
            stored = tf.train.Example.FromString(record).features.feature
        except DecodeError:
            return "is damaged, or is not a tf.train.Example."
        for name, field in self._fields.items():
            if field.key not in stored:
                hint = suggest(field.key, set(stored) - {other.key for other in self._fields.values()})
                return f"lacks {field.key!r}, which {self._described_in} lists. It has {sorted(stored)}.{hint}"
            try:
                self._decode(tf.constant(record), {name: field})
            except tf.errors.OpError as error:
                if "is none of" in error.message and (labels := stored[field.key].int64_list.value):
                    return (
                        f"has a {field.key!r} of {labels[0]}, which is none of {self._classes} classes that count "
                        "from 0. If the labels count from 1, begin class_names with a name such as 'unused'."
                    )
                return f"has a {field.key!r} that is not the {field} of {self._described_in}: {cause(error)}"
        return None
