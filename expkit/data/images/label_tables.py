"""Reads a table or a list that names images, with or without a header."""

import json
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from expkit.data.images.catalog import SPLIT_NAMES
from expkit.data.images.decoding import SUFFIXES
from expkit.data.images.listing import composed
from expkit.data.images.lookup import Lookup
from expkit.data.images.split_names import split_of
from expkit.data.images.tables import HEADINGS, Table
from expkit.data.tabular import text
from expkit.errors import UsageError

_IDS = ("id", "imageid", "imgid", "img", "imgname", "imgpath", "name", "fname", "idcode", "fileid", "imageindex")
_SAMPLED_ROWS = 30
_LISTED = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, SUFFIXES))}))\s+(.*)", re.IGNORECASE)

Rows = list[tuple[int, list[str]]]


class LabelTable(Table):
    """A table whose paths are resolved by a `Lookup`. Without a header, its columns are named '1', '2' and so on.

    Attributes:
        has_header: Whether the file has one.
        named_split: The split that the file's name stands for, if any.
    """

    def __init__(self, file: Path, lookup: Lookup, rows: Rows, top: int | None, place: int) -> None:
        self.file, self.root, self._lookup = file, lookup.root, lookup
        self.has_header, self.named_split = top is not None, split_of(file.stem)
        width = max(len(cells) for _, cells in rows)
        header = [str(number + 1) for number in range(width)] if top is None else rows[top][1]
        self._adopt(header, rows if top is None else rows[top + 1 :])
        self.used["path"], self._place = header[place], place
        self.written = self._cells(place)

    def other_headings(self) -> list[str]:
        """The headings of the columns that have no role yet. Without a header, only those after the path count."""
        headings = self._header if self.has_header else self._header[self._place :]
        taken = {"", *self.used.values()}
        return [name for name in headings if name not in taken and text.plain(name) not in (*_IDS, *HEADINGS["path"])]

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

    def _is_file(self, path: str) -> bool:
        folder, name = posixpath.split(path)
        return composed(name) in self._names(folder)

    def splits(self, heading: str | None) -> list[str | None]:
        """Returns each row's split, as far as a column or the file's name says."""
        cells = self.column("split", heading) if self.has_header else None
        for row, cell in enumerate(cells or ()):
            if cell.lower() not in SPLIT_NAMES:
                raise UsageError(f"{self.where(row)} has the split {cell!r}. Write train, validation or test.")
        return [SPLIT_NAMES[cell.lower()] for cell in cells] if cells else [self.named_split] * len(self.written)


def open_table(file: Path, lookup: Lookup, path_column: str | None, is_named: bool) -> LabelTable | None:
    """Returns the table if one of its columns names images. Otherwise it returns None, or raises if `is_named`."""
    try:
        rows = (
            _json_lines(file) if file.suffix.lower() == ".jsonl" else _split_at_spaces(file, text.read_cells(file).rows)
        )
    except UsageError:
        if is_named or file.suffix.lower() != ".txt":
            raise
        return None  # A licence or a note.
    wanted = [text.plain(path_column)] if path_column else HEADINGS["path"]
    top = next((at for at, (_, cells) in enumerate(rows) if set(wanted) & set(map(text.plain, cells))), None)
    if top is not None and (is_named or path_column):
        places = [place for place, name in enumerate(rows[top][1]) if text.plain(name) in wanted]
        if len(places) > 1:
            names = " and ".join(repr(rows[top][1][place]) for place in places)
            raise UsageError(f"{file} has the columns {names}. Rename one, or choose with path_column.")
        return LabelTable(file, lookup, rows, top, places[0])
    if not path_column and (found := _by_content(file, rows, lookup)):
        return LabelTable(file, lookup, rows, *found)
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
        heading = "" if top is None else text.plain(cells[top])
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
