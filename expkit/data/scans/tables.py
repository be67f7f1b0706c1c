"""Tables with a row for each case: of paths to its files, of its labels, or of both."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

from expkit.data.scans import formats
from expkit.data.scans.cases import Case, Collection, columns_of_scans
from expkit.data.scans.formats import stem
from expkit.data.scans.subjects import Roles
from expkit.data.splits import is_by_name, split_in_cell
from expkit.data.tabular.header import read_sheet
from expkit.data.tabular.sheet import UNNAMED, Reading, Sheet
from expkit.errors import UsageError, suggest

log = logging.getLogger(__name__)

_NAMES = ("sample", "case", "case_id", "id", "name", "subject", "subject_id", "patient", "patient_id")
_GROUPS = ("group", "patient", "patient_id", "subject", "subject_id")
_SPLIT = "split"


def read(file: Path, encoding: str | None = None) -> Sheet:
    sheet = read_sheet(file, Reading("dataset.nifti", encoding), [*_NAMES, "image"])
    sheet.report()
    kept = {name: cells for name, cells in sheet.columns.items() if not name.startswith((UNNAMED, "__index_level_"))}
    return dataclasses.replace(sheet, columns=kept)


def file_columns(sheet: Sheet) -> list[str]:
    return columns_of_scans(
        {heading: list(cells) for heading, cells in sheet.columns.items()},
        sheet.file.parent,
        naming=set(map(sheet.find, (*_NAMES, *_group_headings()))),
    )


def divides(sheet: Sheet) -> bool:
    """Whether the table has splits or groups, without which training and validation could share a patient."""
    return any(
        sheet.find(name) not in (None, _name_column(sheet, required=True)) for name in (*_group_headings(), _SPLIT)
    )


def label_columns(sheet: Sheet, names_rows: bool) -> list[str]:
    """Returns the columns that have no other role. With `names_rows`, one of them must name the cases."""
    taken = {*file_columns(sheet), *map(sheet.find, (*_NAMES, *_group_headings(), _SPLIT))}
    return [heading for heading in sheet.columns if heading not in taken | {_name_column(sheet, names_rows)}]


def of_paths(sheet: Sheet, roles: Roles) -> Collection:
    """Relative paths start at the table's folder. Without a column of names, a case is named by its first file."""
    if not (columns := file_columns(sheet)):
        raise UsageError(f"{sheet.file} has no column of {formats.NAMES} files. If it holds labels, give its folder.")
    channels, mask = roles.among(columns, sheet.file)

    def path(heading: str, row: int) -> Path:
        cell = sheet.columns[heading][row]
        file = sheet.file.parent / Path(cell.replace("\\", "/")).expanduser()
        if not (cell and formats.is_scan(file) and file.exists()):
            raise UsageError(f"{sheet.where(row)}: {heading!r} is {cell!r}, which is no existing scan.")
        return file

    rows = range(len(sheet.lines))
    images = [tuple(path(heading, row) for heading in channels) for row in rows]
    naming = _name_column(sheet, required=False)
    candidates = [
        list(sheet.columns[naming]) if naming else [],
        [stem(files[0].name) for files in images],
        [files[0].parent.name for files in images],
        [stem(cell).replace("\\", "/") for cell in sheet.columns[channels[0]]],
    ]
    names = next((names for names in candidates if all(names) and len(set(names)) == len(rows)), candidates[-1])
    cases = [
        _placed(
            Case(names[row], images[row], path(mask, row) if mask and sheet.columns[mask][row] else None), sheet, row
        )
        for row in rows
    ]
    return Collection(sheet.file.parent, "table", cases, channels)


def joined(collection: Collection, sheet: Sheet) -> Collection:
    """Gives each case its row of a label table."""
    rows: dict[str, int] = {}
    for row, name in enumerate(sheet.columns[_name_column(sheet, required=True)]):
        if rows.setdefault(name, row) != row:
            raise UsageError(f"{sheet.where(row)} repeats the subject {name!r}.")
    names = [case.name for case in collection.cases]
    rows = _with_leading_zeros(rows, names)
    if absent := [name for name in names if name not in rows]:
        raise UsageError(f"{sheet.file} has no row for {absent[0]!r}.{suggest(absent[0], rows.keys() - set(names))}")
    if spare := sorted(rows.keys() - set(names)):
        log.warning("%d row(s) of %s have no scans and are left out, such as %r.", len(spare), sheet.file, spare[0])
    return dataclasses.replace(collection, cases=[_placed(case, sheet, rows[case.name]) for case in collection.cases])


def _with_leading_zeros(rows: dict[str, int], names: Sequence[str]) -> dict[str, int]:
    """A spreadsheet saves the subject 007 as 7."""
    numbered = [name for name in names if name.isdecimal()]
    by_number = {int(name): name for name in numbered}
    if len(by_number) < len(numbered):
        return rows
    renamed = {by_number.get(int(name), name) if name.isdecimal() else name: row for name, row in rows.items()}
    return renamed if len(renamed) == len(rows) else rows


def _group_headings() -> tuple[str, ...]:
    """A stored run that is divided by names took `group_id` for a label, and must go on doing so."""
    return _GROUPS if is_by_name() else (*_GROUPS, "group_id")


def _name_column(sheet: Sheet, required: bool) -> str:
    files = file_columns(sheet)
    found = (heading for heading in map(sheet.find, _NAMES) if heading and heading not in files)
    return next(found, next(iter(sheet.columns)) if required else "")


def _placed(case: Case, sheet: Sheet, row: int) -> Case:
    split, group = case.split, ""
    if heading := sheet.find(_SPLIT):
        split = split_in_cell(cell := sheet.columns[heading][row], sheet.where(row))
        if case.split not in ("train", split):
            raise UsageError(f"{sheet.where(row)} has the split {cell!r}, and {case.images[0]} lies in another.")
    heading = next(filter(None, map(sheet.find, _group_headings())), None)
    if heading and not (group := sheet.columns[heading][row]):
        raise UsageError(f"{sheet.where(row)} has nothing under {heading!r}.")
    return dataclasses.replace(case, split=split, group=group, row=row)
