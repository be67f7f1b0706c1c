"""Turns the columns of a table into the labels that `task.medical` learns: classes, numbers and survival."""

import dataclasses
import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from expkit.data.hdf5.files import MISSING
from expkit.data.hdf5.survey import Tally
from expkit.data.spelling import spelling
from expkit.data.splits import is_by_name
from expkit.data.tabular import numbers
from expkit.data.tabular.numbers import FEW_VALUES, SPREADSHEET_ERROR, is_missing
from expkit.data.tabular.sheet import Sheet
from expkit.errors import UsageError

log = logging.getLogger(__name__)

_EVENT = re.compile(r"(.*?)[\s_.-]*event", re.IGNORECASE)
_TRUTHS = {"0": 0, "1": 1, "no": 0, "yes": 1, "false": 0, "true": 1}


@dataclasses.dataclass(frozen=True)
class Label:
    """One label of all cases.

    Attributes:
        values: float32 [cases] with NaN for a missing label, or (event, time) [cases, 2] with -1 for a missing part.
        names: For a column of text, the class that each number stands for.
    """

    values: np.ndarray
    names: tuple[str, ...] = ()

    @property
    def is_missing(self) -> np.ndarray:
        return self.values == MISSING if self.values.ndim == 2 else np.isnan(self.values)

    @property
    def marked(self) -> np.ndarray:
        """The values with -1 for a missing label, as HDF5 samples have them."""
        return np.nan_to_num(self.values, nan=MISSING)

    def facts(self, cases: Sequence[int]) -> dict[str, Any]:
        """Describes the label as `dataset.hdf5` does: the classes of all cases, and the counts among `cases`."""
        whole, own = (Tally(self.values.shape[1:], one_hot=False) for _ in range(2))
        whole.add(self.marked, "")
        own.add(self.marked[list(cases)], "")
        is_survival = self.values.ndim == 2
        classes = None if is_survival or whole.counts is None or MISSING in self.values else sorted(whole.counts)
        counts = classes and [own.counts[value] if own.counts else 0 for value in classes]
        lacks_any = bool(self.is_missing[list(cases)].any())
        described = {"classes": classes, "counts": counts, "missing": lacks_any, "names": list(self.names)}
        return {"one_hot": False, "times": is_survival, **described}

    def strata(self) -> list[int]:
        """Returns what splits spread evenly: each case's class or event, or 0 for other numbers."""
        values = self.values[:, 0] if self.values.ndim == 2 else self.marked
        is_few = len(set(values.tolist())) <= max(2, len(values) // 4)
        return [int(value) if is_few else 0 for value in values]


def read(
    sheet: Sheet, headings: Sequence[str], rows: Sequence[int], missing: Sequence[str] | None = None
) -> dict[str, Label]:
    """Returns the labels of `rows` by name, in the columns' order.

    The columns `event` and `time`, after any one prefix, are one label.

    Args:
        missing: What marks a missing label, besides the usual words. None infers whether -1 does.
    """
    sheet = dataclasses.replace(sheet, reading=dataclasses.replace(sheet.reading, missing=missing or ()))
    numeric = {heading: unit for heading in headings if (unit := _unit(sheet, heading)) is not None}
    mark = numbers.decimal_mark(sheet, numeric)

    def amounts(heading: str) -> np.ndarray:
        return numbers.read(sheet, heading, numeric.get(heading, ""), mark).astype(np.float32)[list(rows)]

    def column(heading: str) -> np.ndarray:
        return np.nan_to_num(amounts(heading), nan=MISSING)

    labels, columns, left = {}, {}, list(headings)
    for heading in headings:
        if (match := _EVENT.fullmatch(heading)) and (time := sheet.find(f"{match[1]}time")) in left:
            events = column(heading) if heading in numeric else np.array([_event(sheet, heading, row) for row in rows])
            pairs = np.stack([events, column(time)], axis=1).astype(np.float32)
            for row, (event, duration) in zip(rows, pairs, strict=True):
                if event not in (MISSING, 0, 1) or (duration < 0 and duration != MISSING):
                    raise UsageError(f"{sheet.where(row)}: {heading!r} must be 0 or 1, and {time!r} at least 0.")
            name = match[1] or "survival"
            labels[name], columns[name] = Label(pairs), heading
            left = [other for other in left if other not in (heading, time)]
    for heading in left:
        if heading in labels:
            raise UsageError(f"{sheet.file} has a column {heading!r}, and an event and a time of that name too.")
        labels[heading] = (
            _numbers(sheet, heading, amounts(heading), missing)
            if heading in numeric
            else _classes(sheet, heading, rows)
        )
    return dict(sorted(labels.items(), key=lambda pair: headings.index(columns.get(pair[0], pair[0]))))


def _unit(sheet: Sheet, heading: str) -> str | None:
    """Returns None unless most cells are numbers. A stray word is then reported, and does not make them classes."""
    bare, words = numbers.census(sheet.cells(heading), sheet.reading.missing)
    advice = ", or leave the column out of dataset.nifti.labels"
    unit = "" if is_by_name() else numbers.find_unit(sheet, heading, bare, words, advice)
    return unit if unit or bare > words.total() else None


def _numbers(sheet: Sheet, heading: str, values: np.ndarray, missing: Sequence[str] | None) -> Label:
    """Among class numbers -1 is the usual mark of a missing label. Among measurements it may be one of them."""
    is_minus_one, others = values == MISSING, np.unique(values[~np.isnan(values) & (values != MISSING)])
    without_minus_one = Label(np.where(is_minus_one, np.float32("nan"), values))
    if not is_minus_one.any() or is_by_name():
        return without_minus_one
    are_classes = len(others) <= FEW_VALUES and (others == np.abs(others.round())).all()
    if are_classes and missing is None and len(others) > 1:
        log.warning(
            "Taking -1 under %r in %s for a missing label, in %d row(s). If it is a class, set "
            "dataset.nifti.missing = [].",
            *(heading, sheet.file, is_minus_one.sum()),
        )
        return without_minus_one
    if are_classes:
        classes = [MISSING, *others]
        indices = np.where(np.isnan(values), np.nan, np.searchsorted(classes, values))
        return Label(indices.astype(np.float32), tuple(f"{value:g}" for value in classes))
    if missing is None and others.min() >= 0 and "-1" in sheet.cells(heading).distinct:
        raise UsageError(
            f"{sheet.first(heading, '-1')}, which may be a number or mark a missing label. Set dataset.nifti.missing "
            "to [] or to ['-1']."
        )
    return Label(values)


def _event(sheet: Sheet, heading: str, row: int) -> int:
    cell = sheet.columns[heading][row]
    return MISSING if is_missing(cell) else _TRUTHS.get(cell.casefold(), 2)


def _classes(sheet: Sheet, heading: str, rows: Sequence[int]) -> Label:
    cells = [sheet.columns[heading][row] for row in rows]
    spellings: dict[str, str] = {}
    for row, cell in zip(rows, cells, strict=True):
        # 'None' is a usual name for a class, as in the grade of a symptom.
        if cell == str(MISSING) or cell in sheet.reading.missing or (is_missing(cell) and cell.casefold() != "none"):
            continue
        if SPREADSHEET_ERROR.fullmatch(cell):
            raise UsageError(f"{sheet.where(row)} has the spreadsheet error {cell} under {heading!r}.")
        if (other := spellings.setdefault(spelling(cell), cell)) != cell:
            raise UsageError(f"{sheet.where(row)} spells the class {other!r} of {heading!r} as {cell!r}.")
    index = {name: place for place, name in enumerate(sorted(spellings.values()))}
    return Label(np.array([index.get(cell, np.nan) for cell in cells], np.float32), tuple(index))
