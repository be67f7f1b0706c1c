"""Reads a table's numbers, with either decimal mark and with or without thousands separators."""

import dataclasses
import functools
import math
import re
from collections.abc import Collection, Iterable

import numpy as np

from expkit.data.tabular.sheet import Sheet
from expkit.errors import UsageError

MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-", "."})

_SPACES = " \u00a0\u202f'\u2019"
_OTHER = {".": ",", ",": "."}
_PATTERNS = {
    mark: re.compile(
        rf"[-+\u2212]?(([0-9]+|[1-9][0-9]{{0,2}}([{other}{_SPACES}][0-9]{{3}})+)([{mark}][0-9]*)?|[{mark}][0-9]+)"
        r"([eE][-+]?[0-9]+)?"
    )
    for mark, other in _OTHER.items()
}
_AS_PYTHON = {
    mark: str.maketrans({mark: ".", "\u2212": "-", **dict.fromkeys(other + _SPACES)}) for mark, other in _OTHER.items()
}


def is_number(cell: str) -> bool:
    return bool(_PATTERNS["."].fullmatch(cell) or _PATTERNS[","].fullmatch(cell))


@dataclasses.dataclass(frozen=True)
class Numbers:
    """Reads the numeric columns of one file, which share a decimal mark.

    Attributes:
        headings: All columns that hold numbers.
        missing: What marks a missing value, besides `MISSING`.
        decimal: The decimal mark, or None to infer it.
        has_settings: Whether the settings of `dataset.table` apply to the file, so that messages may advise them.
    """

    sheet: Sheet
    headings: Collection[str]
    missing: Collection[str] = ()
    decimal: str | None = None
    has_settings: bool = True

    def read(self, heading: str) -> np.ndarray:
        """Returns a column as float32, with NaN where a value is missing."""
        cells, pattern, table = self.sheet.cells(heading), _PATTERNS[self._mark], _AS_PYTHON[self._mark]
        values = dict.fromkeys(cells, math.nan)
        for cell in values:
            if pattern.fullmatch(cell):
                values[cell] = float(cell.translate(table))
            elif not is_missing(cell, self.missing):
                mark = f" with the decimal mark {self._mark!r}" if is_number(cell) else ""
                advice = (
                    ", or name it in dataset.table.missing. If the column holds categories, name it in "
                    "dataset.table.categorical"
                )
                raise UsageError(
                    f"{self.sheet.where(cells.index(cell))} has {cell!r} under {heading!r}, which is not a number"
                    f"{mark}. Correct it{advice if self.has_settings else ''}."
                )
        column = np.array([values[cell] for cell in cells])
        # By value, so that a code such as -999 also matches -999.0.
        column[np.isin(column, [float(code) for code in self.missing if _is_plain_number(code)])] = math.nan
        if (huge := np.flatnonzero(np.abs(column) > np.finfo(np.float32).max)).size:
            raise UsageError(
                f"{self.sheet.where(huge[0])} has {cells[huge[0]]} under {heading!r}: too large for float32."
            )
        return column.astype(np.float32)

    @functools.cached_property
    def _mark(self) -> str:
        if self.decimal or not self.sheet.delimiter:
            return self.decimal if self.decimal and self.sheet.delimiter else "."
        unclear: tuple[str, str] | None = None
        for heading, cell in self._marked_cells():
            fitting = [mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(cell)]
            if len(fitting) == 1:
                return fitting[0]
            # Where commas separate cells, a point is never a thousands separator.
            if fitting and ("," in cell or self.sheet.delimiter == ";"):
                unclear = unclear or (heading, cell)
        if unclear:
            heading, cell = unclear
            advice = (
                "Set dataset.table.decimal to '.' or ','."
                if self.has_settings
                else "Save the numbers with a decimal point and without thousands separators."
            )
            raise UsageError(
                f"{self.sheet.where(self.sheet.cells(heading).index(cell))} has {cell} under {heading!r}, which may be "
                f"a decimal or thousands. {advice}"
            )
        return "."

    def _marked_cells(self) -> Iterable[tuple[str, str]]:
        return ((name, cell) for name in self.headings for cell in self.sheet.cells(name) if "." in cell or "," in cell)


def is_missing(cell: str, more: Collection[str] = ()) -> bool:
    return cell.lower() in MISSING or cell in more


def _is_plain_number(text: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", text))
