"""Reads dates and times, and turns them into elapsed time and calendar fields."""

import contextlib
import datetime
import functools
import re
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from expkit.data.tabular import numbers
from expkit.data.tabular.sheet import Cells, Sheet
from expkit.errors import UsageError

# After how much each calendar field repeats. 'days', the time since 1970, does not.
PERIODS = {"month": 12, "day": 31, "weekday": 7, "hour": 24}

_DAY = 86400
_SERIAL_OF_1970 = 25569
_CELL = re.compile(
    r"(?:[A-Za-z]{3,9}, )?(?P<date>.*?)(?:(?:^|,? |T)(?P<hour>\d\d?)(?::|(?<=T\d\d))(?P<minute>\d\d)"
    r"(?::?(?P<second>\d\d(?:\.\d+)?))? ?(?P<half>[AaPp][Mm])? ?(?:Z|UTC|GMT)?(?P<offset>[-+]\d\d(?::?\d\d)?)?)?"
)
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4})|(\d\d?)(/)(\d\d?)/(\d\d)|(\d\d)([-.])(\d\d)[-.](\d\d)")
_MONTHS = ("%d {} %Y", "{} %d %Y", "%d {} %y", "%Y {} %d", "{} %Y", "%d{}%Y")
_FORMATS = ("%Y %m %d", "%Y %m", *(form.format(month) for form in _MONTHS for month in ("%b", "%B")))
_LONGEST = 48
_SAMPLE = 200


def are_dates(cells: Collection[str]) -> bool:
    """Whether these distinct cells are dates or times. A few may be wrong, unless all are as short as '2011-12'."""
    sample = [cell for cell, _ in zip(cells, range(_SAMPLE), strict=False)]
    found = [cell for cell in sample if not np.isnan([_seconds(cell, order) for order in (True, False)]).all()]
    is_few_times = len(cells) <= numbers.FEW_VALUES and all(re.match(r"\d\d?:", cell) for cell in found)
    is_most = len(found) == len(sample) or (2 * len(found) > len(sample) and len(found[0]) > len("2011-12"))
    return bool(found) and is_most and not is_few_times


def are_serial(cells: Cells) -> bool:
    """Whether they are a spreadsheet's day numbers, from 1982 to 2064. Other programs' counts of days are smaller."""
    values = numbers.floats(cells)[~numbers.absent(cells, ())]
    return bool(values.size and ((values > 30_000) & (values < 60_000)).all())


def find_order(sheet: Sheet, heading: str, usual: bool | None = None) -> bool | None:
    """Returns whether the day precedes the month, or None if no cell of the column needs to say."""
    cells = sheet.cells(heading)
    start, distinct = r"^(?:\w+, )?(?P<date>\d\d?[-/.] ?\d\d?[-/.] ?\d+)", cells.coded[0]
    starts = pc.extract_regex(distinct.filter(pc.match_substring_regex(distinct, start)), start)  # Matching is faster.
    dates = starts.field(0).unique().to_pylist()
    if sheet.reading.day_first is not None or not dates:
        return sheet.reading.day_first
    for date in dates:
        fits = [order for order in (True, False) if not np.isnan(_day(date, order))]
        if len(fits) == 1:
            return fits[0]
    if usual is not None or all("." in date for date in dates):  # Nobody who writes points puts the month first.
        return True if "." in dates[0] else usual
    if unclear := next((date for date in dates if abs(_day(date, True) - _day(date, False)) > 0), None):
        cell = next(cell for cell in cells.distinct if unclear in cell)
        raise UsageError(
            f"{sheet.first(heading, cell)}, which may begin with the day or the month. Set dataset.table.day_first to "
            "True or False."
        )
    return None


def read(sheet: Sheet, heading: str, day_first: bool | None) -> np.ndarray:
    """Returns the seconds since 1970 as float64, with NaN where missing. A time with an offset is converted to UTC."""
    cells = sheet.cells(heading)
    is_absent = numbers.absent(cells, sheet.reading.missing) | cells.equal("NaT")
    with contextlib.suppress(pa.ArrowInvalid):  # ISO 8601, at Arrow's speed.
        cells.array[is_absent.argmin() :][:1].cast(pa.timestamp("us"))
        moments = pc.if_else(is_absent, None, cells.array).cast(pa.timestamp("us"))
        return moments.cast(pa.int64()).to_numpy() / 1e6
    if are_serial(cells):
        return np.round((numbers.floats(cells) - _SERIAL_OF_1970) * _DAY)
    order = find_order(sheet, heading, day_first) is not False
    seconds = cells.mapped(lambda cell: _seconds(cell, order), float)
    if (wrong := np.flatnonzero(np.isnan(seconds) & ~is_absent)).size:
        raise UsageError(
            f"{sheet.has(wrong[0], heading)}, which is not a date like the others. Correct it, or name it in "
            "dataset.table.missing. If the column holds categories, name it in dataset.table.categorical."
        )
    return np.where(is_absent, np.nan, seconds)


def parts_of(seconds: np.ndarray) -> list[str]:
    """Returns the fields that these moments have: no hour if all are at midnight, and nothing else without a date."""
    known = seconds[~np.isnan(seconds)]
    has_dates = (np.abs(known) >= _DAY).any()
    return ["days", "month", "day", "weekday"] * bool(has_dates) + ["hour"] * bool(
        not has_dates or (known % _DAY).any()
    )


def part(seconds: np.ndarray, name: str) -> np.ndarray:
    """Months and days count from 1, weekdays from 0 for Monday, and 'days' and 'hour' have fractions."""
    days = np.floor(seconds / _DAY)
    if name in ("month", "day"):
        dates = pa.array(np.nan_to_num(days).astype(np.int32), pa.date32())
        return np.where(np.isnan(days), np.nan, (pc.month if name == "month" else pc.day)(dates).to_numpy())
    return seconds / _DAY if name == "days" else (days + 3) % 7 if name == "weekday" else (seconds - days * _DAY) / 3600


def _seconds(cell: str, day_first: bool) -> float:
    if not (match := len(cell) <= _LONGEST and cell and _CELL.fullmatch(cell)):
        return np.nan
    hour, minute, second = (float(match[name] or 0) for name in ("hour", "minute", "second"))
    if hour > 24 or minute >= 60 or second >= 61:
        return np.nan
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"].lower() == "pm")
    if offset := match["offset"]:
        minute -= (60 * int(offset[1:3]) + int(offset[3:].lstrip(":") or 0)) * (-1 if offset[0] == "-" else 1)
    return (_day(match["date"], day_first) if match["date"] else 0) + 3600 * hour + 60 * minute + second


@functools.lru_cache(2**16)
def _day(text: str, day_first: bool) -> float:
    formats: tuple[str, ...] = _FORMATS
    if _YEAR_LAST.fullmatch(text):
        formats = tuple(f"{'%d %m' if day_first else '%m %d'} {year}" for year in ("%Y", "%y"))
    elif re.fullmatch(r"(19|20)\d{6}", text):
        formats = ("%Y%m%d",)
    elif not re.search(r"^(1[6-9]|2[01])\d\d[-/.年]|(?i:jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec).*\d\d$", text):
        return np.nan
    for form in formats:
        with contextlib.suppress(ValueError):
            moment = datetime.datetime.strptime(re.sub(r"[-/., 年月日]+", " ", text).strip(), form)
            return moment.replace(tzinfo=datetime.UTC).timestamp()
    return np.nan
