"""Decides what a table's label columns mean: one class, several labels, or numbers to predict."""

import ast
import collections
import contextlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from expkit.data.catalog import Kind, Label
from expkit.data.images.tables import HEADINGS, ImageTable
from expkit.data.spelling import plain
from expkit.data.splits import is_by_name
from expkit.data.tabular import numbers
from expkit.data.tabular.numbers import is_missing, is_number
from expkit.errors import UsageError

_PLURAL = ("labels", "classes", "categories", "tags", "genres", "findinglabels")
_OTHER_HEADINGS = (*_PLURAL, "target", "labelname", "classid", "labelid", "diagnosis")
_FLAGS = {"0": False, "1": True, "0.0": False, "1.0": True, "false": False, "true": True}
_WHOLE = re.compile(r"[-+]?\d+([.,]0+)?")
_FEW = 20
_CHOOSE = "Name the column or columns to predict in dataset.image_folder.label_column."
_KIND = "Set dataset.image_folder.kind to"


class Targets(NamedTuple):
    """The label of each row of each table, or None for a row or table without. `names` are those of numbers."""

    kind: Kind
    labels: list[list[Label | None]]
    names: tuple[str, ...] = ()


def label_headings(table: ImageTable, chosen: str | Sequence[str] | None, has_class_folders: bool) -> list[str]:
    """Returns the headings of a table's label columns, of which it may have none."""
    if chosen:
        wanted, present = [chosen] if isinstance(chosen, str) else list(chosen), set(map(plain, table.other_headings()))
        return wanted if present & set(map(plain, wanted)) else []
    others = [name for name in table.other_headings() if any(table.column("label", name, blanks=True) or ())]
    for known in (HEADINGS["label"], _OTHER_HEADINGS) if table.has_header else ():
        found = [name for name in others if plain(name) in known]
        if len(found) > 1:
            raise UsageError(f"{table.file} has the columns {found[0]!r} and {found[1]!r}. Choose with label_column.")
        if found:
            return found
    if len(others) > 1 and all(_are_flags(_cells(table, name)) for name in others):
        return others
    if has_class_folders and table.has_header:  # The rest describes the images, by their size or source for example.
        return []
    if others and all(_are_measurements(_cells(table, name)) for name in others):
        return others
    if len(others) > 1 and (table.has_header or all(map(is_number, _cells(table, others[0])))):
        raise UsageError(f"{table.file} has the columns {', '.join(others[:12])}. {_CHOOSE}")
    return others[:1]


def read_targets(tables: Sequence[ImageTable], headings: Sequence[list[str]], kind: Kind | None) -> Targets:
    """Reads all tables alike, so that the kind cannot differ between splits."""
    table, own = next((table, own) for table, own in zip(tables, headings, strict=True) if own)
    for other, theirs in zip(tables, headings, strict=True):
        if theirs and max(len(own), len(theirs)) > 1 and set(map(plain, theirs)) != set(map(plain, own)):
            raise UsageError(f"{table.file} and {other.file} have different label columns. {_CHOOSE}")
    used = [own if len(theirs) > 1 else theirs for theirs in headings]
    columns = [[_cells(one, name) for name in names] for one, names in zip(tables, used, strict=True)]
    cells = [cell for each in columns for column in each for cell in column]
    if len(own) > 1:
        kind = kind or (_kind_of_flags(columns) if _are_flags(cells) else "values")
    else:
        kind = kind or _kind_of_column(table, own[0], collections.Counter(filter(None, cells)))
    if kind == "values":
        for name in own:
            if len({_unit(one, name) for one, names in zip(tables, used, strict=True) if name in names}) > 1:
                raise UsageError(
                    f"{table.file} and another table have different units under {name!r}. Use one for all."
                )
    separator = next((mark for mark in "|;," if any(mark in cell for cell in cells)), " ")
    labels: list[list[Label | None]] = []
    for one, names, each in zip(tables, used, columns, strict=True):
        if not any(map(any, each)):
            labels.append([None] * len(one.written))
        elif kind == "values":
            labels.append(list(_numbers(one, names)))
        elif len(names) > 1:
            labels.append(list(_flagged(one, names, each, kind)))
        else:
            labels.append([_parts(cell, separator) if kind == "labels" else cell or None for cell in each[0]])
    return Targets(kind, labels, tuple(own) if kind == "values" else ())


def _cells(table: ImageTable, heading: str) -> list[str]:
    return table.column("label", heading, blanks=True) or []


def _are_flags(cells: Sequence[str]) -> bool:
    return all(cell.lower() in _FLAGS for cell in set(cells) if cell)


def _are_measurements(cells: Sequence[str]) -> bool:
    """Whole numbers may as well be sizes, counts or codes that are not meant to be predicted."""
    present = [cell for cell in set(cells) if not is_missing(cell)]
    return all(map(is_number, present)) and not all(map(_WHOLE.fullmatch, present))


def _kind_of_flags(columns: list[list[list[str]]]) -> Kind:
    rows = (row for each in columns for row in zip(*each, strict=True) if any(row))
    return "classes" if all(sum(_FLAGS.get(cell.lower(), False) for cell in row) == 1 for row in rows) else "labels"


def _kind_of_column(table: ImageTable, heading: str, counts: collections.Counter[str]) -> Kind:
    where, is_plural = f"The column {heading!r} of {table.file}", plain(heading) in _PLURAL
    names_classes = not table.has_header or plain(heading) in {*HEADINGS["label"], *_OTHER_HEADINGS} - {"target"}
    present = [cell for cell in counts if not is_missing(cell)]
    if present and 2 * sum(map(is_number, present)) > len(present) and not _has_lists(counts, is_plural):
        are_whole = all(_WHOLE.fullmatch(cell) for cell in present if is_number(cell))
        if are_whole and (names_classes or len(counts) <= _FEW):
            return "classes"
        if not are_whole and (len(counts) > min(_FEW, counts.total() / 2) or not names_classes):
            return "values"
        raise UsageError(f"{where} has {len(counts)} different numbers. {_KIND} 'classes' or 'values'.")
    if not (names_classes or is_by_name()) and _unit(table, heading):
        return "values"
    if _has_lists(counts, is_plural):
        return "labels"
    spaced = [cell for cell in counts if " " in cell and all(word in counts for word in cell.split())]
    if spaced or (cell := next((cell for cell in counts if ";" in cell or (is_plural and " " in cell)), None)):
        raise UsageError(
            f"{where} has {spaced[0] if spaced else cell!r}, which may be one class or several labels. {_KIND} "
            "'classes' or 'labels'."
        )
    if not names_classes and len(counts) > max(_FEW, counts.total() / 2):
        raise UsageError(f"{where} differs in most rows, so it does not look like classes. {_CHOOSE}")
    return "classes"


def _has_lists(cells: collections.Counter[str], is_plural: bool) -> bool:
    """Commas and spaces also occur in names, so they separate labels only if the parts occur on their own too."""
    if any("|" in cell or (cell.startswith("[") and cell.endswith("]")) for cell in cells):
        return True
    for mark in ";, " if is_plural else ";,":
        listed = [cell for cell in cells if mark in cell and (is_plural or not is_number(cell))]
        if any(part in cells for cell in listed for part in _parts(cell, mark)):
            return True
    return False


def _parts(cell: str, separator: str) -> tuple[str, ...]:
    parts = cell.split(separator)
    if cell.startswith("[") and cell.endswith("]"):
        parts = cell[1:-1].split("," if "," in cell else separator)
        with contextlib.suppress(ValueError, SyntaxError):
            parts = list(map(str, ast.literal_eval(cell))) if "," in cell else [part.strip("'\"") for part in parts]
    return tuple(sorted({part.strip() for part in parts} - {""}))


def _flagged(table: ImageTable, names: list[str], columns: list[list[str]], kind: Kind) -> list[Label]:
    labels: list[Label] = []
    for row, cells in enumerate(zip(*columns, strict=True)):
        for name, cell in zip(names, cells, strict=True):
            if cell.lower() not in _FLAGS:
                raise UsageError(f"{table.where(row)} has {cell or 'nothing'} under {name!r}, which needs 0 or 1.")
        chosen = tuple(sorted(name for name, cell in zip(names, cells, strict=True) if _FLAGS[cell.lower()]))
        if kind == "classes" and len(chosen) != 1:
            raise UsageError(f"{table.where(row)} has {len(chosen)} classes. {_KIND} 'labels'.")
        labels.append(chosen[0] if kind == "classes" else chosen)
    return labels


def _unit(table: ImageTable, heading: str) -> str:
    bare, words = numbers.census(table.sheet.cells(heading), ())
    return numbers.find_unit(table.sheet, heading, bare, words, ", or set dataset.image_folder.kind = 'classes'")


def _numbers(table: ImageTable, names: list[str]) -> list[Label | None]:
    """A row that lacks one of its numbers has no label."""
    units = {name: _unit(table, name) for name in names}
    mark = numbers.decimal_mark(table.sheet, units)
    rows = np.stack([numbers.read(table.sheet, name, units[name], mark) for name in names], 1, dtype=np.float32)
    return [None if np.isnan(row).any() else tuple(row.tolist()) for row in rows]
