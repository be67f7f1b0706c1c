"""Reads a table or a list that names images, with or without a header."""

import dataclasses
import functools
import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from expkit.data.file_names import composed
from expkit.data.images.decoding import SUFFIXES
from expkit.data.images.listing import Lookup
from expkit.data.spelling import plain
from expkit.data.splits import is_by_name, split_in_cell, split_of
from expkit.data.tabular import formats, header
from expkit.data.tabular.delimited import CodePageError, EmptyError
from expkit.data.tabular.numbers import SPREADSHEET_ERROR
from expkit.data.tabular.roles import GROUP_HEADINGS
from expkit.data.tabular.sheet import Reading, Sheet
from expkit.errors import UsageError, suggest

HEADINGS = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "imagefile", "imagename", "image"),
    "label": ("label", "class", "classname", "category"),
    "group": GROUP_HEADINGS,
    "split": ("split",),
}
_IDS = ("id", "imageid", "imgid", "img", "imgname", "imgpath", "name", "fname", "idcode", "fileid", "imageindex")
_SAMPLED_ROWS = 30
_LISTED = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, SUFFIXES))}))\s+(.*)", re.IGNORECASE)


class ImageTable:
    """The rows below a table's header. Without a header, its columns are named '1', '2' and so on.

    Args:
        sheet: All rows of the file.
        top: The header's place among them. It is -1 if the format has its own header, and None if there is none.
        place: The place of the column that names the images.

    Attributes:
        root: The folder that relative paths start from.
        used: The heading of each column that has been read, by its role.
        written: Each row's path, as the table spells it.
        paths: Each row's file, spelt as on disk, once `resolve` has been called.
        named_split: The split that the file's name stands for, if any.
    """

    def __init__(self, sheet: Sheet, lookup: Lookup, top: int | None, place: int) -> None:
        self.file, self.root, self._lookup = sheet.file, lookup.root, lookup
        self.has_header, self.named_split = top is not None, split_of(sheet.file.stem)
        headings = list(sheet.columns)
        if top is not None and top >= 0:
            headings = sheet.rows(top, top + 1)[0]
            headings[place] = headings[place] or "path"
            sheet = header.below(sheet, headings, top, is_strict=False)
        self.sheet, self.used = header.body(sheet), {"path": headings[place]}
        self._header = [heading for heading, cells in self.sheet.columns.items() if cells.declared != "index"]
        self.written = self._cells(headings[place])
        self.paths: list[str] = []
        self._names = functools.cache(self._list)
        self._folder = functools.cache(self._on_disk)

    def where(self, row: int | np.integer) -> str:
        return self.sheet.where(row)

    def column(self, role: str, heading: str | None, blanks: bool = False) -> list[str] | None:
        """Returns the cells under `heading`, by default a common heading for `role`, or None if there is no column."""
        if heading == "":
            return None
        wanted = [plain(heading)] if heading else HEADINGS[role]
        found = [name for name in self._header if plain(name) in wanted]
        if len(found) > 1:
            names = " and ".join(map(repr, found))
            raise UsageError(f"{self.file} has the columns {names}. Rename one, or choose with {role}_column.")
        if not found:
            if heading:
                raise UsageError(f"{self.file} has no column {heading!r}.{suggest(heading, self._header)}")
            return None
        self.used[role] = found[0]
        return self._cells(found[0], blanks)

    def other_headings(self) -> list[str]:
        """The headings of the columns that have no role yet. Without a header, only those after the path count."""
        headings = self._header if self.has_header else self._header[self._header.index(self.used["path"]) :]
        naming = ("", *_IDS, *HEADINGS["path"])
        return [name for name in headings if name not in self.used.values() and plain(name) not in naming]

    def resolve(self, splits: Sequence[str | None], skip_missing: bool) -> None:
        """Sets `paths`. A file that is missing keeps its written path if `skip_missing`."""
        self.paths, folder = [], _folder(self.file, self._lookup)
        for row, (cell, split) in enumerate(zip(self.written, splits, strict=True)):
            direct = self._on_disk(posixpath.normpath(folder + cell.replace("\\", "/") if cell[:1] != "/" else cell))
            found = [direct] if self._is_file(direct) else self._lookup.find(cell, folder, split)
            if len(found) > 1:
                raise UsageError(
                    f"{self.where(row)}: {cell!r} could be {found[0]} or {found[1]}. Write the paths in full, or give "
                    "the table as dataset.image_folder.path and its images' folder as image_root."
                )
            if not (found or skip_missing):
                raise UsageError(
                    f"{self.where(row)}: {self.root / direct} does not exist. "
                    f"Relative paths start from {self.root / folder}."
                )
            self.paths.append(found[0] if found else direct)

    def splits(self, heading: str | None) -> list[str | None]:
        """Returns each row's split, as far as a column or the file's name says."""
        cells = self.column("split", heading) if self.has_header else None
        if not cells:
            return [self.named_split] * len(self.written)
        return [split_in_cell(cell, self.where(row)) for row, cell in enumerate(cells)]

    def _cells(self, heading: str, blanks: bool = False) -> list[str]:
        cells = self.sheet.columns[heading]
        for value in cells.distinct:
            if not (value or blanks) or SPREADSHEET_ERROR.fullmatch(value):
                where = self.where(cells.equal(value).argmax())
                raise UsageError(f"{where} has {value or 'nothing'} under {heading!r}.")
        return list(cells)

    def _is_file(self, path: str) -> bool:
        folder, name = posixpath.split(path)
        return composed(name) in self._names(folder)

    def _on_disk(self, path: str) -> str:
        folder, name = posixpath.split(path)
        if not name:
            return path
        folder = self._folder(folder)
        return posixpath.join(folder, self._names(folder).get(name, name))

    def _list(self, folder: str) -> dict[str, str]:
        try:
            return {composed(name): name for name in os.listdir(self.root / folder)}  # noqa: PTH208 - Paths are slow.
        except (OSError, ValueError):
            return {}


def read_paths(file: Path, encoding: str | None) -> ImageTable:
    """Reads a table whose column of paths has a common heading, and names existing files from the table's folder."""
    table = open_table(file, Lookup(file.parent.absolute(), list), None, encoding, is_named=True)
    assert table
    table.resolve([None] * len(table.written), skip_missing=False)
    return table


def open_table(
    file: Path, lookup: Lookup, path_column: str | None, encoding: str | None, is_named: bool
) -> ImageTable | None:
    """Returns the table if one of its columns names images. Otherwise it returns None, or raises if `is_named`."""
    wanted = [plain(path_column)] if path_column else HEADINGS["path"]
    # A stored run that is divided by names read no other table formats, and must get the same data again.
    if not is_named and is_by_name() and file.suffix.lower() not in (".csv", ".tsv", ".txt", ".jsonl"):
        return None
    try:
        sheet = _split_at_spaces(formats.open_sheet(file, Reading("dataset.image_folder", encoding), wanted))
    except UsageError as error:
        if is_named or (file.suffix.lower() != ".txt" and not isinstance(error, EmptyError)):
            raise
        # A licence or a note may be in any code page. Code page 437 has a letter for every byte.
        if isinstance(error, CodePageError) and open_table(file, lookup, path_column, "cp437", is_named):
            raise
        return None
    sheet = sheet.select(~sheet.empty_rows())
    rows = [list(sheet.columns)] * sheet.has_header + sheet.rows(0, _SAMPLED_ROWS)
    top = next((at for at, cells in enumerate(rows) if set(wanted) & set(map(plain, cells))), None)
    if top is not None and (is_named or path_column):
        places = [place for place, name in enumerate(rows[top]) if plain(name) in wanted]
        if len(places) > 1:
            names = " and ".join(repr(rows[top][place]) for place in places)
            raise UsageError(f"{file} has the columns {names}. Rename one, or choose with path_column.")
        return ImageTable(sheet, lookup, -1 if sheet.has_header else top, places[0])
    if not path_column and (found := _by_content(file, rows[:_SAMPLED_ROWS], lookup)):
        return ImageTable(sheet, lookup, -1 if sheet.has_header else found[0], found[1])
    if is_named:
        start = f"starts with {', '.join(rows[0])}" if rows else "is empty"
        raise UsageError(f"{file} needs a header with a column named {path_column or 'path'!r}, and {start}.")
    return None


def _by_content(file: Path, sample: list[list[str]], lookup: Lookup) -> tuple[int | None, int] | None:
    """Returns the header's row, or None if there is none, and the place of the column that names images."""
    folder = _folder(file, lookup)
    candidates = []
    for place, cells in enumerate(zip(*sample, strict=True)):
        hits = [at for at, cell in enumerate(cells) if cell and lookup.find(cell, folder, None)]
        top = hits[0] - 1 if hits and hits[0] else None
        heading = "" if top is None else plain(cells[top])
        is_known = heading in (*HEADINGS["path"], *_IDS)
        # Numbers, such as classes or row numbers, may happen to be the names of images too.
        are_numbers = all(cells[at].isdecimal() for at in hits)
        is_plausible = is_known or not are_numbers or (top is None and len({cells[at] for at in hits}) == len(hits) > 2)
        if hits and is_plausible and 2 * len(hits) >= len(cells) - hits[0]:
            candidates.append((are_numbers, not is_known, place, top))
    return (min(candidates)[3], min(candidates)[2]) if candidates else None


def _folder(file: Path, lookup: Lookup) -> str:
    parent = file.absolute().parent
    return f"{parent.relative_to(lookup.root).as_posix()}/" if lookup.root in parent.parents else ""


def _split_at_spaces(sheet: Sheet) -> Sheet:
    """Splits the lines of a list such as 'images/my cat.jpg 3', which has no other delimiter."""
    if sheet.file.suffix.lower() != ".txt" or len(sheet.columns) > 1:
        return sheet

    def parts(line: str) -> list[str]:
        if match := _LISTED.fullmatch(line):
            return [match[1], *(match[2].split() if re.fullmatch(r"[-+\d.eE\s]+", match[2]) else [match[2]])]
        return [line] if line.lower().endswith(SUFFIXES) else line.split()

    split = formats.sheet_of_rows(sheet.file, sheet.reading, list(map(parts, sheet.columns["1"])), sheet.lines.tolist())
    return dataclasses.replace(split, delimiter=" ")
