"""Turns the columns of a table into the labels that `task.medical` learns: classes, numbers and survival."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from expkit.data.hdf5.files import MISSING
from expkit.data.hdf5.survey import Tally
from expkit.data.tabular.numbers import Numbers, is_missing, is_number
from expkit.data.tabular.sheet import Sheet
from expkit.data.tabular.text import SPREADSHEET_ERROR, spelling
from expkit.errors import UsageError

_EVENT = re.compile(r"(.*?)[\s_.-]*event", re.IGNORECASE)
_TRUTHS = {"0": 0, "1": 1, "no": 0, "yes": 1, "false": 0, "true": 1}


@dataclasses.dataclass(frozen=True)
class Label:
    """One label of all cases.

    Attributes:
        values: float32 [cases], or (event, time) [cases, 2]. A missing value is -1.
        names: For a column of text, the class that each number stands for.
    """

    values: np.ndarray
    names: tuple[str, ...] = ()

    def facts(self, cases: Sequence[int]) -> dict[str, Any]:
        """Describes the label as `dataset.hdf5` does: the classes of all cases, and the counts among `cases`."""
        whole, own = (Tally(self.values.shape[1:], one_hot=False) for _ in range(2))
        whole.add(self.values, "")
        own.add(self.values[list(cases)], "")
        is_survival = self.values.ndim == 2
        classes = None if is_survival or whole.counts is None else sorted(whole.counts)
        counts = classes and [own.counts[value] if own.counts else 0 for value in classes]
        described = {"classes": classes, "counts": counts, "missing": own.missing, "names": list(self.names)}
        return {"one_hot": False, "times": is_survival, **described}

    def strata(self) -> list[int]:
        """Returns what splits spread evenly: each case's class or event, or 0 for other numbers."""
        values = self.values[:, 0] if self.values.ndim == 2 else self.values
        is_few = len(set(values.tolist())) <= max(2, len(values) // 4)
        return [int(value) if is_few else 0 for value in values]


def read(sheet: Sheet, headings: Sequence[str], rows: Sequence[int]) -> dict[str, Label]:
    """Returns the labels of `rows` by name, in the columns' order.

    The columns `event` and `time`, after any one prefix, are one label.
    """
    numeric = [heading for heading in headings if _is_numeric(sheet.cells(heading))]
    numbers = Numbers(sheet, numeric, has_settings=False)

    def column(heading: str) -> np.ndarray:
        return np.nan_to_num(numbers.read(heading), nan=MISSING)[list(rows)]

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
        labels[heading] = Label(column(heading)) if heading in numeric else _classes(sheet, heading, rows)
    return dict(sorted(labels.items(), key=lambda pair: headings.index(columns.get(pair[0], pair[0]))))


def _is_numeric(cells: Sequence[str]) -> bool:
    """A column of mostly numbers counts, so that a stray word is reported and does not turn it into classes."""
    present = [cell for cell in cells if not is_missing(cell)]
    return 2 * sum(map(is_number, present)) > len(present)


def _event(sheet: Sheet, heading: str, row: int) -> int:
    cell = sheet.columns[heading][row]
    return MISSING if is_missing(cell) else _TRUTHS.get(cell.casefold(), 2)


def _classes(sheet: Sheet, heading: str, rows: Sequence[int]) -> Label:
    cells = [sheet.columns[heading][row] for row in rows]
    spellings: dict[str, str] = {}
    for row, cell in zip(rows, cells, strict=True):
        # 'None' is a usual name for a class, as in the grade of a symptom.
        if cell == str(MISSING) or (is_missing(cell) and cell.casefold() != "none"):
            continue
        if SPREADSHEET_ERROR.fullmatch(cell):
            raise UsageError(f"{sheet.where(row)} has the spreadsheet error {cell} under {heading!r}.")
        if (other := spellings.setdefault(spelling(cell), cell)) != cell:
            raise UsageError(f"{sheet.where(row)} spells the class {other!r} of {heading!r} as {cell!r}.")
    index = {name: place for place, name in enumerate(sorted(spellings.values()))}
    return Label(np.array([index.get(cell, MISSING) for cell in cells], np.float32), tuple(index))
