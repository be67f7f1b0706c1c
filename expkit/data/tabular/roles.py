"""Reads the columns of a table that are not inputs: the target, the groups and the splits."""

import collections
import logging
from collections.abc import Collection, Sequence
from typing import Literal

from expkit.data.catalog import Files
from expkit.data.splits import split_in_cell
from expkit.data.tabular.columns import are_amounts, require_one_spelling
from expkit.data.tabular.numbers import is_missing, is_number
from expkit.data.tabular.sheet import Sheet
from expkit.data.tabular.text import GROUP_HEADINGS, SPREADSHEET_ERROR, plain
from expkit.errors import UsageError

log = logging.getLogger(__name__)

_FEW_CLASSES = 20
_FEW_GROUPS = 5


def filled(sheet: Sheet, heading: str, allowed: Collection[str] = (), missing: Collection[str] = ()) -> list[str]:
    """Returns the cells of a column in which none may be missing. Values in `allowed` never count as missing."""
    cells = sheet.cells(heading)
    for cell in dict.fromkeys(cells):
        if cell not in allowed and (is_missing(cell, missing) or SPREADSHEET_ERROR.fullmatch(cell)):
            hint = " If it is a class, list the classes in dataset.table.class_names." if cell else ""
            found = repr(cell) if cell else "nothing"
            raise UsageError(
                f"{sheet.where(cells.index(cell))} has {found} under {heading!r}. Fill it in or delete the row.{hint}"
            )
    return cells


def target_kind(sheet: Sheet, target: str) -> Literal["classes", "regression"]:
    values = collections.Counter(cell for cell in sheet.cells(target) if not is_missing(cell))
    numeric = sum(count for cell, count in values.items() if is_number(cell))
    if 2 * numeric <= values.total() and (are_amounts(values) or len(values) > max(_FEW_CLASSES, values.total() / 2)):
        raise UsageError(
            f"The target {target!r} of {sheet.file} has values such as {next(iter(values))!r}, which look neither like "
            "plain numbers nor like classes. Remove any unit, or set dataset.table.kind = 'classes'."
        )
    if sheet.require(target) in sheet.strings or 2 * numeric <= values.total() or len(values) <= 2:
        return "classes"
    if len(values) <= _FEW_CLASSES and all(value.removesuffix(".0").lstrip("-").isdecimal() for value in values):
        raise UsageError(
            f"The target {target!r} of {sheet.file} has {len(values)} whole numbers, which may be classes or amounts. "
            "Set dataset.table.kind to 'classes' or 'regression'."
        )
    return "regression"


def find_group(sheet: Sheet, taken: Collection[str | None], inputs: Collection[str]) -> str | None:
    """Returns the column whose heading says that it holds groups. Raises `UsageError` if it may be an input.

    Args:
        taken: The columns that have another role.
        inputs: The columns that the config declares to be categories or text.
    """
    found = [heading for heading in sheet.columns if plain(heading) in GROUP_HEADINGS and heading not in taken]
    if len(found) > 1:
        raise UsageError(
            f"{sheet.file} has the columns {found[0]!r} and {found[1]!r}. Set dataset.table.group_column to the one "
            "whose rows must stay in one split, and name the other in dataset.table.ignore."
        )
    if not found:
        return None
    heading, values = found[0], set(sheet.cells(found[0]))
    is_wordy = sum(len(value.split()) for value in values) >= 3 * len(values)
    # 'group' also heads the arms of a trial, and 'subject' the titles of messages.
    if heading in inputs or (plain(heading) in ("group", "subject") and (len(values) <= _FEW_GROUPS or is_wordy)):
        raise UsageError(
            f"{heading!r} in {sheet.file} may be an input, or may name groups such as patients, whose rows must stay "
            f"in one split. Set dataset.table.group_column to '' for an input, or to {heading!r}."
        )
    return heading


def rows_of(sheet: Sheet, labels: list[str], group: str | None, prefix: str) -> Files:
    """Names each row by its place below the header, from 1, which no way of saving the file changes."""
    if group:
        require_one_spelling(sheet, group)
    groups = filled(sheet, group, allowed=set(sheet.cells(group)) - {""}) if group else None
    return Files([f"{prefix}{row + 1}" for row in range(len(labels))], labels, groups)


def by_split(sheet: Sheet, files: Files, heading: str | None) -> dict[str, Files]:
    if not heading:
        return {"train": files}
    rows = collections.defaultdict(list)
    advice = ", or set dataset.table.split_column = '' if the column means something else"
    for row, cell in enumerate(sheet.cells(heading)):
        rows[split_in_cell(cell, sheet.where(row), advice)].append(row)
    return {split: files.select(chosen) for split, chosen in rows.items()}


def warn_if_identifier(sheet: Sheet, heading: str, is_numeric: bool, rows: Sequence[int]) -> None:
    """A column that names or numbers the rows lets a model learn them by heart, or read a sorted target from them."""
    cells = sheet.cells(heading)
    if len(rows) < _FEW_CLASSES or len({cells[row] for row in rows}) < len(rows):
        return
    words = heading.lower().replace("_", " ").replace(":", " ").split()
    if not is_numeric or {"id", "index", "unnamed"} & set(words) or heading.endswith(("Id", "ID")):
        log.warning("%r in %s seems to identify the rows. If so, name it in dataset.table.ignore.", heading, sheet.file)
