"""Keeps one spelling for each category or class: within a file, and in other files the one that training had."""

import collections
import dataclasses
import re
from collections.abc import Collection

import numpy as np

from expkit.data.spelling import spelling
from expkit.data.tabular.numbers import is_missing
from expkit.data.tabular.sheet import Sheet
from expkit.errors import UsageError

_TRUTHS = {"true": "1", "false": "0"}


@dataclasses.dataclass(frozen=True)
class Coded:
    """A column of text as an object array of UTF-8 `values`, and each row's place among them. It acts as an array."""

    values: np.ndarray
    codes: np.ndarray
    dtype = np.dtype(object)

    def __getitem__(self, rows: np.ndarray | slice) -> "Coded":
        return Coded(self.values, self.codes[rows])

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        return self.values[self.codes]


def require_one_spelling(sheet: Sheet, heading: str, what: str, advice: str = "") -> None:
    spellings: dict[str, str] = {}
    for cell in sheet.cells(heading).distinct:
        if (other := spellings.setdefault(spelling(cell), cell)) != cell:
            raise UsageError(
                f"{sheet.first(heading, cell)}, and an earlier row has {other!r}. Spell one {what} in one way{advice}."
            )


def spellings_in(sheet: Sheet, heading: str) -> set[str]:
    """Returns a column's values, without each 1.0 that is there as 1 too, as happens when files are joined."""
    found = set(sheet.cells(heading).distinct)
    return {cell for cell in found if not (re.fullmatch(r"-?\d+\.0", cell) and cell[:-2] in found)}


def respellings(cells: Collection[str], known: Collection[str]) -> dict[str, str]:
    """Maps each cell that is another spelling of exactly one `known` value to that value."""
    if not (unknown := set(cells).difference(known)):
        return {}
    meant = collections.defaultdict(list)
    for value in known:
        meant[_meaning(value)].append(value)
    return {cell: found[0] for cell in sorted(unknown) if len(found := meant[_meaning(cell)]) == 1}


def read(sheet: Sheet, heading: str, known: Collection[str]) -> tuple[list[str], np.ndarray]:
    """Returns a column's values, spelt as in `known` where they can be, and each row's place among them."""
    cells = sheet.cells(heading)
    values, codes = cells.distinct, cells.coded[1]
    if changed := respellings(values, known) if known else {}:
        count = np.array([cell in changed for cell in values])[codes].sum()
        pairs = ", ".join(f"{cell!r} as {changed[cell]!r}" for cell in list(changed)[:5])
        sheet.notes.append(f"Reading {count:,} cell(s) under {heading!r} in {sheet.file} in another spelling: {pairs}.")
        values = [changed.get(cell, cell) for cell in values]
    return values, codes


def _meaning(cell: str) -> str:
    """Programs write one value as True, TRUE or 1, as 7, 7.0 or 007, and as NA or nothing."""
    text = re.sub(r"^(-?)0*(\d+?)([.,]0+)?$", r"\1\2", spelling(cell))
    return "" if is_missing(cell) else _TRUTHS.get(text, re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", text))
