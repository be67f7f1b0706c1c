"""Opens a table by what its file holds: delimited text, JSON Lines, Parquet or a workbook, compressed or not."""

import dataclasses
import datetime
import io
import itertools
import json
import lzma
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from expkit.data.file_names import composed, is_clutter
from expkit.data.spelling import plain
from expkit.data.splits import is_by_name
from expkit.data.tabular import delimited
from expkit.data.tabular.sheet import Cells, Reading, Sheet
from expkit.errors import UsageError

# The header is looked for in this many rows.
TOP_ROWS = 50

_CODECS = {rb"\x1f\x8b": "gzip", rb"BZh\d1AY&SY": "bz2", rb"\x28\xb5\x2f\xfd": "zstd"}
_STRINGS = (pa.string(), pa.large_string())
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())


def open_sheet(file: Path, reading: Reading, known: Sequence[str]) -> Sheet:
    """Returns all rows of a file. Of a workbook it takes the sheet that has one of the `known` headings."""
    try:
        if file.is_dir() and any(file.rglob("*.parquet")):
            return _parquet(file, file, reading)
        data = _unpacked(file, file.read_bytes())
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
        raise UsageError(f"Cannot read {file}: {getattr(error, 'strerror', None) or error}.") from None
    if data[:4] == data[-4:] == b"PAR1" or file.suffix.lower() in (".parquet", ".pq"):
        return _parquet(file, pa.BufferReader(data), reading)
    if data.startswith(b"PK\3\4"):
        return _workbook(file, data, reading, known)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise UsageError(f"{file} is an .xls workbook, or has a password. Save it as .xlsx without one.")
    read = _json_lines if ".jsonl" in file.name.lower() else delimited.read
    data = delimited.decode(file, data, reading)
    return read(file, data, reading)


def sheet_of_rows(file: Path, reading: Reading, rows: Sequence[Sequence[str]], lines: Sequence[int]) -> Sheet:
    columns = itertools.zip_longest(*rows, fillvalue="")
    return Sheet.of(file, reading, {str(place + 1): Cells.of(own) for place, own in enumerate(columns)}, lines)


def _unpacked(file: Path, data: bytes) -> bytes:
    if codec := next((codec for start, codec in _CODECS.items() if re.match(start, data)), None):
        return pa.CompressedInputStream(pa.BufferReader(data), codec).read()
    if data.startswith(b"\xfd7zXZ"):
        return lzma.decompress(data)
    if not data.startswith(b"PK\3\4"):
        return data
    archive = zipfile.ZipFile(io.BytesIO(data))
    if "[Content_Types].xml" in archive.namelist():
        return data
    names = [own.filename for own in archive.infolist() if not (own.is_dir() or is_clutter(Path(own.filename).name))]
    if len(names) != 1:
        raise UsageError(f"{file} holds {len(names)} files. Unpack the table, or save it as CSV, .xlsx or Parquet.")
    return archive.read(names[0])


def _json_lines(file: Path, data: bytes, reading: Reading) -> Sheet:
    records = {}
    for line, content in enumerate(data.split(b"\n"), 1):
        try:
            if content.strip():
                records[line] = dict(json.loads(content))
        except (ValueError, TypeError):
            raise UsageError(f"{file}, line {line} is not a JSON object.") from None
    header = {key: None for record in records.values() for key in record}
    columns = {key: Cells.of([_text(record.get(key)) for record in records.values()]) for key in header}
    return dataclasses.replace(Sheet.of(file, reading, columns, list(records)), has_header=True)


def _text(value: Any) -> str:
    """Writes a typed value as a CSV file would have it. A list becomes its JSON text."""
    if isinstance(value, datetime.timedelta):
        return f"{value.total_seconds()} s"
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else composed(str(value)).strip()


def _parquet(file: Path, source: Any, reading: Reading) -> Sheet:
    import pyarrow.parquet  # Late, because it takes a while.

    try:
        table = pyarrow.parquet.read_table(source)
    except (OSError, pa.ArrowException) as error:
        raise UsageError(f"Cannot read {file} as Parquet: {error}") from None
    # A stored run that is divided by names ignored pandas's metadata, and must go on doing so.
    pandas = {} if is_by_name() else table.schema.pandas_metadata or {}
    categories = {own["field_name"] for own in pandas.get("columns", ()) if own["pandas_type"] == "categorical"}
    columns: dict[str, Cells] = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        for heading, cells in _typed(composed(name.strip()), column):
            if columns.setdefault(heading, cells) is not cells:
                raise UsageError(f"{file} has two columns named {heading!r}. Rename one.")
            if name in pandas.get("index_columns", ()) or name.startswith("__index_level_"):
                cells.declared = "index"
            elif name in categories:
                cells.declared = "category"
    return dataclasses.replace(Sheet.of(file, reading, columns, range(1, len(table) + 1)), has_header=True)


def _typed(heading: str, column: pa.ChunkedArray) -> Iterator[tuple[str, Cells]]:
    """Yields a column as text. A record gives one for each field, and a vector of floats one for each place."""
    kind = column.type
    if isinstance(kind, pa.BaseExtensionType) and kind.extension_name != "arrow.uuid":
        yield from _typed(heading, pa.chunked_array([chunk.storage for chunk in column.chunks], kind.storage_type))
    elif pa.types.is_struct(kind):
        for field, values in zip(kind, column.flatten(), strict=True):
            yield from _typed(f"{heading}.{field.name}", values)
    elif length := _vector_length(column):
        for place in range(length):
            yield from _typed(f"{heading}.{place}", pc.list_element(column, place))
    elif pa.types.is_nested(kind):
        yield heading, Cells(Cells.of(list(map(_text, column.to_pylist()))).array, "nested")
    elif isinstance(kind, pa.BaseExtensionType) or (pa.types.is_duration(kind) and not is_by_name()):
        yield heading, Cells.of(list(map(_text, column.to_pylist())))
    else:
        try:
            text = pc.utf8_trim_whitespace(column.cast(pa.string()).fill_null(""))
        except pa.ArrowException:  # Bytes that are no text.
            yield heading, Cells(Cells.of([""] * len(column)).array, "nested")
            return
        if pc.any(pc.invert(pc.string_is_ascii(text))).as_py():
            text = Cells.of(list(map(composed, text.to_pylist()))).array
        is_text = kind in (*_STRINGS, *_BYTES) or (kind == pa.string_view() and not is_by_name())
        yield heading, Cells(text, "category" if pa.types.is_dictionary(kind) else "text" if is_text else "")


def _vector_length(column: pa.ChunkedArray) -> int:
    """Lists of whole numbers may as well be labels, unless their type fixes their length."""
    kind = column.type
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    if not (pa.types.is_fixed_size_list(kind) or (is_list and pa.types.is_floating(kind.value_type))):
        return 0
    lengths = pc.list_value_length(column).drop_null().unique()
    return lengths[0].as_py() if len(lengths) == 1 else 0


def _workbook(file: Path, data: bytes, reading: Reading, known: Sequence[str]) -> Sheet:
    import openpyxl  # Late, because it takes a while.

    try:
        with warnings.catch_warnings(action="ignore"):  # They concern styles and other things that are not read.
            book = openpyxl.load_workbook(io.BytesIO(data), data_only=True, keep_links=False)
    except Exception as error:  # It has no error class of its own for a damaged file.
        raise UsageError(f"Cannot read {file} as an .xlsx workbook: {error}") from None
    wanted = set(map(plain, known))
    tabs = [tab for tab in book.worksheets if tab.sheet_state == "visible" and any(map(any, tab.values))]
    tops = {tab: itertools.chain(*itertools.islice(tab.values, TOP_ROWS)) for tab in tabs}
    fitting = [tab for tab in tabs if wanted.intersection(plain(str(value)) for value in tops[tab])]
    chosen = [tab for tab in book.worksheets if tab.title == reading.sheet] or fitting or tabs[:1]
    if not chosen:
        raise delimited.EmptyError(f"{file} is empty.")
    if len(chosen) > 1:
        advice = reading.advise("Choose with dataset.table.sheet.", "Save the right one as a file of its own.")
        raise UsageError(f"{file} has tables in the sheets {chosen[0].title!r} and {chosen[1].title!r}. {advice}")
    rows = [list(map(_shown, row)) for row in chosen[0].iter_rows()]
    for merged in chosen[0].merged_cells.ranges:  # A cell that spans several rows holds for each.
        for row in rows[merged.min_row : merged.max_row]:
            row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
    sheet = dataclasses.replace(sheet_of_rows(file, reading, rows, range(1, len(rows) + 1)), tab=chosen[0].title)
    if len(tabs) > 1 and sheet.tab != reading.sheet:
        sheet.notes.append(f"Reading only the sheet {sheet.tab!r} of the {len(tabs)} in {file}.")
    return sheet


def _shown(cell: Any) -> str:
    """Keeps what a number's format adds to its meaning: a percent sign, or the leading zeros of a code."""
    if type(cell.value) in (int, float):
        if "%" in re.sub(r'"[^"]*"|\\.', "", cell.number_format):
            return f"{100 * cell.value:.15g}%"
        if re.fullmatch("00+", cell.number_format) and cell.value == int(cell.value):
            return f"{int(cell.value):0{len(cell.number_format)}}"
    return _text(cell.value)
