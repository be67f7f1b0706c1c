"""Decides whether a column holds numbers, categories or text, and describes its training values."""

import collections
import dataclasses
import keyword
import re
import string
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from expkit.data.tabular.numbers import Numbers, is_missing, is_number
from expkit.data.tabular.sheet import Sheet
from expkit.data.tabular.text import spelling
from expkit.errors import UsageError

Kind = Literal["number", "category", "text"]

# The features that the loop reads, and the names that a function cannot take as keywords.
_RESERVED = {"label", "sample_weight", "self", *keyword.kwlist}
_DATE = re.compile(r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?)([ T].*)?")
_AMOUNT = re.compile(r"-?(?P<before>[$€£¥]?)\s?-?\d[\d.,\s]*(?P<after>[%$€£¥]|[^\W\d]{1,4}|)")
_CODE = re.compile(r"0\d+")
_FEW_VALUES = 20
_WORDS_OF_TEXT = 3


@dataclasses.dataclass(frozen=True)
class Column:
    """An input of the model. `name` is its feature, and its input in the export."""

    heading: str
    name: str
    kind: Kind


def named(kinds: Mapping[str, Kind]) -> list[Column]:
    """Returns the columns by heading, sorted by name so that their order in the file has no effect."""
    columns: dict[str, Column] = {}
    for heading in sorted(kinds):
        letters = unicodedata.normalize("NFKD", heading).encode("ascii", "ignore").decode()
        name = stem = re.sub(r"[^a-z0-9]+", "_", letters.lower()).strip("_")
        if not stem[:1].isalpha() or stem in _RESERVED or stem.startswith(("label_", "sample_weight_")):
            name = stem = f"column_{stem}".rstrip("_")
        while name in columns:
            name = f"{stem}_{len(columns)}" if name == stem else f"{name}_"
        columns[name] = Column(heading, name, kinds[heading])
    return [columns[name] for name in sorted(columns)]


def infer_kind(sheet: Sheet, heading: str, rows: Sequence[int], missing: Collection[str]) -> Kind | None:
    """Returns the kind of a column from the training `rows`, or None if it has no value there."""
    cells = sheet.cells(heading)
    counts = collections.Counter(cells[row] for row in rows)
    counts = collections.Counter({cell: count for cell, count in counts.items() if not is_missing(cell, missing)})
    if not counts:
        return None
    numeric = sum(count for cell, count in counts.items() if is_number(cell))
    if heading not in sheet.strings and 2 * numeric > counts.total():
        return "category" if any(map(_CODE.fullmatch, counts)) else "number"
    if all(map(_DATE.fullmatch, counts)) or are_amounts(counts):
        cell = next(iter(counts))
        raise UsageError(
            f"{sheet.where(cells.index(cell))} has {cell!r} under {heading!r}. Dates and numbers with a unit are not "
            "read as numbers: convert the column to plain numbers, or name it in dataset.table.ignore or "
            "dataset.table.categorical."
        )
    wordy = sum(len(cell.split()) for cell in counts) >= _WORDS_OF_TEXT * len(counts)
    return "text" if wordy and len(counts) > max(_FEW_VALUES, counts.total() / 10) else "category"


def are_amounts(cells: Collection[str]) -> bool:
    """Whether these distinct cells are numbers with a unit, and not names such as '1st' or '2B'."""
    units = {match and match["before"] + match["after"] for match in map(_AMOUNT.fullmatch, cells)}
    if None in units:
        return False
    are_many = len(cells) > _FEW_VALUES or any("." in cell or "," in cell for cell in cells)
    return any(unit in tuple("%$€£¥") for unit in units) or (len(units) == 1 and units != {""} and are_many)


def require_one_spelling(sheet: Sheet, heading: str) -> None:
    cells, spellings = sheet.cells(heading), dict[str, str]()
    for cell in dict.fromkeys(cells):
        if (other := spellings.setdefault(spelling(cell), cell)) != cell:
            raise UsageError(
                f"{sheet.where(cells.index(cell))} has {cell!r} under {heading!r}, and an earlier row has {other!r}. "
                "Spell one value in one way, or name the column in dataset.table.categorical if they do differ."
            )


def read_values(sheet: Sheet, columns: Iterable[Column], numbers: Numbers) -> dict[str, np.ndarray]:
    """Returns each column by name: float32 with NaN for missing numbers, or an object array of UTF-8 bytes."""
    return {
        column.name: numbers.read(column.heading)
        if column.kind == "number"
        else np.array([cell.encode() for cell in sheet.cells(column.heading)], object)
        for column in columns
    }


def describe(column: Column, values: np.ndarray, vocabulary_size: int) -> dict[str, Any]:
    """Returns what a model needs to know of a column's training values, as JSON."""
    facts = dataclasses.asdict(column)
    if column.kind == "number":
        return facts | moments(values) | {"has_missing": bool(np.isnan(values).any())}
    counts = collections.Counter(values if column.kind == "category" else (w for v in values for w in _words(v)))
    counts.pop(b"[UNK]", None)  # Keras reserves it.
    common = sorted(counts, key=lambda value: (-counts[value], value))[:vocabulary_size]
    return facts | {"vocabulary": [value.decode() for value in common]}


def moments(values: np.ndarray) -> dict[str, float]:
    """Returns the mean and standard deviation of the values that are not missing. The latter is 1 for a constant."""
    present = np.sort(values[~np.isnan(values)]).astype(np.float64)
    if not present.size:
        return {"mean": 0.0, "deviation": 1.0}
    return {"mean": float(present.mean()), "deviation": float(present.std()) if present[0] < present[-1] else 1.0}


def _words(cell: bytes) -> list[bytes]:
    """Splits as `keras.layers.TextVectorization` does by default, which lowers only ASCII letters."""
    return cell.lower().translate(None, string.punctuation.encode()).split()
