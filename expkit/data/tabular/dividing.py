"""Reads the files of `dataset.table` once, and divides their rows into all splits."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xxhash

from expkit.data.catalog import Catalog, Files
from expkit.data.splits import is_by_name, is_cross_validated
from expkit.data.tabular import examples, roles
from expkit.data.tabular.columns import Column, Schema
from expkit.data.tabular.examples import Request, Roles
from expkit.data.tabular.sheet import Sheet
from expkit.data.tabular.source import Rows, TableRows
from expkit.errors import UsageError

_ORDER = ("train", "validation", "test")


@dataclasses.dataclass(frozen=True)
class Divided:
    """All splits of a table.

    Attributes:
        notes: What was left out or respelt, by the split that each file is bound to.
        summary: Says how each column is read.
    """

    splits: dict[str, TableRows]
    notes: dict[str, list[str]]
    summary: list[str]


_latest: dict[str, Divided] = {}


def divide(request: Request, validation: float | None, test: float, seed: int, vocabulary_size: int) -> Divided:
    """A config asks for each split in turn, so the latest table is kept while its files have the same contents."""
    contents = [_digest(file) for file in request.files.values()]
    key = repr((request, validation, test, seed, vocabulary_size, contents, is_by_name(), is_cross_validated()))
    if key not in _latest:
        _latest.clear()
        _latest[key] = _divide(request, validation, test, seed, vocabulary_size)
    return _latest[key]


def _digest(path: Path) -> int | None:
    digest = xxhash.xxh3_128()
    try:
        for file in sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]:
            with file.open("rb") as stream:
                digest.update(bytes(file))
                while block := stream.read(2**20):
                    digest.update(block)
    except OSError:  # The reader reports it.
        return None
    return digest.intdigest()


def _divide(request: Request, validation: float | None, test: float, seed: int, vocabulary_size: int) -> Divided:
    main = request.open("train", request.reading)
    own = Roles.of(main, request)
    if own.time and (seed or is_cross_validated()):
        other = "dataset.table.split_seed" if seed else "cross-validation, whose folds would train on the future"
        raise UsageError(f"dataset.table.time_column holds out the latest rows, so it does not go with {other}.")
    masks = roles.splits_in(main, own.split) if own.split else {"train": np.ones(len(main), bool)}
    if "train" not in masks:
        raise UsageError(f"{main.file} has no split 'train', only {', '.join(masks)}.")
    training = main.select(masks["train"])
    schema, ignored = examples.infer_schema(main, training, own)
    sheets = dict.fromkeys(masks, main)
    for name in [name for name in request.files if name != "train"]:
        if name in masks:
            raise UsageError(f"dataset.table.{name}_path is set, but {main.file} has a {name} split of its own.")
        sheets[name] = request.open(name, schema.reading)
        masks[name] = np.ones(len(sheets[name]), bool)
    classes = _class_names(request, main, sheets, own) if own.has_classes else []
    stored = {name: examples.read_rows(sheets[name], own, schema, ignored, classes, masks[name]) for name in masks}
    times = {name: examples.read_times(sheets[name], own.time, training)[masks[name]] for name in masks if own.time}
    notes = {name: list(dict.fromkeys(sheets[name].notes)) for name in request.files}
    del main, training, sheets  # The text takes several times the memory of the values.

    chosen = _held_out(request, stored, classes, times.get("train"), validation, test, seed)
    homes = {name: name if name in stored else "train" for name in _ORDER if name in chosen}
    for earlier, later in itertools.pairwise(homes if times else ()):
        if times[homes[earlier]][chosen[earlier]].max() >= times[homes[later]][chosen[later]].min():
            raise UsageError(
                f"The split {later!r} of {request.files['train']} does not begin after {earlier!r} ends, by "
                f"{own.time!r}. Divide the rows by time, or unset dataset.table.time_column."
            )

    def source(name: str, rows: Rows, schema: Schema, classes: Sequence[str]) -> TableRows:
        file = name if name in request.files else "train"

        def read_again(trained: Schema, classes: Sequence[str]) -> TableRows:
            return source(name, _read_again(request, file, own, trained, ignored, classes, rows), trained, classes)

        prefix = "" if file == "train" else f"{name} "
        return TableRows(rows, schema, classes, name == "test", vocabulary_size, prefix, read_again)

    parts = {name: stored[home].select(chosen[name]) for name, home in homes.items()}
    summary = examples.summary(schema, request.files["train"])
    summary += [f"The rows of each {own.group!r} stay in one split."] if own.group and not own.time else []
    summary += [f"The held-out rows are the latest by {own.time!r}."] if own.time else []
    return Divided({name: source(name, rows, schema, classes) for name, rows in parts.items()}, notes, summary)


def _class_names(request: Request, main: Sheet, sheets: dict[str, Sheet], own: Roles) -> list[str]:
    """Returns the classes of all files, spelt as in the training file."""
    first = examples.classes_in(main, own.target, request.class_names)
    found = list(first)
    for sheet in [sheet for sheet in sheets.values() if sheet is not main]:
        found += (theirs := examples.classes_in(sheet, own.target, request.class_names or first))
        if set(theirs).isdisjoint(first) and not request.class_names:
            raise UsageError(
                f"{sheet.has(0, own.target)}, and shares no class with {main.file}. Name the classes alike."
            )
    return Catalog(main.file, {"train": Files(found, found)}).class_names(request.class_names, "dataset.table")


def _held_out(
    request: Request,
    stored: dict[str, Rows],
    classes: Sequence[str],
    times: np.ndarray | None,
    validation: float | None,
    test: float,
    seed: int,
) -> dict[str, np.ndarray]:
    """Returns each split's rows, as indices into its own stored split, or into 'train' if it is held out of that."""

    def files(rows: Rows) -> Files:
        labels = (
            np.array(classes, object)[np.asarray(rows.arrays["label"])].tolist() if classes else [""] * len(rows.places)
        )
        # Only a division by names needs the rows' names, which take as long to make as parsing several columns.
        names = [str(place + 1) for place in rows.places.tolist()] if is_by_name() else [""] * len(labels)
        return Files(names, labels, None if rows.groups is None else rows.groups.tolist())

    catalog = Catalog(request.files["train"], {name: files(rows) for name, rows in stored.items()})
    parts = catalog.parts(validation, test, seed, "dataset.table", stored["train"].identities.units, times=times)
    return {name: np.arange(len(rows.places)) for name, rows in stored.items()} | parts


def _read_again(
    request: Request,
    file: str,
    own: Roles,
    trained: Schema,
    ignored: Sequence[Column],
    classes: Sequence[str],
    rows: Rows,
) -> Rows:
    reading = dataclasses.replace(request.reading, mark=trained.reading.mark, delimiter=trained.reading.delimiter)
    sheet = request.open(file, reading)
    own = dataclasses.replace(own, has_classes=bool(classes))
    found = examples.read_rows(sheet, own, trained, ignored, classes, np.isin(sheet.places, rows.places))
    sheet.report()
    return found
