"""Finds the table among a file's rows: its header below any title, and its rows above any totals."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from expkit.data.spelling import plain
from expkit.data.splits import is_by_name
from expkit.data.tabular.formats import TOP_ROWS, open_sheet
from expkit.data.tabular.numbers import is_number
from expkit.data.tabular.sheet import UNNAMED, Cells, Reading, Sheet
from expkit.data.tabular.totals import without_totals
from expkit.errors import UsageError


def read_sheet(file: Path, reading: Reading, known: Sequence[str], keeps_empty_rows: bool = False) -> Sheet:
    """Returns the table in a file, whose header is the row with most of the `known` headings.

    Args:
        keeps_empty_rows: Whether a row without any value counts, if others follow it.
    """
    sheet = open_sheet(file, reading, known)
    if not sheet.has_header:
        sheet = below(sheet, *_header(sheet, known))
    sheet = body(sheet, keeps_empty_rows)
    if (short := np.flatnonzero((sheet.widths < len(sheet.columns)) & ~sheet.empty_rows())).size:
        count = f"{sheet.widths[short[0]]} of {len(sheet.columns)}"
        raise UsageError(f"{sheet.where(short[0])} has {count} cells. Is it cut short, or a note?")
    for heading, cells in list(sheet.columns.items()):
        if any(b"\xa0" in bytes(chunk.buffers()[2] or b"") for chunk in cells.array.chunks):
            sheet.columns[heading] = Cells(pc.replace_substring(cells.array, "\u00a0", " "), cells.declared)
    return sheet


def below(sheet: Sheet, header: Sequence[str], top: int, has_row: bool = True, is_strict: bool = True) -> Sheet:
    """Names the columns, and leaves out the rows up to `top`.

    Args:
        has_row: Whether that row is the header.
        is_strict: Whether to refuse columns that have no heading or a repeated one, which are otherwise numbered.
    """
    is_title = np.arange(len(sheet)) < top + (not has_row)
    sheet.note_left_out(is_title & ~sheet.empty_rows(), "above the table")
    sheet, columns = sheet.select(np.arange(len(sheet)) > top), dict[str, Cells]()
    width = max((place + 1 for place, heading in enumerate(header) if heading), default=0)
    for place, cells in enumerate(sheet.columns.values()):
        heading = header[place] if place < width else ""
        if not heading and (is_empty := cells.equal("")).all():
            continue
        if place >= width and sheet.delimiter:
            where = sheet.where(is_empty.argmin())
            raise UsageError(f"{where} has more cells than the header. Quote cells that hold {sheet.delimiter!r}.")
        if not (heading or columns):  # This is where pandas and R write row numbers.
            heading, cells.declared = UNNAMED, "index"
        elif is_strict and not heading:
            raise UsageError(f"Column {place + 1} of {sheet.file} has no heading. Give it one.")
        elif is_strict and heading in columns:
            raise UsageError(f"{sheet.file} has two columns named {heading!r}. Rename one.")
        while heading in columns:
            heading += " "
        columns[heading] = cells
    widths = sheet.widths - (width - len(columns))
    return dataclasses.replace(sheet, columns=columns, widths=widths, has_header=True)


def body(sheet: Sheet, keeps_empty_rows: bool = False) -> Sheet:
    """Numbers the rows, and leaves out those that are no examples."""
    is_filled = ~sheet.empty_rows()
    if not is_filled.any():
        raise UsageError(f"{sheet.file} has no rows below its header.")
    sheet = sheet.select(np.logical_or.accumulate(is_filled[::-1])[::-1] if keeps_empty_rows else is_filled)
    repeats = np.ones(len(sheet), bool)
    for heading, cells in sheet.columns.items():
        if repeats.any() and heading != UNNAMED:
            repeats &= cells.equal(heading)
    if repeats.any():
        raise UsageError(f"{sheet.where(repeats.argmax())} repeats the header. Delete it.")
    sheet = dataclasses.replace(sheet, places=np.arange(len(sheet), dtype=np.int32))
    # A stored run that is divided by names was trained on the totals too.
    return sheet if is_by_name() else without_totals(sheet)


def _header(sheet: Sheet, known: Sequence[str]) -> tuple[list[str], int, bool]:
    """Returns the headings, the place of the last row above the data, and whether that holds them."""
    rows, given = sheet.rows(0, TOP_ROWS), sheet.reading.header
    wanted = set(map(plain, given or known))
    matches = [len(wanted.intersection(map(plain, row))) for row in rows]
    filled = [sum(map(bool, row)) for row in rows]
    if given and 2 * max(matches) <= len(given):
        return _supplied(sheet, list(given), known, filled)
    # A title may hold a heading too, but it fills few cells.
    counts = {place: filled[place] for place in range(len(rows)) if matches[place] == max(matches)}
    top = next((place for place, count in counts.items() if 2 * count > max(counts.values())), 0)
    cells = {place: cell for place, cell in enumerate(rows[top]) if cell}
    recurring = [cell for place, cell in cells.items() if any(row[place] == cell for row in rows[top + 1 :])]
    numeric = sum(map(is_number, cells.values()))
    # Headings may be years, and a column 'spam' may hold 'spam', so it takes more than one sign.
    if matches[top]:
        is_data = bool(numeric and wanted.intersection(map(plain, recurring)))
    else:
        is_data = bool(numeric and recurring) or 2 * numeric >= max(len(cells), 1) or 2 * len(recurring) > len(cells)
    if is_data and not (matches[top] and rows[top] in rows[top + 1 :]):
        advice = sheet.reading.advise(f"Name its {len(cells)} columns in dataset.table.columns.", "Add one.")
        start = ", ".join(rows[top])[:80]
        raise UsageError(f"{sheet.file} seems to have no header: line {sheet.lines[top]} has {start}. {advice}")
    return rows[top], top, True


def _supplied(sheet: Sheet, given: list[str], known: Sequence[str], filled: list[int]) -> tuple[list[str], int, bool]:
    """The data starts at the first row that is no title. A file to predict on may have only the `known` columns."""
    is_data = [count > 1 or width >= len(given) - 1 > 0 for count, width in zip(filled, sheet.widths, strict=False)]
    start = is_data.index(True) if any(is_data) else 0
    width = int(sheet.widths[start])
    for header in (given, [heading for heading in given if plain(heading) in set(map(plain, known))]):
        if len(header) == width or (len(header) < width and not any(sheet.rows(start, start + 1)[0][len(header) :])):
            return header, start - 1, False
    raise UsageError(f"{sheet.where(start)} has {width} cells, and dataset.table.columns names {len(given)}.")
