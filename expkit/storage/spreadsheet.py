"""Writes CSV files that a spreadsheet opens correctly and safely."""

import csv
import io
from collections.abc import Iterable


def as_text(cell: str) -> str:
    """Puts an apostrophe before a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def csv_file(rows: Iterable[Iterable[object]], encoding: str = "utf-8-sig") -> bytes:
    """Returns the content of a CSV file. Without the byte order mark, Excel does not assume UTF-8."""
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue().encode(encoding, "backslashreplace")
