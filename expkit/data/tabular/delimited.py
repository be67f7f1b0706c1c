"""Reads the cells of CSV and TSV text, in the dialects that spreadsheets write."""

import collections
import dataclasses
import re
from pathlib import Path

import chardet
import clevercsv
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from expkit.data.file_names import composed
from expkit.data.splits import is_by_name
from expkit.data.tabular.sheet import Cells, Reading, Sheet
from expkit.errors import UsageError

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
_SAMPLE = 2**12  # Bytes.
_LONGEST_ROW = 2**21  # Bytes.
_BREAK = r"\r\n|\r|\n"
_QUOTED = r'"(?:[^"]++|"")*+"'


class CodePageError(UsageError):
    """The text is not in the encoding with which it was read."""


class EmptyError(UsageError):
    """The file has no cell at all."""


def decode(file: Path, data: bytes, reading: Reading) -> bytes:
    """Returns UTF-8. What is not Unicode is in the code page of the setting, since a guess is often wrong."""
    if data.isascii() and b"\0" not in data:
        return data
    # A stored run that is divided by names read such a file as Windows-1252, and must go on doing so.
    page = reading.encoding or ("cp1252" if is_by_name() else None)
    sample = data if page else data[: 2**16]
    found = chardet.detect(
        sample, max_bytes=len(sample) or 1, include_encodings=(*_UNICODE, "cp1252"), compat_names=False
    )["encoding"]
    encoding = found if found and found in _UNICODE else page or "utf-8"
    try:
        text = data.decode(encoding)
    except LookupError:
        raise UsageError(f"{reading.component}.encoding: there is no encoding {page!r}.") from None
    except UnicodeDecodeError as error:
        before = data[: error.start].decode(encoding, "replace").encode()
        raise CodePageError(
            f"{file}, line {_line(before)} is not {encoding} text. Save it as 'CSV UTF-8', or name its code page, as "
            f"in {reading.component}.encoding = 'cp1252' for Western Europe and the Americas. Others are 'cp1250' for "
            "Central Europe, 'cp1251' for Cyrillic, 'cp932' for Japanese and 'gbk' for Chinese."
        ) from None
    if "\0" in text:
        before = text.partition("\0")[0].encode()
        raise UsageError(
            f"{file} is not a table in plain text: line {_line(before)} has a NUL byte. Save it as "
            "'CSV UTF-8', .xlsx or Parquet."
        )
    return composed(text).encode()


def read(file: Path, data: bytes, reading: Reading) -> Sheet:
    """Returns every row but the blank lines. Short rows are filled up with empty cells."""
    if not data or data.isspace():
        raise EmptyError(f"{file} is empty.")
    sample = data[: max(_SAMPLE, data.find(b"\n", _SAMPLE, 8 * _SAMPLE))].decode(errors="ignore")
    dialect = clevercsv.Detector().detect(sample, delimiters=[",", ";", "\t", "|"])
    delimiter = (dialect and dialect.delimiter) or ","
    data, has_quotes = _with_sound_quotes(file, data, delimiter) if b'"' in data else (data, False)
    usual = collections.Counter(line.count(delimiter) + 1 for line in re.sub(_QUOTED, "", sample).splitlines() or [""])
    try:
        arrays, widths = _parse(data, usual.most_common(1)[0][0], delimiter, has_quotes)
    except pa.ArrowInvalid as error:
        raise UsageError(f"Cannot read {file}, whose rows may have {_LONGEST_ROW // 2**20} MiB each: {error}") from None
    lines = np.arange(1, len(widths) + 1)
    if has_quotes and max(data.count(b"\n"), data.count(b"\r")) - data.endswith((b"\n", b"\r")) >= len(lines):
        breaks = np.sum([pc.count_substring_regex(array, _BREAK).to_numpy() for array in arrays], axis=0)
        lines += np.cumsum(breaks) - breaks
    for place in range(len(arrays)) if b" " in data or b"\t" in data or has_quotes or not data.isascii() else ():
        arrays[place] = pc.utf8_trim_whitespace(arrays[place])
    columns = {str(place + 1): Cells(array) for place, array in enumerate(arrays)}
    sheet = dataclasses.replace(Sheet.of(file, reading, columns, lines), widths=widths, delimiter=delimiter)
    is_blank = sheet.empty_rows()
    if is_blank.any() and len(columns) > 1:  # Unlike a blank line, one of bare separators is a row without values.
        written = data.splitlines()
        is_blank[is_blank] = [not written[line - 1].strip(b" ") for line in lines[is_blank]]
        return sheet.select(~is_blank)
    return sheet


def _with_sound_quotes(file: Path, text: bytes, delimiter: str) -> tuple[bytes, bool]:
    """Returns the text and whether its quotes enclose cells. Arrow would let an unclosed one swallow later rows."""
    inside = f"[^{delimiter}\\r\\n]"
    trimmed = (
        re.sub(f"(?<!{inside}) *({_QUOTED})".encode(), rb"\1", text) if f'{delimiter} "'.encode() in text else text
    )
    sound = re.match(f'(?:[^"]++|(?<!{inside}){_QUOTED} *(?!{inside})|(?<={inside})")*+'.encode(), trimmed)
    if sound and sound.end() < len(trimmed):
        if delimiter == "\t":  # Many programs write TSV without quoting.
            return text, False
        raise UsageError(f"{file}, line {_line(trimmed[: sound.end()])} has a stray or unclosed quote.")
    return trimmed, True


def _parse(data: bytes, width: int, delimiter: str, has_quotes: bool) -> tuple[list[pa.ChunkedArray], np.ndarray]:
    """Returns the columns, and the number of cells in each row. Rows of another `width` are parsed apart."""
    others: dict[int, dict[int, str]] = collections.defaultdict(dict)

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        others[row.actual_columns][row.number - 1] = row.text
        return "skip"

    def parsed(data: bytes, width: int) -> pa.Table:
        names = list(map(str, range(width)))
        return pyarrow.csv.read_csv(
            pa.py_buffer(data),
            # With threads, Arrow does not number the rows.
            pyarrow.csv.ReadOptions(use_threads=False, block_size=_LONGEST_ROW, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                quote_char=has_quotes and '"',
                newlines_in_values=has_quotes,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
        )

    table = parsed(data, width)
    widths = np.full(len(table) + sum(map(len, others.values())), width, np.int32)
    if not others:
        return table.columns, widths
    parts = {width: table} | {own: parsed("\n".join(rows.values()).encode(), own) for own, rows in others.items()}
    for own, rows in others.items():
        widths[list(rows)] = own
    table = pa.concat_tables([parts[own] for own in sorted(parts)], promote_options="default")
    places = np.argsort(np.argsort(widths, kind="stable"))
    return [column.take(places).fill_null("") for column in table.columns], widths


def _line(before: bytes) -> int:
    return len(re.findall(_BREAK.encode(), before)) + 1
