"""decloud's record folders: shards of serialised tensors, with their types and shapes in two JSON files."""

import collections
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from expkit.data.faults import reading
from expkit.data.records.examples import ExampleSource, open_splits
from expkit.data.records.fields import Field, parse_field
from expkit.data.records.files import list_shards
from expkit.data.source import Source, examples_of
from expkit.errors import UsageError, suggest
from expkit.parameters import Operating
from expkit.registry import register

log = logging.getLogger(__name__)

TYPES, SHAPES = "output_types.json", "output_shape.json"


@register("dataset")
def tensor_records(
    path: Path,
    split: str | Sequence[str] = "",
    keys: Sequence[str] | None = None,
    like: str | None = None,
    allow_missing_shards: Operating[bool] = False,
) -> Source | dict[str, Source]:
    """Shards of serialised tensors beside output_types.json and output_shape.json, as decloud writes them.

    Args:
        path: The folder that `split` and `like` are relative to.
        split: A folder, a shard or a pattern such as '1*.records', under `path`. A list gives several evaluation sets.
        keys: The keys to read. The default is all keys that the JSON files list.
        like: A folder under `path`, such as 'train'. If it exists, the split must have its keys, with the same dtypes
            and numbers of bands.
        allow_missing_shards: Whether to read shards whose numbers have a gap.
    """
    if like is not None and not (path / like).is_dir():
        log.info("%s is absent, so other splits are not compared with it.", path / like)
        like = None

    def read(place: Path) -> Source:
        shards = list_shards(place, allow_missing_shards)
        folder = shards[0].parent
        fields = read_fields(folder, keys)
        if like is not None:
            _require_alike(folder, fields, path / like, read_fields(path / like, keys))
        return ExampleSource(shards, fields, f"{TYPES} and {SHAPES}")

    return open_splits(path, split, read)


def is_records(place: Path) -> bool:
    folder = place if place.is_dir() else place.parent
    return (folder / TYPES).exists() and place.suffix.lower() not in (".npz", ".npy")


def examples_at(place: Path, specs: Mapping[str, tf.TensorSpec]) -> Iterator[dict[str, np.ndarray]]:
    """Yields the tiles that `specs` names from a folder or a shard of records, in order. Their size may differ."""
    shards = list_shards(place)
    source = ExampleSource(shards, read_fields(shards[0].parent, list(specs)), f"{TYPES} and {SHAPES}")
    for key, spec in specs.items():
        own = source.info.features[key]
        if own.dtype != spec.dtype or own.shape[2:] != spec.shape[2:]:
            raise UsageError(
                f"{place} has {key!r} as {own.dtype.name} {own.shape}, and the model takes "
                f"{spec.dtype.name} {spec.shape}."
            )
    with reading(source):
        yield from examples_of(source, source.info.examples)


def read_fields(folder: Path, keys: Sequence[str] | None = None) -> dict[str, Field]:
    """Returns what the JSON files in `folder` say about `keys`, or about all that they list."""
    types, shapes = _read_table(folder / TYPES), _read_table(folder / SHAPES)
    if keys is not None and not keys:
        raise UsageError("dataset.tensor_records.keys is empty. None reads every key.")
    fields = {}
    for key in sorted(keys or {*types, *shapes}):
        for name, table in ((TYPES, types), (SHAPES, shapes)):
            if key not in table:
                raise UsageError(f"{folder / name} lacks {key!r}. It has {', '.join(table)}.{suggest(key, table)}")
        shape = shapes[key]
        if not isinstance(shape, list) or shape[:1] != [None]:
            raise UsageError(
                f"{folder / SHAPES}: {key!r} has the shape {json.dumps(shape)}. It must be a list that starts with "
                "null for the batch, as in [null, 256, 256, 4]."
            )
        # The dtype is validated separately first, so that an error names the file that is wrong.
        entry = {"dtype": types[key], "encoding": "tensor"}
        parse_field(str(folder / TYPES), key, entry)
        fields[key] = parse_field(str(folder / SHAPES), key, {**entry, "shape": shape[1:]})
    return fields


def _read_table(file: Path) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in collections.Counter(key for key, _ in pairs).items():
            if count > 1:
                raise UsageError(f"{file} lists {key!r} twice.")
        return dict(pairs)

    try:
        table = json.loads(file.read_bytes(), object_pairs_hook=unique)
    except FileNotFoundError:
        raise UsageError(f"{file} is missing. Records without it can be read by @dataset.example_records.") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"{file} cannot be read as JSON: {error}") from None
    if not isinstance(table, dict) or not table:
        raise UsageError(f"{file} must hold a JSON object with an entry for each key of the records.")
    return table


def _require_alike(folder: Path, fields: dict[str, Field], model: Path, wanted: dict[str, Field]) -> None:
    """Raises `UsageError` unless `fields` is compatible with `wanted`. Extra keys and other tile sizes are allowed."""
    for key, field in wanted.items():
        if key not in fields:
            name, problem = TYPES, f"lacks {key!r}"
        elif fields[key].dtype != field.dtype:
            name, problem = TYPES, f"has {key!r} as {fields[key]}"
        elif len(fields[key].shape) != len(field.shape) or fields[key].shape[2:] != field.shape[2:]:
            name, problem = SHAPES, f"has {key!r} as {fields[key]}"
        else:
            continue
        raise UsageError(
            f"{folder / name} {problem}, but {model / name} has it as {field}. If the key is not needed, list those "
            "that are in dataset.tensor_records.keys."
        )
