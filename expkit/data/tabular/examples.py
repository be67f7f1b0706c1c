"""Gives each column of `dataset.table` its role, infers the inputs from the training rows, and reads the rows."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from expkit.data.spelling import plain
from expkit.data.splits import is_by_name
from expkit.data.tabular import categories, columns, dates, numbers, roles
from expkit.data.tabular.columns import Column, Schema
from expkit.data.tabular.header import read_sheet
from expkit.data.tabular.sheet import Reading, Sheet
from expkit.data.tabular.source import Rows, identify_rows
from expkit.errors import UsageError, abridged

_TITLES = {"number": "Numeric", "date": "Date", "category": "Categorical", "text": "Text"}


@dataclasses.dataclass(frozen=True)
class Request:
    """The parameters of `dataset.table` that decide what is read. `declared` has the four lists of headings."""

    files: dict[str, Path]
    reading: Reading
    target: str
    kind: str | None
    class_names: list[str]
    declared: dict[str, list[str]]
    group_column: str | None
    split_column: str | None
    time_column: str | None

    def open(self, name: str, reading: Reading) -> Sheet:
        """Returns the rows of one of the files that have a target."""
        sheet = read_sheet(self.files[name], reading, [self.target], keeps_empty_rows=not is_by_name())
        if name == "train" and reading.sheet not in (None, sheet.tab):
            raise UsageError(f"dataset.table.sheet: {sheet.file} has no sheet {reading.sheet!r}.")
        return roles.with_targets(sheet, sheet.require(self.target, "dataset.table.target"), self.class_names)


@dataclasses.dataclass(frozen=True)
class Roles:
    """The headings of the columns with a special role: the target, the groups, the splits and the time.

    Attributes:
        declared: The setting that names each column.
        finds_groups: Whether `group_column` is left to its default.
        wanted: The columns that are inputs even if they look like identifiers.
    """

    target: str
    has_classes: bool
    group: str | None
    split: str | None
    time: str | None
    declared: dict[str | None, str]
    finds_groups: bool
    wanted: list[str | None]

    @classmethod
    def of(cls, sheet: Sheet, request: Request) -> "Roles":
        def chosen(setting: str) -> str | None:
            heading = getattr(request, setting)
            return sheet.require(heading, f"dataset.table.{setting}") if heading else None

        target, group = sheet.require(request.target), chosen("group_column")
        split = sheet.find("split") if request.split_column is None else chosen("split_column")
        if is_found := request.group_column is None and not is_by_name():
            inputs = [
                sheet.find(own) for name, listed in request.declared.items() if name != "ignore" for own in listed
            ]
            group = roles.find_group(sheet, (target, split), inputs)
        declared = {target: "target", group: "group_column", split: "split_column"}
        for setting, headings in request.declared.items():
            for heading in headings:
                # A record or a vector of a Parquet file has become a column for each of its parts.
                parts = [] if sheet.find(heading) else [own for own in sheet.columns if own.startswith(f"{heading}.")]
                for own in parts or [sheet.require(heading, f"dataset.table.{setting}")]:
                    if declared.setdefault(own, setting) != setting and not (is_found and own == group):
                        raise UsageError(
                            f"dataset.table.{setting} names {own!r}, as does dataset.table.{declared[own]}."
                        )
        if request.class_names and request.kind == "regression":
            raise UsageError("dataset.table.class_names has no effect on a regression.")
        is_classes = (
            request.kind == "classes" if request.kind else request.class_names or roles.has_classes(sheet, target)
        )
        time = chosen("time_column")
        groups = [own for own in sheet.columns if plain(own) in roles.GROUP_HEADINGS and request.group_column == ""]
        return cls(
            target, bool(is_classes), group, split, time, declared, request.group_column is None, [time, *groups]
        )

    @property
    def amounts(self) -> str | None:
        return None if self.has_classes else self.target


def infer_schema(sheet: Sheet, training: Sheet, own: Roles) -> tuple[Schema, list[Column]]:
    """Returns the schema that the `training` rows imply, and the ignored columns that could have been inputs."""
    found: list[Column] = []
    identifiers = []
    for heading, cells in sheet.columns.items():
        setting = own.declared.get(heading)
        if setting in ("categorical", "text"):
            found.append(Column(heading, "text" if setting == "text" else "category"))
        elif setting == "numeric":
            found.append(Column(heading, "number"))
        elif setting is None and cells.declared == "index" and heading not in own.wanted:
            identifiers.append(heading)
        elif setting is None:
            found += (inferred := columns.infer(training, heading))
            if not inferred:
                sheet.notes.append(f"{heading!r} in {sheet.file} has no value in the training rows, so it is left out.")
    unit = "" if own.has_classes else roles.target_unit(training, own.target)
    mark = Schema(sheet.reading, found, {}, unit).mark_of(sheet, own.amounts)
    inputs = []
    for column in found:
        is_chosen = column.heading in (*own.declared, *own.wanted)
        if not is_chosen and is_by_name() and roles.is_identifier(training, column, mark):
            sheet.notes.append(f"{column.heading!r} names or counts the rows, and stays an input as this run began so.")
        if column.heading not in own.declared and not is_by_name():
            if column.heading not in own.wanted and roles.is_identifier(training, column, mark):
                identifiers.append(column.heading)
                continue
            if roles.is_named_identifier(column.heading) and not (column.unit or column.part):
                is_few = len(training.cells(column.heading).coded[0]) <= numbers.FEW_VALUES
                column = Column(column.heading, "category") if is_few else column
        if column.kind == "category" and column.heading not in own.declared:
            advice = ", or name the column in dataset.table.categorical if they do differ"
            categories.require_one_spelling(sheet, column.heading, "value", advice)
        inputs.append(column)
    if identifiers:
        sheet.notes.append(
            f"{', '.join(map(repr, identifiers))} in {sheet.file}: left out of the inputs, for naming or counting the "
            "rows. To use such a column, name it in dataset.table.numeric, .categorical or .text."
        )
    if not inputs:
        raise UsageError(" ".join([f"{sheet.file} has no column left to use as an input.", *sheet.notes]))
    inputs = columns.named(inputs)
    named = [column for column in inputs if column.kind == "category" and not is_by_name()]
    spellings = {column.name: categories.spellings_in(training, column.heading) for column in named}
    reading = dataclasses.replace(sheet.reading, mark=None if is_by_name() else mark, delimiter=sheet.delimiter or ",")
    unused = [heading for heading in sheet.columns if own.declared.get(heading) == "ignore"]
    ignored = [column for heading in unused for column in _as_input(training, heading, mark)]
    return Schema(reading, inputs, spellings, unit), columns.named(ignored)


def _as_input(sheet: Sheet, heading: str, mark: str | None) -> list[Column]:
    with contextlib.suppress(UsageError):
        found = [] if sheet.cells(heading).declared == "index" else columns.infer(sheet, heading)
        return [column for column in found if not roles.is_identifier(sheet, column, mark)]
    return []


def summary(schema: Schema, file: Path) -> list[str]:
    lines = []
    for kind, title in _TITLES.items():
        own = [column for column in schema.inputs if ("date" if column.part else column.kind) == kind]
        if headings := list(dict.fromkeys(f"{c.heading} (in {c.unit})" if c.unit else c.heading for c in own)):
            lines.append(f"{title} columns of {file.name}: {abridged(headings, 20)}.")
    return lines


def classes_in(sheet: Sheet, target: str, known: Sequence[str]) -> list[str]:
    """Returns the classes of a file, spelt as in `known` where they can be."""
    if is_by_name():
        return sheet.cells(target).distinct
    if not known:
        advice = ", or list both in dataset.table.class_names if they do differ"
        categories.require_one_spelling(sheet, target, "class", advice)
    return categories.read(sheet, target, known)[0]


def read_rows(
    sheet: Sheet, own: Roles, schema: Schema, ignored: Sequence[Column], classes: Sequence[str], kept: np.ndarray
) -> Rows:
    """Reads the `kept` rows of a file, which are one stored split."""
    mark, sheet = schema.mark_of(sheet, own.amounts), sheet.select(kept)
    arrays = schema.read(sheet, mark)
    if own.has_classes:
        values, codes = categories.read(sheet, own.target, classes)
        index = {name: place for place, name in enumerate(classes)}
        for value in [value for value in values if value not in index]:
            raise UsageError(
                f"{sheet.first(own.target, value)}, which is none of the classes {', '.join(classes[:20])}."
            )
        labels = np.array([index[value] for value in values], np.int32)[codes]
    else:
        labels = numbers.read(sheet, own.target, schema.target_unit, mark).astype(np.float32)
    arrays["label"], unused = labels, {}
    for column in ignored:
        with contextlib.suppress(UsageError):
            alone = Schema(schema.reading, [column], {})
            unused[column] = alone.read(sheet, mark or alone.mark_of(sheet))[column.name]
    found = identify_rows({column: arrays[column.name] for column in schema.inputs}, unused, labels)
    if not own.group:
        return Rows(arrays, sheet.places, None, found.grouped(_undeclared_groups(sheet, own)))
    categories.require_one_spelling(sheet, own.group, "group")
    if "" in sheet.cells(own.group).distinct:
        raise UsageError(f"{sheet.first(own.group, '')}. Fill it in, or set dataset.table.group_column = ''.")
    groups = sheet.cells(own.group).mapped(str)
    return Rows(arrays, sheet.places, groups, found.grouped(groups.tolist()))


def _undeclared_groups(sheet: Sheet, own: Roles) -> list[str] | None:
    """A stored run that is divided by names has its groups as an input. Its scores must still skip seen groups."""
    with contextlib.suppress(UsageError):
        if own.finds_groups and is_by_name() and (heading := roles.find_group(sheet, [own.target], ())):
            return list(sheet.cells(heading))
    return None


def read_times(sheet: Sheet, heading: str, training: Sheet) -> np.ndarray:
    """Returns `time_column` as float64 that grows with time."""
    column, *_ = columns.infer(training, heading) or [Column(heading, "number")]
    if column.kind != "number" and not numbers.is_number(training.cells(heading)[0]):
        raise UsageError(
            f"dataset.table.time_column: {training.has(0, heading)}, which is neither a date nor a number."
        )
    if column.part:
        times = dates.read(sheet, heading, column.day_first)
    else:
        times = numbers.read(sheet, heading, column.unit, numbers.decimal_mark(sheet, {heading: column.unit}))
    if np.isnan(times).any():
        raise UsageError(
            f"{sheet.has(np.isnan(times).argmax(), heading)}, the time_column. Fill it in or delete the row."
        )
    return times
