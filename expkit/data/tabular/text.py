"""Reads the cells of CSV and TSV files, in the dialects and encodings that spreadsheets write."""

import csv
import io
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import chardet
import clevercsv

from expkit.data.file_names import composed
from expkit.errors import UsageError

SUFFIXES = (".csv", ".tsv", ".txt")
GROUP_HEADINGS = ("group", "groupid", "patient", "patientid", "subject", "subjectid", "slide", "slideid")
SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!)")

# Detection is limited to these encodings, because a few accented labels are not enough to choose among all code pages.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_SAMPLED_CHARACTERS = 2**15


class Cells(NamedTuple):
    """The line number and trimmed cells of each row that is not blank, and what separated the cells."""

    rows: list[tuple[int, list[str]]]
    delimiter: str


def read_cells(file: Path) -> Cells:
    try:
        data = file.read_bytes()
        text = data.decode(
            chardet.detect(data, max_bytes=len(data) or 1, include_encodings=_ENCODINGS)["encoding"] or "utf-8"
        )
        dialect = clevercsv.Detector().detect(text[:_SAMPLED_CHARACTERS], delimiters=[",", ";", "\t", "|"])
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.") from None
    except (UnicodeError, clevercsv.Error) as error:
        raise UsageError(f"{file} is not a table in plain text ({error}). Save it as 'CSV UTF-8'.") from None
    delimiter = (dialect and dialect.delimiter) or ","
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise UsageError(f"{file}, line {reader.line_num} has a stray or unclosed quote: {error}.") from None
    return Cells([(line, cells) for line, cells in rows if any(cells)], delimiter)


def spelling(value: str) -> str:
    """Returns what two ways of typing one category share: not their case, spacing, letter width or final period."""
    return " ".join(unicodedata.normalize("NFKC", value).casefold().split()).removesuffix(".")


def plain(heading: str) -> str:
    """Returns what is compared of a heading: not its case, nor what separates its words."""
    return re.sub(r"[\s_.-]", "", composed(heading).casefold())
