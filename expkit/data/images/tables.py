"""Reads CSV and TSV tables of image paths."""

import dataclasses
import functools
import logging
import os
import posixpath
from pathlib import Path

from expkit.data.images.listing import composed
from expkit.data.tabular.text import GROUP_HEADINGS, SPREADSHEET_ERROR, plain, read_cells
from expkit.data.tabular.text import SUFFIXES as SUFFIXES
from expkit.errors import UsageError, suggest

log = logging.getLogger(__name__)

HEADINGS = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "imagefile", "imagename", "image"),
    "label": ("label", "class", "classname", "category"),
    "group": GROUP_HEADINGS,
    "split": ("split",),
}


@dataclasses.dataclass(frozen=True)
class Columns:
    """The heading of each column to read. None looks for the common headings, and '' ignores the column."""

    path: str | None = None
    label: str | None = None
    group: str | None = None
    split: str | None = None


class Table:
    """The rows below a table's header, which is the first row that has the path column.

    Attributes:
        root: The folder that relative paths start from.
        used: The heading of each column that has been read, by its role.
        written: Each row's path, as the table spells it.
        paths: Each row's file, spelt as on disk.
    """

    def __init__(self, file: Path, path_column: str | None = None, root: Path | None = None) -> None:
        self.file, self.root = file, (root or file.parent).absolute()
        rows = read_cells(file).rows
        wanted = {plain(path_column)} if path_column else set(HEADINGS["path"])
        top = next((at for at, (_, cells) in enumerate(rows) if wanted & set(map(plain, cells))), None)
        if top is None:
            found = f"starts with {', '.join(rows[0][1])}" if rows else "is empty"
            raise UsageError(f"{file} needs a header with a column named {path_column or 'path'!r}, and {found}.")
        self._adopt(rows[top][1], rows[top + 1 :])
        self.written = self.column("path", path_column) or []
        self.paths = [self._on_disk(posixpath.normpath(path.replace("\\", "/"))) for path in self.written]

    def _adopt(self, header: list[str], rows: list[tuple[int, list[str]]]) -> None:
        file, self._header, self._rows = self.file, header, rows
        if not self._rows:
            raise UsageError(f"{file} has no rows below its header.")
        for line, cells in self._rows:
            if any(cells[len(self._header) :]):
                raise UsageError(f"{file}, line {line} has more cells than the header. Quote cells that hold commas.")
        self.used: dict[str, str] = {}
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

    def _cells(self, place: int, blanks: bool = False) -> list[str]:
        values = [composed(cells[place]) if place < len(cells) else "" for _, cells in self._rows]
        for row, value in enumerate(values):
            if not (value or blanks) or SPREADSHEET_ERROR.fullmatch(value):
                raise UsageError(f"{self.where(row)} has {value or 'nothing'} under {self._header[place]!r}.")
        return values

    def require_files(self) -> None:
        for row, path in enumerate(self.paths):
            folder, name = posixpath.split(path)
            if composed(name) not in self._names(folder):
                raise UsageError(
                    f"{self.where(row)}: {self.root / path} does not exist. Relative paths start from {self.root}."
                )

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
