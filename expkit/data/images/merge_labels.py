"""Merges what the tables of a data set say about each image."""

import dataclasses
import logging
import posixpath
from collections.abc import Sequence
from typing import NamedTuple

from expkit.data.catalog import Kind, Label
from expkit.data.images import targets
from expkit.data.images.layout import TopFolders
from expkit.data.images.tables import HEADINGS, ImageTable
from expkit.errors import UsageError

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Rules:
    """The parameters of `dataset.image_folder` that decide what is read."""

    labels: bool
    path_column: str | None
    label_column: str | Sequence[str] | None
    group_column: str | None
    split_column: str | None
    kind: Kind | None
    tables: Sequence[str] | None
    top_folders: TopFolders
    skip_missing: bool
    encoding: str | None = None


class Row(NamedTuple):
    """What is known of an image, and the line that says so."""

    label: Label | None
    split: str | None
    group: str | None
    where: str


def merged_rows(
    tables: Sequence[ImageTable], rules: Rules, has_class_folders: bool
) -> tuple[dict[str, Row], Kind, tuple[str, ...]]:
    """Returns a row for each image's path, the kind of the labels, and the names of their values if any."""
    splits = [table.splits(rules.split_column) for table in tables]
    groups = [table.column("group", rules.group_column) if table.has_header else None for table in tables]
    headings = [
        targets.label_headings(one, rules.label_column, has_class_folders) if rules.labels else [] for one in tables
    ]
    if rules.label_column and not any(headings):
        tables[0].column("label", rules.label_column if isinstance(rules.label_column, str) else rules.label_column[0])
    found = targets.read_targets(tables, headings, rules.kind) if any(headings) else None
    rows: dict[str, Row] = {}
    for place, table in enumerate(tables):
        table.resolve(splits[place], rules.skip_missing)
        table.sheet.report()
        # Logged so that the user notices when a group column with an unusual heading was not detected.
        used = {**table.used, "label": ", ".join(headings[place][:12]) or None}
        log.info("Columns of %s: %s.", table.file, ", ".join(f"{role} = {used.get(role)!r}" for role in HEADINGS))
        listed: dict[str, str] = {}
        for row, written in enumerate(table.paths):
            label = found.labels[place][row] if found else None
            new = Row(label, splits[place][row], own[row] if (own := groups[place]) else None, table.where(row))
            absolute = posixpath.join(str(table.root), written)
            is_repeat, path = absolute in listed, listed.setdefault(absolute, written)
            rows[path] = _merged(path, rows[path], new, is_repeat, rules) if path in rows else new
    return (rows, found.kind, found.names) if found else (rows, "classes", ())


def _merged(path: str, old: Row, new: Row, in_one_table: bool, rules: Rules) -> Row:
    if in_one_table:
        if rules.kind != "labels" or old.split != new.split:
            raise UsageError(
                f"{new.where} lists {path} again, after {old.where}. Keep one row. If each row gives one of the "
                "image's labels, set dataset.image_folder.kind = 'labels'."
            )
        return old._replace(label=tuple(sorted({*(old.label or ()), *(new.label or ())})))
    for role, one, other in zip(Row._fields[:3], old, new, strict=False):
        if None not in (one, other) and one != other:
            raise UsageError(
                f"{old.where} and {new.where} give {path} the {role} {one!r} and {other!r}. List the tables to read in "
                "dataset.image_folder.tables."
            )
    labelled = old if old.label is not None else new
    return Row(labelled.label, old.split or new.split, old.group or new.group, labelled.where)
