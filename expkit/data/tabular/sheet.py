"""A table as columns of text, whatever its format, and the settings with which a file is read."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from expkit.data.file_names import composed
from expkit.data.spelling import plain
from expkit.errors import UsageError, suggest

log = logging.getLogger(__name__)

# The endings of the tables that are looked for in a folder. A table that a setting names may have any ending.
SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pq", ".xlsx")
UNNAMED = "Unnamed: 0"


@dataclasses.dataclass(frozen=True)
class Reading:
    """How to read a file. Most attributes are the parameters of `dataset.table`, where `header` is `columns`.

    Attributes:
        component: The data set whose settings a message may advise.
        mark: The decimal mark that the training file showed, if any.
        delimiter: What separated the cells of that file.
    """

    component: str = "dataset.table"
    encoding: str | None = None
    sheet: str | None = None
    header: Sequence[str] | None = None
    missing: Sequence[str] = ()
    decimal: str | None = None
    day_first: bool | None = None
    mark: str | None = None
    delimiter: str = ","

    def advise(self, setting: str, otherwise: str = "") -> str:
        """Chooses the end of a message, since only `dataset.table` has a setting for everything."""
        return setting if self.component == "dataset.table" else otherwise


class Cells:
    """A column's text, trimmed and in composed Unicode. An empty cell is ''.

    Attributes:
        declared: What the file's own types say of it. An 'index' names the rows, and 'nested' is no single value.
        floats: Where `numbers` keeps what it has parsed.
    """

    def __init__(self, array: pa.ChunkedArray, declared: Literal["", "text", "category", "index", "nested"] = ""):
        self.array, self.declared = array, declared
        self.floats: dict[str, np.ndarray] = {}

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Cells":
        return cls(pa.chunked_array([texts], pa.string()))

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, row: int | np.integer) -> str:
        return self.array[row].as_py()

    def __iter__(self) -> Iterator[str]:
        return iter(self.array.to_pylist())

    @functools.cached_property
    def coded(self) -> tuple[pa.Array, np.ndarray]:
        """The distinct cells in the order in which they first occur, and each row's place among them."""
        coded = self.array.dictionary_encode().combine_chunks()
        return coded.dictionary, coded.indices.to_numpy()

    @property
    def distinct(self) -> list[str]:
        return self.coded[0].to_pylist()

    def mapped(self, function: Callable[[str], object], dtype: type = object) -> np.ndarray:
        """Returns the function's value for each row, from one call for each distinct cell."""
        return np.array(list(map(function, self.distinct)), dtype)[self.coded[1]]

    def equal(self, cell: str) -> np.ndarray:
        return pc.equal(self.array, cell).to_numpy()


@dataclasses.dataclass(frozen=True)
class Sheet:
    """The cells of a table. Until its header has been found, the columns are named '1', '2' and so on.

    Attributes:
        lines: Each row's line in a text file, or else its row in the file.
        places: Each row's place below the header, from 0. Leaving out rows does not change it.
        delimiter: What separates the cells of a text file, and '' for other formats.
        widths: How many cells each row of a text file has.
        tab: The name of a workbook's sheet.
        notes: A sentence about each thing that has been left out or read as something else.
    """

    file: Path
    reading: Reading
    columns: dict[str, Cells]
    lines: np.ndarray
    places: np.ndarray
    widths: np.ndarray
    delimiter: str = ""
    has_header: bool = False
    tab: str = ""
    notes: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, file: Path, reading: Reading, columns: dict[str, Cells], lines: Sequence[int] | np.ndarray) -> "Sheet":
        widths = np.full(len(lines), len(columns), np.int32)
        return cls(file, reading, columns, np.array(lines, np.int32), np.arange(len(lines), dtype=np.int32), widths)

    def __len__(self) -> int:
        return len(self.lines)

    def where(self, row: int | np.integer) -> str:
        return f"{self.file}, {'line' if self.delimiter else 'row'} {self.lines[row]}"

    def has(self, row: int | np.integer, heading: str) -> str:
        """Returns the start of a message about a cell."""
        cell = self.cells(heading)[row]
        return f"{self.where(row)} has {repr(cell[:80]) if cell else 'nothing'} under {heading!r}"

    def first(self, heading: str, cell: str) -> str:
        """Returns the start of a message about the first row that has `cell`."""
        return self.has(self.cells(heading).equal(cell).argmax(), heading)

    def find(self, heading: str) -> str | None:
        """Returns the file's spelling of `heading`, whose case and separators may differ, or None."""
        if composed(heading) in self.columns:
            return composed(heading)
        found = [own for own in self.columns if plain(own) == plain(heading)]
        if len(found) > 1:
            raise UsageError(f"{self.file} has the columns {found[0]!r} and {found[1]!r}. Which is {heading!r}?")
        return found[0] if found else None

    def require(self, heading: str, setting: str = "") -> str:
        if (found := self.find(heading)) is None:
            hint = suggest(heading, self.columns) or f" Its header has: {', '.join(list(self.columns)[:40])}."
            raise UsageError(f"{setting and setting + ': '}{self.file} has no column {heading!r}.{hint}")
        return found

    def cells(self, heading: str) -> Cells:
        return self.columns[self.require(heading)]

    def rows(self, start: int, stop: int) -> list[list[str]]:
        columns = (cells.array[start:stop].to_pylist() for cells in self.columns.values())
        return [list(row) for row in zip(*columns, strict=True)]

    def select(self, kept: np.ndarray) -> "Sheet":
        """Returns the rows for which `kept` is true. It shares its notes with this sheet."""
        if kept.all():
            return self
        rows = np.flatnonzero(kept)
        is_range = len(rows) and rows[-1] - rows[0] == len(rows) - 1  # A contiguous range needs no copy.
        columns = {
            heading: Cells(own.array[rows[0] : rows[-1] + 1] if is_range else own.array.take(rows), own.declared)
            for heading, own in self.columns.items()
        }
        lines, places, widths = self.lines[rows], self.places[rows], self.widths[rows]
        return dataclasses.replace(self, columns=columns, lines=lines, places=places, widths=widths)

    def without(self, left_out: np.ndarray, what: str) -> "Sheet":
        self.note_left_out(left_out, what)
        return self.select(~left_out)

    def note_left_out(self, rows: np.ndarray, what: str) -> None:
        """Notes the count of these rows, and the first of them."""
        if rows.any():
            row = int(rows.argmax())
            start = ", ".join(filter(None, self.rows(row, row + 1)[0]))[:60]
            self.notes.append(f"Leaving out {rows.sum():,} row(s) {what}, first {self.where(row)}: {start!r}.")

    def empty_rows(self) -> np.ndarray:
        empty = np.ones(len(self), bool)
        for cells in self.columns.values():
            if empty.any():
                empty &= cells.equal("")
        return empty

    def report(self) -> None:
        for note in dict.fromkeys(self.notes):
            log.warning("%s", note)
