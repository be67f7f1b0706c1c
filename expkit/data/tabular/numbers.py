"""Reads a table's numbers: with either decimal mark, with or without thousands separators, and with one unit."""

import collections
import contextlib
import re
from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from expkit.data.tabular.sheet import Cells, Sheet
from expkit.errors import UsageError

MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-", ".")
SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!)")
FEW_VALUES = 20

_USUALLY_MISSING = pa.array([*MISSING, *map(str.upper, MISSING), "NaN", "None"])
_SPACES = " \u00a0\u202f'\u2019"
_OTHER = {".": ",", ",": "."}
_PATTERNS = {
    mark: f"^[-+\u2212]?(([0-9]+|[1-9][0-9]{{0,2}}([{other}{_SPACES}][0-9]{{3}})+)([{mark}][0-9]*)?|[{mark}][0-9]+)"
    "([eE][-+]?[0-9]+)?$"
    for mark, other in _OTHER.items()
}
_NUMBER = re.compile("|".join(_PATTERNS.values()))
_AMOUNT = re.compile(
    r"(?P<sign>[-+\u2212]?)(?P<before>[A-Z]{0,2}[$€£¥₹]|USD|EUR|GBP|CHF|Rs\.?|) ?"
    rf"(?P<number>[-+\u2212]?[0-9.,{_SPACES}]*[0-9])(?P<gap>\s?)"
    r"(?P<after>(sq\.? )?([^\W\d_]|[%‰°$€£¥₹])[^\s\d]{0,11}[23]?|)"
)
# Letters that are a unit even right after a whole number, where others make a code such as '12B'.
_UNITS = re.compile(r".*[%‰°$€£¥₹].*|[mk]?[gms]|cm|m?l|min|h|lbs?|oz|ft|[kKMGT]B")
# Bounds, and negative numbers as accountants write them.
_ALMOST = re.compile(r"([<>≤≥]=?) ?[-$€£]?\.?\d.{0,20}|\([$€£]?\d[\d., ]*\)|\d[\d., ]*-")
_SAMPLE = 500


def is_number(cell: str) -> bool:
    return bool(_NUMBER.match(cell))


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING


def plain_floats(cells: Cells) -> np.ndarray | None:
    """Returns a column with NaN for what is missing, if all the rest is written as a program writes numbers."""
    if "plain" not in cells.floats:
        cells.floats["plain"] = np.empty(0)
        with contextlib.suppress(pa.ArrowInvalid):
            _cast(cells.array[:_SAMPLE], _USUALLY_MISSING)  # Arrow is slow to fail on a whole column.
            try:
                cells.floats["plain"] = _cast(cells.array, None)
            except pa.ArrowInvalid:
                cells.floats["plain"] = _cast(cells.array, _USUALLY_MISSING)
    return cells.floats["plain"] if len(cells.floats["plain"]) else None


def _cast(array: pa.ChunkedArray, missing: pa.Array | None) -> np.ndarray:
    """Parses the cells as floats. If `missing` is None, only empty cells count as missing, which is much faster."""
    gaps = pc.is_in(array, missing) if missing else pc.equal(pc.binary_length(array), 0)
    return (pc.if_else(gaps, None, array) if pc.any(gaps).as_py() else array).cast(pa.float64()).to_numpy()


def floats(cells: Cells, mark: str | None = None) -> np.ndarray:
    """Returns float64, with NaN for what is no number with that decimal mark, or with either."""
    if mark != "," and (values := plain_floats(cells)) is not None:
        return values
    if not pc.any(pc.match_substring_regex(cells.coded[0], "^[-+\u2212.,0-9]")).as_py():
        return np.broadcast_to(np.nan, len(cells))
    if mark is None:
        point, comma = floats(cells, "."), floats(cells, ",")
        first, second = (point, comma) if np.isnan(point).sum() <= np.isnan(comma).sum() else (comma, point)
        return np.where(np.isnan(first), second, first)
    if mark not in cells.floats:
        distinct, codes = cells.coded
        text = pc.if_else(pc.match_substring_regex(distinct, _PATTERNS[mark]), distinct, None)
        text = pc.replace_substring_regex(text, f"[{_OTHER[mark]}{_SPACES}]", "")
        text = pc.replace_substring(pc.replace_substring(text, "\u2212", "-"), mark, ".")
        cells.floats[mark] = text.cast(pa.float64()).to_numpy(zero_copy_only=False)[codes]
    return cells.floats[mark]


def absent(cells: Cells, missing: Collection[str]) -> np.ndarray:
    """Returns which cells mark a missing value. A code such as -999 also matches -999.0."""
    if (values := plain_floats(cells)) is None:
        distinct, codes = cells.coded
        is_usual = pc.is_in(pc.ascii_lower(distinct), _USUALLY_MISSING)
        found = pc.or_(is_usual, pc.is_in(distinct, pa.array(list(missing), pa.string())))
        found = found.to_numpy(zero_copy_only=False)[codes]
    else:
        found = np.isnan(values)
    marks = [float(code) for code in missing if re.fullmatch(r"-?([0-9]+(\.[0-9]+)?|inf)", code)]
    return found | np.isin(floats(cells), marks) if marks else found


def census(cells: Cells, missing: Collection[str]) -> tuple[int, collections.Counter[str]]:
    """Returns how many cells are numbers, and how often each other cell occurs that is not missing."""
    is_present, is_word = ~absent(cells, missing), np.isnan(floats(cells))
    if not (is_present & is_word).any():
        return int(is_present.sum()), collections.Counter()
    distinct, codes = cells.coded
    counts = np.bincount(codes[is_present & is_word])
    words = zip(distinct.take(np.flatnonzero(counts)).to_pylist(), counts[counts > 0].tolist(), strict=True)
    return int((is_present & ~is_word).sum()), collections.Counter(dict(words))


def find_unit(sheet: Sheet, heading: str, bare: int, words: collections.Counter[str], advice: str) -> str:
    """Returns the unit of a column whose `census` shows amounts, or ''. Mixed units and bounds are refused."""
    sample = [word for word, _ in zip(words, range(_SAMPLE), strict=False)]
    if not any(_amount(word) or _ALMOST.fullmatch(word) for word in sample):
        return ""
    amounts = {word: match for word in words if (match := _amount(word))}
    almost = [word for word in words if _ALMOST.fullmatch(word)]
    if not (bare or amounts) or 2 * (bare + sum(words[word] for word in (*amounts, *almost))) <= bare + words.total():
        return ""
    if almost:
        raise UsageError(
            f"{sheet.first(heading, almost[0])}, which is a bound or a sign of its own, and no plain number. Replace "
            f"it with the number that it should count as{advice}."
        )
    units = collections.Counter(map(_unit, amounts.values()))

    def is_measure(match: re.Match[str]) -> bool:
        is_common = units[_unit(match)] > (1 if match["gap"] else FEW_VALUES if len(units) == 1 else np.inf)
        return bool(
            match["before"] or is_common or _UNITS.fullmatch(match["after"]) or re.search("[.,]", match["number"])
        )

    if not any(map(is_measure, amounts.values())):
        return ""
    usual = units.most_common(1)[0][0]
    if bare or len(units) > 1:
        odd = next((word for word, match in amounts.items() if _unit(match) != usual), next(iter(amounts)))
        others = f"the unit {usual!r}" if len(units) > 1 else "no unit"
        raise UsageError(f"{sheet.first(heading, odd)}, and other rows have {others}. Use one unit for all{advice}.")
    return usual


def decimal_mark(sheet: Sheet, units: Mapping[str, str]) -> str | None:
    """Returns the mark that a file's numeric columns share, or None if it has no need of one.

    Args:
        units: The unit of each of those columns, or ''.
    """
    reading, unclear = sheet.reading, dict[str, str]()
    columns = {heading: _bare(sheet.cells(heading), unit).array for heading, unit in units.items()}
    # A typed file's numbers have been written with a point, whatever its author saw.
    if not sheet.delimiter and any(
        pc.any(pc.match_substring_regex(own, r"^-?\d+\.\d+$")).as_py() for own in columns.values()
    ):
        return "."
    if reading.decimal:
        return reading.decimal
    for stop in (_SAMPLE, len(sheet)):
        for heading, array in columns.items():
            fits = {mark: pc.match_substring_regex(array[:stop], own).to_numpy() for mark, own in _PATTERNS.items()}
            if (rows := np.flatnonzero(fits["."] != fits[","])).size:
                return "." if fits["."][rows[0]] else ","
            for mark in _OTHER:
                if (rows := np.flatnonzero(fits[mark] & pc.match_substring(array[:stop], mark).to_numpy())).size:
                    unclear.setdefault(mark, sheet.has(rows[0], heading))
    # Only cells such as 1.234 are left. Programs that separate cells by commas write points, and by semicolons, commas.
    usual = {",": ".", ";": ","}.get(sheet.delimiter) if len(sheet.columns) > 1 else None
    if reading.mark and (sheet.delimiter == reading.delimiter or usual in (None, reading.mark)):
        return reading.mark
    if not unclear or ("," not in unclear and sheet.delimiter != ";" and not reading.mark):
        return "." if unclear else None
    advice = reading.advise(
        "Set dataset.table.decimal to '.' or ','.",
        "Save the numbers with a decimal point and without thousands separators.",
    )
    raise UsageError(f"{unclear.get(',') or unclear['.']}, which may be a decimal or thousands. {advice}")


def read(sheet: Sheet, heading: str, unit: str, mark: str | None) -> np.ndarray:
    """Returns a column as float64, with NaN where a value is missing."""
    cells, reading = _bare(sheet.cells(heading), unit), sheet.reading
    values, is_absent = floats(cells, mark or "."), absent(cells, reading.missing)
    if (wrong := np.flatnonzero(np.isnan(values) & ~is_absent)).size:
        needed = f" with the decimal mark {mark!r}" if is_number(cells[wrong[0]]) else unit and f" in {unit!r}"
        advice = reading.advise(
            ", or name it in dataset.table.missing. If the column holds categories, name it in "
            "dataset.table.categorical"
        )
        raise UsageError(f"{sheet.has(wrong[0], heading)}, which is not a number{needed}. Correct it{advice}.")
    if unit == "%" and (wrong := np.flatnonzero(~np.isnan(floats(sheet.cells(heading))) & ~is_absent)).size:
        raise UsageError(f"{sheet.has(wrong[0], heading)}, which may be a fraction or a percentage. Write it with '%'.")
    values = np.where(is_absent, np.nan, values) if is_absent.any() else values
    if (wrong := np.flatnonzero(np.abs(values) > np.finfo(np.float32).max)).size:
        raise UsageError(f"{sheet.has(wrong[0], heading)}: too large for float32.")
    return values


def _amount(cell: str) -> re.Match[str] | None:
    match = _AMOUNT.fullmatch(cell)
    return match if match and _unit(match) and is_number(match["number"]) else None


def _unit(match: re.Match[str]) -> str:
    """'1 year' and '2 years' have one unit."""
    return match["before"] + re.sub(r"(?<=[a-z]{3})s$|(?<=lb|yr|hr)s$", "", match["after"])


def _bare(cells: Cells, unit: str) -> Cells:
    def number(cell: str) -> str:
        return match["sign"] + match["number"] if (match := _amount(cell)) and _unit(match) == unit else cell

    return Cells.of(cells.mapped(number).tolist()) if unit else cells
