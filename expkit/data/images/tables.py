"""Reads a table or a list that names images, with or without a header."""

import functools
import json
import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from expkit.data.file_names import composed
from expkit.data.images.decoding import SUFFIXES
from expkit.data.images.listing import Lookup
from expkit.data.splits import split_in_cell, split_of
from expkit.data.tabular.text import GROUP_HEADINGS, SPREADSHEET_ERROR, plain, read_cells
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

Rows = list[tuple[int, list[str]]]


class ImageTable:
    """The rows below a table's header. Without a header, its columns are named '1', '2' and so on.

    Args:
        top: The header's place among `rows`, or None.
        place: The place of the column that names the images.

    Attributes:
        root: The folder that relative paths start from.
        used: The heading of each column that has been read, by its role.
        written: Each row's path, as the table spells it.
        paths: Each row's file, spelt as on disk, once `resolve` has been called.
        named_split: The split that the file's name stands for, if any.
    """

    def __init__(self, file: Path, lookup: Lookup, rows: Rows, top: int | None, place: int) -> None:
        self.file, self.root, self._lookup, self._place = file, lookup.root, lookup, place
        self.has_header, self.named_split = top is not None, split_of(file.stem)
        width = max(len(cells) for _, cells in rows)
        self._header = [str(number + 1) for number in range(width)] if top is None else rows[top][1]
        self._rows = rows if top is None else rows[top + 1 :]
        if not self._rows:
            raise UsageError(f"{file} has no rows below its header.")
        for line, cells in self._rows:
            if any(cells[len(self._header) :]):
                raise UsageError(f"{file}, line {line} has more cells than the header. Quote cells that hold commas.")
        self.used = {"path": self._header[place]}
        self.written = self._cells(place)
        self.paths: list[str] = []
        self._names = functools.cache(self._list)
        self._folder = functools.cache(self._on_disk)

    @property
    def lines(self) -> list[int]:
        return [line for line, _ in self._rows]

    def where(self, row: int) -> str:
        return f"{self.file}, line {self._rows[row][0]}"

    def column(self, role: str, heading: str | None, blanks: bool = False) -> list[str] | None:
        """Returns the cells under `heading`, by default a common heading for `role`, or None if there is no column."""
        if heading == "":
            return None
        wanted = [plain(heading)] if heading else HEADINGS[role]
        places = [place for place, name in enumerate(self._header) if plain(name) in wanted]
        if len(places) > 1:
            names = " and ".join(repr(self._header[place]) for place in places)
            raise UsageError(f"{self.file} has the columns {names}. Rename one, or choose with {role}_column.")
        if not places:
            if heading:
                raise UsageError(f"{self.file} has no column {heading!r}.{suggest(heading, self._header)}")
            return None
        self.used[role] = self._header[places[0]]
        return self._cells(places[0], blanks)

    def other_headings(self) -> list[str]:
        """The headings of the columns that have no role yet. Without a header, only those after the path count."""
        headings = self._header if self.has_header else self._header[self._place :]
        taken = {"", *self.used.values()}
        return [name for name in headings if name not in taken and plain(name) not in (*_IDS, *HEADINGS["path"])]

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

    def _cells(self, place: int, blanks: bool = False) -> list[str]:
        values = [composed(cells[place]) if place < len(cells) else "" for _, cells in self._rows]
        for row, value in enumerate(values):
            if not (value or blanks) or SPREADSHEET_ERROR.fullmatch(value):
                raise UsageError(f"{self.where(row)} has {value or 'nothing'} under {self._header[place]!r}.")
        return values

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


def read_paths(file: Path) -> ImageTable:
    """Reads a table whose column of paths has a common heading, and names existing files from the table's folder."""
    table = open_table(file, Lookup(file.parent.absolute(), list), None, is_named=True)
    assert table
    table.resolve([None] * len(table.written), skip_missing=False)
    return table


def open_table(file: Path, lookup: Lookup, path_column: str | None, is_named: bool) -> ImageTable | None:
    """Returns the table if one of its columns names images. Otherwise it returns None, or raises if `is_named`."""
    try:
        rows = _json_lines(file) if file.suffix.lower() == ".jsonl" else _split_at_spaces(file, read_cells(file).rows)
    except UsageError:
        if is_named or file.suffix.lower() != ".txt":
            raise
        return None  # A licence or a note.
    wanted = [plain(path_column)] if path_column else HEADINGS["path"]
    top = next((at for at, (_, cells) in enumerate(rows) if set(wanted) & set(map(plain, cells))), None)
    if top is not None and (is_named or path_column):
        places = [place for place, name in enumerate(rows[top][1]) if plain(name) in wanted]
        if len(places) > 1:
            names = " and ".join(repr(rows[top][1][place]) for place in places)
            raise UsageError(f"{file} has the columns {names}. Rename one, or choose with path_column.")
        return ImageTable(file, lookup, rows, top, places[0])
    if not path_column and (found := _by_content(file, rows, lookup)):
        return ImageTable(file, lookup, rows, *found)
    if is_named:
        start = f"starts with {', '.join(rows[0][1])}" if rows else "is empty"
        raise UsageError(f"{file} needs a header with a column named {path_column or 'path'!r}, and {start}.")
    return None


def _by_content(file: Path, rows: Rows, lookup: Lookup) -> tuple[int | None, int] | None:
    """Returns the header's row, or None if there is none, and the place of the column that names images."""
    sample, folder = [cells for _, cells in rows[:_SAMPLED_ROWS]], _folder(file, lookup)
    candidates = []
    for place in range(max(map(len, sample), default=0)):
        cells = [row[place] if place < len(row) else "" for row in sample]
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


def _split_at_spaces(file: Path, rows: Rows) -> Rows:
    """Splits the lines of a list such as 'images/my cat.jpg 3', which has no other delimiter."""
    if file.suffix.lower() != ".txt" or any(len(cells) > 1 for _, cells in rows):
        return rows

    def parts(line: str) -> list[str]:
        if match := _LISTED.fullmatch(line):
            return [match[1], *(match[2].split() if re.fullmatch(r"[-+\d.eE\s]+", match[2]) else [match[2]])]
        return [line] if line.lower().endswith(SUFFIXES) else line.split()

    return [(line, parts(cells[0])) for line, cells in rows]


def _json_lines(file: Path) -> Rows:
    """Reads Hugging Face's metadata.jsonl. A list becomes its JSON text."""
    records = []
    try:
        lines = file.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Cannot read {file} as UTF-8 text: {error}.") from None
    for line, content in enumerate(lines, 1):
        try:
            records += [(line, dict(json.loads(content)))] if content.strip() else []
        except (ValueError, TypeError):
            raise UsageError(f"{file}, line {line} is not a JSON object.") from None
    header = list({key: None for _, record in records for key in record})

    def cell(value: object) -> str:
        return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    return [(0, header), *((line, [cell(record.get(key)) for key in header]) for line, record in records)]
