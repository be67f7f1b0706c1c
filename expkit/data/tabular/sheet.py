"""A table file as columns of text, whatever its format."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from expkit.data.file_names import composed
from expkit.data.tabular import text
from expkit.errors import UsageError, suggest

PARQUET_SUFFIXES = (".parquet", ".pq")
SUFFIXES = (*text.SUFFIXES, *PARQUET_SUFFIXES)


@dataclasses.dataclass(frozen=True)
class Sheet:
    """The cells of a table, trimmed and in composed Unicode. An empty cell is ''.

    Attributes:
        columns: The cells under each heading.
        lines: The line of each row in a text file.
        delimiter: What separates the cells of a text file, and '' for Parquet.
        strings: The headings whose cells the file itself declares to be text.
        nested: The headings whose cells are lists, records or bytes. They read as empty.
    """

    file: Path
    columns: dict[str, list[str]]
    lines: Sequence[int]
    delimiter: str = ""
    strings: frozenset[str] = frozenset()
    nested: frozenset[str] = frozenset()

    def where(self, row: int) -> str:
        return f"{self.file}, {'line' if self.delimiter else 'row'} {self.lines[row]}"

    def find(self, heading: str) -> str | None:
        """Returns the file's spelling of `heading`, whose case and separators may differ, or None."""
        if composed(heading) in self.columns:
            return composed(heading)
        found = [own for own in self.columns if text.plain(own) == text.plain(heading)]
        if len(found) > 1:
            raise UsageError(f"{self.file} has the columns {found[0]!r} and {found[1]!r}. Which is {heading!r}?")
        return found[0] if found else None

    def require(self, heading: str, setting: str = "") -> str:
        if (found := self.find(heading)) is None:
            hint = suggest(heading, self.columns) or f" It has: {', '.join(list(self.columns)[:40])}."
            raise UsageError(f"{setting and setting + ': '}{self.file} has no column {heading!r}.{hint}")
        return found

    def cells(self, heading: str) -> list[str]:
        found = self.require(heading)
        if found in self.nested:
            raise UsageError(f"{self.file}: {found!r} holds lists, records or bytes. Name it in dataset.table.ignore.")
        return self.columns[found]


def read_sheet(file: Path, *known_headings: str) -> Sheet:
    """In a text file, the header is the first row that has one of `known_headings`, so a title may precede it."""
    if file.suffix.lower() not in SUFFIXES:
        raise UsageError(f"{file} is not a CSV, TSV or Parquet file. Save a spreadsheet as 'CSV UTF-8'.")
    sheet = _parquet(file) if file.suffix.lower() in PARQUET_SUFFIXES else _text(file, known_headings)
    if not sheet.lines:
        raise UsageError(f"{file} has no rows below its header.")
    return sheet


def _text(file: Path, known_headings: Sequence[str]) -> Sheet:
    rows, delimiter = text.read_cells(file)
    if not rows:
        raise UsageError(f"{file} is empty.")
    wanted = set(map(text.plain, known_headings))
    top = next((at for at, (_, cells) in enumerate(rows[:20]) if wanted.intersection(map(text.plain, cells))), 0)
    header, rows = [composed(heading) for heading in rows[top][1]], rows[top + 1 :]
    width = max(place + 1 for place, heading in enumerate(header) if heading)
    for line, cells in rows:
        if any(cells[width:]):
            raise UsageError(
                f"{file}, line {line} has more cells than the header. Quote cells that hold {delimiter!r}."
            )
        if len(cells) < width:
            raise UsageError(f"{file}, line {line} has {len(cells)} of {width} cells. Is it cut short, or a note?")
        if cells[:width] == header[:width]:
            raise UsageError(f"{file}, line {line} repeats the header. Delete it.")
    columns: dict[str, list[str]] = {}
    for place, heading in enumerate(header[:width]):
        column = [cell if cell.isascii() else _tidy(cell) for cell in (cells[place] for _, cells in rows)]
        if heading in columns:
            raise UsageError(f"{file} has two columns named {heading!r}. Rename one.")
        if heading:
            columns[heading] = column
        elif place and any(column):  # The first is where pandas and R write row numbers.
            raise UsageError(f"Column {place + 1} of {file} has no heading. Give it one.")
    return Sheet(file, columns, [line for line, _ in rows], delimiter)


def _parquet(file: Path) -> Sheet:
    # Imported here because it takes a while, and runs on other data do not need it.
    import pyarrow as pa
    import pyarrow.parquet

    try:
        with file.open("rb") as stream:
            table = pyarrow.parquet.read_table(stream)
    except (OSError, pa.ArrowException) as error:
        raise UsageError(f"Cannot read {file} as Parquet: {error}") from None
    columns, strings, nested = {}, set(), set()
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name.startswith("__index_level_"):  # Row numbers from pandas.
            continue
        heading = composed(name.strip())
        if pa.types.is_nested(column.type) or column.type in (pa.binary(), pa.large_binary()):
            nested.add(heading)
            columns[heading] = [""] * table.num_rows
            continue
        if pa.types.is_dictionary(column.type) or column.type in (pa.string(), pa.large_string()):
            strings.add(heading)
        columns[heading] = [_tidy((cell or "").strip()) for cell in column.cast(pa.large_string()).to_pylist()]
    return Sheet(file, columns, range(1, table.num_rows + 1), "", frozenset(strings), frozenset(nested))


def _tidy(cell: str) -> str:
    return composed(cell).replace("\u00a0", " ")
