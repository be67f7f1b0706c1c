"""Recognises a spreadsheet's rows of totals, by their label and their arithmetic."""

import re

import numpy as np
import pyarrow.compute as pc

from expkit.data.tabular import numbers
from expkit.data.tabular.sheet import Sheet

_WORDS = (
    "(sub-?)?totals?|sum|average|mean|overall|(gesamt|zwischen)?summe|(ins)?gesamt|mittelwert|totale|totaal|totalt|"
    "suma|summa|somme|soma|razem|итого|всего|合計|合计|总计|총계|합계"
)
_LABEL = rf"(?i)^((.* )?({_WORDS}):?|({_WORDS}):? .*)$"
_LAST_ROWS = 3
_LABEL_COLUMNS = 2


def without_totals(sheet: Sheet) -> Sheet:
    """'Total' may also be a category or a company, so the row's numbers must bear the label out."""
    is_labelled = np.zeros(len(sheet), bool)
    for cells in list(sheet.columns.values())[:_LABEL_COLUMNS]:
        if numbers.plain_floats(cells) is None:
            distinct, codes = cells.coded
            is_labelled |= pc.match_substring_regex(distinct, _LABEL).to_numpy(zero_copy_only=False)[codes]
    start = max(0, len(sheet) - _LAST_ROWS)
    last = dict(enumerate(sheet.rows(start, len(sheet)), start))
    is_labelled[start:] = [any(len(cell) < 80 and re.match(_LABEL, cell) for cell in row) for row in last.values()]
    is_bare = not all(cell and not numbers.is_number(cell) for cell in last[len(sheet) - 1])
    columns = [numbers.floats(cells) for cells in sheet.columns.values()] if is_bare or is_labelled.any() else []
    columns = [own for own in columns if 2 * np.isnan(own).sum() < len(own)]

    is_total, rows = np.zeros(len(sheet), bool), np.flatnonzero(is_labelled)
    if 0 < 2 * len(rows) < len(sheet):
        others = [own[~is_labelled] for own in columns]
        blocks = [slice(earlier + 1, row) for earlier, row in zip([-1, *rows], rows, strict=False)]
        closing = [
            _sums_up([own[row] for own in columns], [own[block] for own in columns])
            for row, block in zip(rows[:100], blocks, strict=False)
        ]
        is_total[rows] = np.mean(closing) > 0.6  # Subtotals, of which a few may be for a single row.
        for row in rows.tolist() if len(rows) <= _LAST_ROWS else ():
            values = [own[row] for own in columns]
            # Totals may be stale, or of rows that a filter hides.
            is_beyond = any(
                value > 2 * np.nanmax(own, initial=0) > 0 for value, own in zip(values, others, strict=True)
            )
            is_alone = row >= start and sum(map(bool, last[row])) == 1 < len(sheet.columns) - 1
            is_total[row] |= _sums_up(values, others) or (row >= start and is_beyond) or is_alone
    elif len(sheet) > _LAST_ROWS + 1 and not rows.size:
        # Without a label, each number must be the sum, and too large to be an example's.
        given = [own for own in columns if not np.isnan(own[-1])]
        is_sum = (_is_near(own[-1], np.nansum(own[:-1])) for own in given)
        is_total[-1] = all(is_sum) and any(own[-1] > 2 * np.nanmax(own[:-1], initial=0) > 0 for own in given)
    return sheet.without(is_total, "of totals")


def _sums_up(values: list[float], columns: list[np.ndarray]) -> bool:
    """Whether at least half of a row's numbers are the sum or the mean of their columns."""
    pairs = [(value, own[~np.isnan(own)]) for value, own in zip(values, columns, strict=True) if not np.isnan(value)]
    fits = [len(own) > 1 and (_is_near(value, own.sum()) or _is_near(value, own.mean())) for value, own in pairs]
    return 2 * sum(fits) >= max(len(fits), 1)


def _is_near(value: float, exact: float) -> bool:
    return bool(value and abs(value - exact) <= 0.005 * abs(exact))
