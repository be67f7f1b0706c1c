"""Finds the identities of examples from their features, in one pass whose result the disk cache keeps."""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import xxhash

from expkit.data import chance, hashing
from expkit.data.identities import Identities
from expkit.storage import cache

Batch = Mapping[str, np.ndarray]
GROUP_NAMES = ("group", "patient", "subject", "group_id", "patient_id", "subject_id", "slide_id")

_VERSION = 1
_NAMES = re.compile(r"id|idx|index|key|name|path|file|file_?name|\w+_id|\w+_file_?name|sample_weight(_\w+)?")
_TARGETS = re.compile(r"y|labels?|targets?|mask|(label|target)[_/].*|\w+_label")
_STORED = np.dtype([("contents", "u8"), ("bits", "u1"), ("places", "u8"), ("groups", "u8")])


class Census(NamedTuple):
    """The result of a pass. `digest` hashes every feature of every example, labels included."""

    identities: Identities
    digest: int


def substance(features: Collection[str]) -> list[str]:
    """Returns the inputs and the targets among these features: all but those that only name or group an example."""
    return sorted(name for name in features if name not in GROUP_NAMES and not _NAMES.fullmatch(name))


def inputs(features: Collection[str]) -> list[str]:
    """Returns the features that make two examples copies of each other."""
    others = [name for name in sorted(features) if not _TARGETS.fullmatch(name)]
    return substance(others) or others or sorted(features)


def take(batches: Iterable[Batch]) -> Census:
    """Returns the identities and the digest of the examples in `batches`, which must not be empty."""
    contents, bits, groups, digest = [], [], [], xxhash.xxh3_64()
    narrow: list[dict[str, np.ndarray]] = []
    for batch in batches:
        hashes = {name: hashing.of_rows(batch[name]) for name in sorted(batch)}
        digest.update(hashing.mix(*hashes.values()).tobytes())
        own = {name: batch[name] for name in inputs(batch)}
        contents.append(hashing.joined([hashes[name] for name in own]))
        narrow.append(
            {name: values.reshape(len(values), values[:1].size) for name, values in own.items() if _is_narrow(values)}
        )
        wide = (chance.bits_of_arrays(values) for values in own.values() if not _is_narrow(values))
        bits.append(sum(wide, np.zeros(len(contents[-1]))))
        if group := next((name for name in GROUP_NAMES if name in batch and batch[name].ndim == 1), None):
            groups += batch[group].tolist()
    all_contents, all_bits = np.concatenate(contents), np.concatenate(bits)
    if all_bits.min() < chance.CERTAIN:
        all_bits += _bits_of_narrow(narrow, all_contents)
    identities = Identities.of(all_contents, np.minimum(all_bits, chance.CERTAIN))
    return Census(identities.grouped(groups or None), digest.intdigest())


def remembered(key: object, compute: Callable[[], Census]) -> Census:
    """Returns `compute()`, or what it gave for the same `key` in any earlier process. None is never remembered."""
    if key is None:
        return compute()
    key = _VERSION, _STORED, key
    if content := cache.read("identities", key):
        stored = np.frombuffer(content, _STORED)
        columns = {name: stored[name][1:].copy() for name in _STORED.names or ()}
        return Census(Identities(**columns), int(stored["contents"][0]))
    census = compute()
    stored = np.zeros(len(census.identities) + 1, _STORED)  # The first row holds the digest.
    stored["contents"][0] = census.digest
    for name in _STORED.names or ():
        stored[name][1:] = getattr(census.identities, name)
    cache.write("identities", key, stored.tobytes())
    return census


def placed(identities: Identities, data_set: np.ndarray | int, indices: np.ndarray) -> Identities:
    """Sets the `places` of a slice's examples, from a hash of the whole data set and their indices in it."""
    return dataclasses.replace(identities, places=hashing.mix(data_set, indices))


def _is_narrow(values: np.ndarray) -> bool:
    return values.ndim == 1 or (values.ndim == 2 and values.shape[1] <= chance.MOST_COLUMNS)


def _bits_of_narrow(batches: list[dict[str, np.ndarray]], contents: np.ndarray) -> np.ndarray:
    columns: list[np.ndarray] = []
    bits = np.zeros(len(contents))
    for name in sorted({name for batch in batches for name in batch}):
        parts = [batch.get(name) for batch in batches]
        if len({None if part is None else part.shape[1] for part in parts}) == 1:
            columns += list(np.concatenate([batch[name] for batch in batches]).T)
        else:  # Sequences of different lengths have no columns. They come one at a time.
            bits += [0 if part is None or not part.size else chance.bits_of_arrays(part)[0] for part in parts]
    return bits + chance.bits_of_columns(columns, contents)
