"""Data sets from TensorFlow Datasets."""

import dataclasses
import hashlib
import itertools
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from expkit.data import census, hashing
from expkit.data.faults import cause, reading, require
from expkit.data.identities import Identities
from expkit.data.records.files import surveys
from expkit.data.records.in_memory import CachedSource
from expkit.data.records.source import READ_BYTES, RecordSource, Shard
from expkit.data.source import DataInfo, Features, Source
from expkit.data.splits import names_test
from expkit.errors import UsageError, suggest
from expkit.parameters import Operating
from expkit.registry import register

log = logging.getLogger(__name__)

_SAMPLED_SHARDS = 8
_SAMPLED_RECORDS = 32
# The examples of a larger data set are not decoded to identify them, and nor are those at a URL.
_MOST_DECODED_BYTES = 8 * 2**30


@register("dataset")
def tfds(
    name: str,
    split: str = "train",
    data_dir: Operating[Path | str | None] = None,
    download: Operating[bool] = True,
    cache: bool = False,
    image_key: str | None = None,
    label_key: str | None = None,
    labels: bool = True,
    features: Sequence[str] | None = None,
) -> Source:
    """A data set from TensorFlow Datasets, or from a builder of your own.

    Args:
        name: A TFDS name, such as 'cifar10', 'imagenette/160px' or 'mnist:3.0.1'.
        split: A TFDS split, such as 'train', 'train[:10%]' or 'train+validation'.
        data_dir: The TFDS data directory. The default is `$TFDS_DATA_DIR`, or else `~/tensorflow_datasets`. It may be
            a URL that TensorFlow or fsspec reads, where the data set must be prepared already.
        download: Whether to download and prepare the data set if it is not in `data_dir`.
        cache: Whether to keep the split in memory. Each epoch is then a full permutation, so the order differs from
            that of streaming.
        image_key: The feature to read as `image`, if the data set has several images.
        label_key: The feature to read as `label`, if the data set has several labels.
        labels: Whether to read the labels.
        features: The tensor or text features to read besides the label, each under its own name with '_' for '/'. None
            means the image; without one, the data set's supervised inputs, or else all features.
    """
    if label_key and not labels:
        raise UsageError(f"label_key = {label_key!r} has no effect while labels is False.")
    # Imported here because TFDS takes seconds to import, and runs on other data do not need it.
    from expkit.data.tfds import builders

    info = builders.prepared_builder(name, data_dir, download).info
    known = builders.flat_features(info.features)
    if features is None or image_key:
        image_key = _choose(info, known, builders.is_image, "image", image_key)
    title, shards = f"{name} {split!r}", _shards(info, split)
    if features is None and image_key:
        label_key = _choose(info, known, builders.is_label, "label", label_key) if labels else None
        if (dtype := known[image_key].tf_dtype) != tf.uint8:
            raise UsageError(
                f"{image_key!r} of {title} is {dtype.name}; only 8-bit images can be read as `image`. For a task that "
                "takes any tensor, name it in dataset.tfds.features."
            )
        names = {image_key: "image"}
    else:
        label_key = _target(info, known, label_key, builders.is_label) if labels else None
        names = _inputs(info, known, features, label_key) | ({image_key: "image"} if image_key else {})
    has_classes = bool(label_key and builders.is_label(known[label_key]))
    if label_key and not has_classes:
        names[label_key], label_key = "label", None
    wanted = {key: known[key] for key in (*names, label_key) if key is not None}
    specs = {names[key]: builders.tensor_spec(wanted[key], f"{key!r} of {title}") for key in names}
    is_large = info.dataset_size > _MOST_DECODED_BYTES or "://" in shards[0].path
    source = _Split(title, shards, wanted, builders.decoder(wanted), names, specs, label_key, info.full_name * is_large)
    group = next((key for key in census.GROUP_NAMES if key in known and known[key].shape == ()), None)
    if group and group not in wanted and not is_large:  # It is no input, but it identifies an example.
        wanted, names = wanted | {group: known[group]}, names | {group: group}
        specs = specs | {group: builders.tensor_spec(known[group], f"{group!r} of {title}")}
        source.with_groups = _Split(title, shards, wanted, builders.decoder(wanted), names, specs, label_key, "")
    is_test = names_test(split) or (split.strip().startswith("all") and any(map(names_test, info.splits)))
    source.info = dataclasses.replace(source.info, is_test=is_test)
    return CachedSource(source) if cache else source


class _Split(RecordSource):
    """A split that TFDS prepared.

    TFDS stores a missing label as -1. If all labels are missing, the split has no `label` feature. A mixture of
    labelled and unlabelled examples is an error.

    Args:
        names: The name of each feature that is read as it is, by its key in a record.
        label_key: The key of the class label, if there is one.
        large: The data set's name and version if its examples go by their places alone, and otherwise ''.

    Attributes:
        with_groups: The same split with its feature of groups, if this one does not read that.
    """

    with_groups: Source | None = None

    def __init__(
        self,
        title: str,
        shards: list[Shard],
        features: dict[str, Any],
        decode: Callable[[tf.Tensor], Features],
        names: dict[str, str],
        specs: dict[str, tf.TensorSpec],
        label_key: str | None,
        large: str,
    ) -> None:
        self.shards, self._large = shards, large
        self._decode, self._names, self._label_key = decode, names, label_key
        self._mixed = (
            f"{title} has examples with a label and examples without one (-1 in {label_key!r}). "
            "Choose a split that is labelled throughout, or set labels = False."
        )
        class_names: tuple[str, ...] = ()
        sample = _sample(shards)
        if label_key is not None:
            known = {min(example.features.feature[label_key].int64_list.value, default=-1) >= 0 for example in sample}
            if len(known) > 1:
                raise UsageError(self._mixed)
            if known == {True}:
                specs["label"] = tf.TensorSpec([], tf.int32)
                class_names = tuple(features[label_key].names)
            else:
                log.warning("%s has no labels (they are -1), so it is read as unlabelled data.", title)
        meaning = next(iter(names)) if list(names.values()) == ["image"] else names
        fingerprint = _fingerprint(shards, sample, (meaning, label_key, class_names))
        self.info = DataInfo(sum(shard.examples for shard in shards), specs, class_names, fingerprint)

    def decode(self, record: tf.Tensor) -> Features:
        decoded = self._decode(record)
        example = {name: tf.cast(decoded[key], self.info.features[name].dtype) for key, name in self._names.items()}
        if self._label_key is not None:
            label, labelled = decoded[self._label_key], "label" in self.info.features
            require(tf.equal(label >= 0, labelled), self._mixed)
            if labelled:
                example["label"] = tf.cast(label, tf.int32)
        return example

    def checksum(self) -> str:
        """The fingerprint covers only a sample, and this covers every example unless the files are at a URL."""
        if "://" in self.shards[0].path:
            return self.info.fingerprint
        if not self._large:
            with reading(self):
                return f"{self._census().digest:016x}"
        found = surveys([Path(shard.path) for shard in self.shards], "", lambda *_: None)
        return hashlib.sha256(repr([self.info.fingerprint, *(one.digest for one in found)]).encode()).hexdigest()[:16]

    def _census(self, through: Source | None = None) -> census.Census:
        if not self._large:
            return super()._census(self.with_groups or through)
        places = self._places(lambda path: int(hashing.of_texts([f"{self._large}/{path.rpartition('/')[2]}"])[0]))
        return census.Census(dataclasses.replace(Identities.of(np.zeros_like(places)), places=places), 0)

    def _decoding(self) -> object:
        return self.info.fingerprint


def _choose(info: Any, features: dict[str, Any], fits: Callable[[Any], bool], role: str, key: str | None) -> str | None:
    """Returns the key of the feature to use in `role`, 'image' or 'label', or None if no feature is suitable."""
    candidates = [name for name, feature in features.items() if fits(feature)]
    choices = ", ".join(map(repr, candidates)) or "none"
    if key is not None:
        if key not in candidates:
            raise UsageError(f"{info.name!r} has no {role} {key!r}; it has {choices}.{suggest(key, candidates)}")
        return key
    supervised = [name for name in tf.nest.flatten(info.supervised_keys) if name in candidates]
    if len(supervised) == 1:
        return supervised[0]
    if role in candidates:
        return role
    if len(candidates) > 1:
        raise UsageError(f"{info.name!r} has several {role}s. Set {role}_key to one of {choices}.")
    return candidates[0] if candidates else None


def _supervised_keys(info: Any, side: int) -> list[str]:
    """Returns the features that the data set declares as inputs (side 0) or as targets (side 1)."""
    return tf.nest.flatten(info.supervised_keys[side]) if info.supervised_keys else []


def _target(info: Any, features: dict[str, Any], key: str | None, is_label: Callable[[Any], bool]) -> str | None:
    """Returns the feature to read as `label`, which may be any tensor, or None."""
    if key:
        return _choose(info, features, lambda _: True, "label", key)
    declared = _supervised_keys(info, 1)
    if len(declared) == 1 and declared[0] in features:
        return declared[0]
    return _choose(info, features, is_label, "label", None)


def _inputs(info: Any, features: dict[str, Any], keys: Sequence[str] | None, label_key: str | None) -> dict[str, str]:
    """Returns the name of each feature to read, by its key. The key of a dict of features stands for all of them."""
    chosen = []
    for key in keys or _supervised_keys(info, 0) or features:
        found = [own for own in features if f"{own}/".startswith(f"{key}/")]
        if not found:
            raise UsageError(
                f"dataset.tfds.features: {info.name!r} has no feature {key!r}; it has {', '.join(features)}."
                f"{suggest(key, features)}"
            )
        chosen += [own for own in found if own != label_key and (keys or own != "label")]
    names = {key: re.sub(r"\W", "_", key) for key in chosen}
    if len({*names.values()}) < len(names) or (label_key and "label" in names.values()):
        raise UsageError(f"dataset.tfds.features: some of {', '.join(names)} and the label would get the same name.")
    return names


def _shards(info: Any, split: str) -> list[Shard]:
    names = sorted(info.splits)
    for part in "".join(split.split()).split("+"):
        name, _, bounds = part.partition("[")
        if name not in (*names, "all"):
            raise UsageError(f"{info.name!r} has no split {name!r}; it has {', '.join(names)}.{suggest(name, names)}")
        # TFDS would silently read mixed bounds as percentages, and clip a bound that is past the end.
        if re.search(r"\d%:-?[\d_]+\]|\d:-?[\d.]+%", bounds):
            raise UsageError(f"The split {split!r} mixes a count with a percentage. Give both bounds in one unit.")
        size = info.splits[name].num_examples
        if any(int(bound) > size for bound in re.findall(r"(\d[\d_]*)[:\]]", bounds)):
            raise UsageError(f"The split {split!r} of {info.name!r} reaches beyond the {size:,} examples in {name!r}.")
    try:
        parts = info.splits[split].file_instructions
    except (ValueError, AssertionError, KeyError) as error:
        raise UsageError(f"Cannot read the split {split!r} of {info.name!r}: {error}") from None
    shards = [Shard(str(p.filename), p.examples_in_shard, p.skip, p.skip + p.take) for p in parts if p.take]
    if not shards:
        raise UsageError(f"The split {split!r} of {info.name!r} selects no examples.")
    for one, other in itertools.pairwise(sorted(shards, key=lambda shard: (shard.path, shard.start))):
        if one.path == other.path and other.start < one.start + one.examples:
            raise UsageError(f"The split {split!r} of {info.name!r} selects some examples twice.")
    return shards


def _sample(shards: list[Shard]) -> list[tf.train.Example]:
    """Returns the first few examples of a few evenly spaced shards, including the first and the last shard."""
    sample = []
    for index in sorted({place * (len(shards) - 1) // (_SAMPLED_SHARDS - 1) for place in range(_SAMPLED_SHARDS)}):
        shard = shards[index]
        records = tf.data.TFRecordDataset(shard.path, buffer_size=READ_BYTES)
        records = records.skip(shard.start).take(min(shard.examples, _SAMPLED_RECORDS))
        try:
            found = [tf.train.Example.FromString(record) for record in records.as_numpy_iterator()]
        except tf.errors.OpError as error:
            raise UsageError(f"{shard.path} cannot be read: {cause(error)}") from None
        if not found:
            raise UsageError(f"{shard.path} holds fewer records than the {shard.records} that the data set declares.")
        sample += found
    return sample


def _fingerprint(shards: list[Shard], sample: list[tf.train.Example], meaning: object) -> str:
    try:
        layout = [(tf.io.gfile.stat(s.path).length, s.records, s.start, s.stop) for s in shards]
    except tf.errors.OpError as error:
        raise UsageError(f"Cannot read the data: {cause(error)}") from None
    digest = hashlib.sha256(repr((layout, meaning)).encode())
    for example in sample:
        # The raw bytes are not hashed, because preparing the data again may store a record's keys in another order.
        digest.update(example.SerializeToString(deterministic=True))
    return digest.hexdigest()[:16]
