"""The columns of a table that are not inputs: the target, the groups, the splits and identifiers."""

import re
from collections.abc import Collection

import numpy as np

from expkit.data.spelling import plain
from expkit.data.splits import is_by_name, split_in_cell
from expkit.data.tabular import numbers
from expkit.data.tabular.columns import Column
from expkit.data.tabular.numbers import FEW_VALUES
from expkit.data.tabular.sheet import Sheet
from expkit.errors import UsageError

GROUP_HEADINGS = ("group", "groupid", "patient", "patientid", "subject", "subjectid", "slide", "slideid")

_FEW_GROUPS = 5
_IDENTIFIER = re.compile(
    r"(?i:(.*[\W_])?(id|uu?id|guid)|id[\W_].*|unnamed.*|(row|user|customer|object|order)id)|.*[a-z](Id|ID)"
)
_NUMBERING = re.compile(r"(?i:(.*[\W_])?(index|idx|row|no|nr|num|number|key|serial|record|#)\.?)|.*[a-z](No|Number)")


def with_targets(sheet: Sheet, target: str, class_names: Collection[str]) -> Sheet:
    """Leaves out the rows that have no target."""
    cells, missing = sheet.cells(target), sheet.reading.missing
    is_absent = numbers.absent(cells, missing)
    bare, words = numbers.census(cells, missing)
    for cell in filter(numbers.SPREADSHEET_ERROR.fullmatch, words):
        raise UsageError(f"{sheet.first(target, cell)}. Correct it, or name it in dataset.table.missing.")
    for cell in cells.array.filter(is_absent).unique().to_pylist():
        if cell in class_names or (cell == "-" and "+" in words):
            is_absent = is_absent & ~cells.equal(cell)
        elif cell.lower() in ("none", "-") and words.total() > bare and not (class_names or cell in missing):
            raise UsageError(
                f"{sheet.first(target, cell)}. If that is a class, list the classes in dataset.table.class_names. If "
                "it marks a row without a target, name it in dataset.table.missing."
            )
    if is_absent.all():
        raise UsageError(f"{sheet.file} has no value under {target!r}. Give such a file to --mode=predict.")
    return sheet.without(is_absent, f"without a value under {target!r}")


def target_unit(sheet: Sheet, target: str) -> str:
    bare, words = numbers.census(sheet.cells(target), sheet.reading.missing)
    return numbers.find_unit(sheet, target, bare, words, ", or set dataset.table.kind = 'classes'")


def has_classes(sheet: Sheet, target: str) -> bool:
    """Infers `dataset.table.kind`."""
    cells = sheet.cells(target)
    bare, words = numbers.census(cells, sheet.reading.missing)
    count = len(cells.coded[0])
    unit = target_unit(sheet, target) if count > 2 and not is_by_name() else ""
    if bare <= words.total() and not unit:
        if count > max(FEW_VALUES, len(cells) / 2):
            raise UsageError(
                f"The target {target!r} of {sheet.file} has values such as {cells[0][:80]!r}, which look neither like "
                "numbers nor like classes. Choose another, or set dataset.table.kind = 'classes'."
            )
        return True
    is_text = cells.declared == "text" and not unit and (count <= FEW_VALUES or is_by_name())
    if is_text or cells.declared == "category" or count <= 2:
        return True
    if count <= FEW_VALUES and not any(re.search(r"\d[.,]\d*[1-9]|\d[eE]", cell) for cell in cells.distinct):
        raise UsageError(
            f"The target {target!r} of {sheet.file} has {count} whole numbers, which may be classes or amounts. "
            "Set dataset.table.kind to 'classes' or 'regression'."
        )
    return False


def find_group(sheet: Sheet, taken: Collection[str | None], inputs: Collection[str | None]) -> str | None:
    """Returns the column whose heading says that it holds groups. Raises `UsageError` if it may be an input.

    Args:
        taken: The columns that have another role.
        inputs: The columns that the config declares to be inputs.
    """
    found = [heading for heading in sheet.columns if plain(heading) in GROUP_HEADINGS and heading not in taken]
    if len(found) > 1:
        raise UsageError(
            f"{sheet.file} has the columns {found[0]!r} and {found[1]!r}. Set dataset.table.group_column to the one "
            "whose rows must stay in one split, and name the other in dataset.table.ignore."
        )
    if not found:
        return None
    heading, values = found[0], sheet.cells(found[0]).distinct
    is_wordy = sum(len(value.split()) for value in values) >= 3 * len(values)
    # 'group' also heads the arms of a trial, and 'subject' the titles of messages.
    if heading in inputs or (plain(heading) in ("group", "subject") and (len(values) <= _FEW_GROUPS or is_wordy)):
        raise UsageError(
            f"{heading!r} in {sheet.file} may be an input, or may name groups such as patients, whose rows must stay "
            f"in one split. Set dataset.table.group_column to '' for an input, or to {heading!r}."
        )
    return heading


def splits_in(sheet: Sheet, heading: str) -> dict[str, np.ndarray]:
    """Returns which rows each split has."""
    cells, found = sheet.cells(heading), dict[str, np.ndarray]()
    advice = ", or set dataset.table.split_column = '' if the column means something else"
    for cell in cells.distinct:
        rows = cells.equal(cell)
        split = split_in_cell(cell, sheet.where(rows.argmax()), advice)
        found[split] = rows | found.get(split, False)
    return found


def is_named_identifier(heading: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(heading))


def is_identifier(sheet: Sheet, column: Column, mark: str | None) -> bool:
    """Whether a column names or numbers rows, from which a model would learn them by heart, or a sorted target."""
    cells, heading = sheet.cells(column.heading), column.heading
    if column.unit or column.part or (column.kind == "text" and not is_named_identifier(heading)):
        return False
    if column.kind == "number":
        values = numbers.floats(cells, mark or ".")
        if (values > np.floor(values)).any() or np.isnan(values).all():
            return False
        values = np.sort(values[~np.isnan(values)])
        values = values[np.r_[True, values[1:] > values[:-1]]]
    count, rows = len(values if column.kind == "number" else cells.coded[0]), len(cells)
    if is_named_identifier(heading):  # A few that recur name kinds of things, such as shops.
        return count > FEW_VALUES or 2 * count > rows
    if count < 0.9 * rows or re.search("(?i)year", heading):
        return False
    if column.kind != "number":
        return rows >= FEW_VALUES
    span = values[-1] - values[0] + 1
    if _NUMBERING.fullmatch(heading):
        return rows >= FEW_VALUES or span == rows > 2
    # So many measurements within this span would repeat about `rows ** 2 / (2 * span)` times, or more.
    return rows >= FEW_VALUES and span <= 20 * rows and rows**2 / (2 * span) >= 10 * max(1, rows - count)
