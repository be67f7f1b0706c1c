"""Infers what a column holds, reads any file in the way that training inferred, and describes the values."""

import collections
import dataclasses
import functools
import keyword
import re
import string
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from expkit.data.splits import is_by_name
from expkit.data.tabular import categories, dates, numbers
from expkit.data.tabular.numbers import FEW_VALUES
from expkit.data.tabular.sheet import Reading, Sheet
from expkit.errors import UsageError

# The features that the loop reads, and the names that a function cannot take as keywords.
_RESERVED = {"label", "sample_weight", "self", *keyword.kwlist}
_CODE = re.compile(r"(?=.*\d)(?=.*[A-Z/-])[^a-z]*([A-Z][a-z]*[^a-z]*)*")
_DATE = re.compile(r"(?i)(date|datum|fecha)(time)?([\W_]|$)|day$")
_WORDS_OF_TEXT = 3

Values = np.ndarray | categories.Coded


@dataclasses.dataclass(frozen=True)
class Column:
    """An input of the model. `name` is its feature, and its input in the export.

    Attributes:
        unit: What stands beside each number.
        part: For a number that comes from a date, its field: 'days', or one of `dates.PERIODS`.
        day_first: The order of that date, if training showed one.
    """

    heading: str
    kind: Literal["number", "category", "text"]
    unit: str = ""
    part: str = ""
    day_first: bool | None = None
    name: str = ""


def infer(sheet: Sheet, heading: str) -> list[Column]:
    """Returns the inputs that a column gives: several for a date, and none if it has no value."""
    cells = sheet.cells(heading)
    if cells.declared == "nested":
        raise UsageError(f"{sheet.file}: {heading!r} holds lists or bytes. Name it in dataset.table.ignore.")
    bare, words = numbers.census(cells, sheet.reading.missing)
    if not (bare or words):
        return []
    # A stored run that is divided by names read dates and amounts as categories, and must go on doing so.
    if not is_by_name() and cells.declared != "category":
        is_numbered = bare and _DATE.search(heading) and (dates.are_serial(cells) or dates.are_dates(cells.distinct))
        if is_numbered or (words.total() > bare and dates.are_dates(words)):
            order = dates.find_order(sheet, heading)
            parts = dates.parts_of(dates.read(sheet, heading, order))
            return [Column(heading, "number", part=part, day_first=order) for part in parts]
        advice = ", or name the column in dataset.table.categorical or dataset.table.ignore"
        if unit := numbers.find_unit(sheet, heading, bare, words, advice):
            return [Column(heading, "number", unit)]
    if bare > words.total() and not _are_codes(sheet, heading, words):
        return [Column(heading, "number")]
    values = cells.coded[0].filter(np.bincount(cells.coded[1], ~numbers.absent(cells, sheet.reading.missing)) > 0)
    is_wordy = np.mean([len(value.split()) for value in values[:5000].to_pylist()]) >= _WORDS_OF_TEXT
    is_text = is_wordy and len(values) > max(FEW_VALUES, (bare + words.total()) / 10)
    return [Column(heading, "text" if is_text else "category")]


def _are_codes(sheet: Sheet, heading: str, words: collections.Counter[str]) -> bool:
    """Whether a column of mostly numbers names things. One stray word is a mistake, to be refused."""
    cells = sheet.cells(heading)
    values = numbers.floats(cells)
    is_whole, is_word = values == np.floor(values), np.isnan(values)
    if cells.declared == "text" and not (is_by_name() or (is_whole | is_word).all()):
        return len(cells.coded[0]) <= FEW_VALUES
    wholes = cells.array if is_whole.all() else cells.array.filter(is_whole)
    padded = wholes.filter(pc.starts_with(wholes, "0")).unique()
    if cells.declared in ("text", "category") or pc.any(pc.match_substring_regex(padded, r"^0\d+$")).as_py():
        return True
    if not words or any(map(numbers.SPREADSHEET_ERROR.fullmatch, words)):
        return False
    is_level = (is_whole | is_word).all() and len(cells.coded[0]) <= FEW_VALUES  # As in 2, 3, 4 and '5more'.
    codes = sum(len(word) < 40 and bool(_CODE.fullmatch(word)) for word in words)
    return (is_level and words.total() >= max(3, len(cells) / 20)) or codes >= max(3, len(words) / 2)


def named(inputs: Iterable[Column]) -> list[Column]:
    """Names the inputs, and sorts them by name so that their order in the file has no effect."""
    columns: dict[str, Column] = {}
    for column in sorted(inputs, key=lambda column: (bool(column.part), column.heading)):
        letters = unicodedata.normalize("NFKD", f"{column.heading} {column.part}").encode("ascii", "ignore").decode()
        name = stem = re.sub(r"[^a-z0-9]+", "_", letters.lower()).strip("_")
        if not stem[:1].isalpha() or stem in _RESERVED or stem.startswith(("label_", "sample_weight_")):
            name = stem = f"column_{stem}".rstrip("_")
        while name in columns:
            name = f"{stem}_{len(columns)}" if name == stem else f"{name}_"
        columns[name] = dataclasses.replace(column, name=name)
    return [columns[name] for name in sorted(columns)]


@dataclasses.dataclass(frozen=True)
class Schema:
    """What training has inferred. It is stored in `DataInfo.facts['table']`, and reads every other file.

    Attributes:
        spellings: The categories of training, by the input's name.
        target_unit: What stands beside each number of the target.
    """

    reading: Reading
    inputs: Sequence[Column]
    spellings: Mapping[str, Collection[str]]
    target_unit: str = ""

    @classmethod
    def from_facts(cls, facts: Mapping[str, Any]) -> "Schema":
        def build(kind: Any, stored: Mapping[str, Any]) -> Any:
            return kind(**{own.name: stored[own.name] for own in dataclasses.fields(kind) if own.name in stored})

        spellings = {own["name"]: own["vocabulary"] for own in facts["columns"] if own["kind"] == "category"}
        inputs = [build(Column, own) for own in facts["columns"]]
        return cls(build(Reading, facts), inputs, spellings, facts.get("target_unit", ""))

    def facts(self, arrays: Mapping[str, Values], vocabulary_size: int) -> dict[str, Any]:
        """Returns the schema as JSON, with the statistics and vocabularies of these training values."""
        described = [_describe(column, arrays[column.name], vocabulary_size) for column in self.inputs]
        target = moments(np.asarray(arrays["label"])) if arrays["label"].dtype.kind == "f" else {}
        reading = dataclasses.asdict(self.reading)
        return {"columns": described, "target": target, "target_unit": self.target_unit, **reading}

    def mark_of(self, sheet: Sheet, amounts: str | None = None) -> str | None:
        """Returns a file's decimal mark. `amounts` is the heading of a regression's target."""
        units = {own.heading: own.unit for own in self.inputs if own.kind == "number" and not own.part}
        return numbers.decimal_mark(sheet, units | ({amounts: self.target_unit} if amounts else {}))

    def read(self, sheet: Sheet, mark: str | None) -> dict[str, Values]:
        """Returns each input by name: float32 with NaN for missing numbers, or text."""
        seconds, arrays = functools.cache(functools.partial(dates.read, sheet)), dict[str, Values]()
        for column in self.inputs:
            name, heading = column.name, column.heading
            if column.part:
                arrays[name] = dates.part(seconds(heading, column.day_first), column.part).astype(np.float32)
            elif column.kind == "number":
                arrays[name] = numbers.read(sheet, heading, column.unit, mark).astype(np.float32)
            else:
                known = set(self.spellings.get(name, ()))
                values, codes = categories.read(sheet, heading, known)
                arrays[name] = categories.Coded(np.array(list(map(str.encode, values)), object), codes)
                if known and (rows := np.flatnonzero(np.array([value not in known for value in values])[codes])).size:
                    sheet.notes.append(
                        f"{len(rows):,} row(s) of {sheet.file} have a value under {heading!r} that training lacks, "
                        f"such as {values[codes[rows[0]]]!r}."
                    )
        return arrays


def _describe(column: Column, values: Values, vocabulary_size: int) -> dict[str, Any]:
    facts = dataclasses.asdict(column)
    if isinstance(values, np.ndarray):
        period = {"period": dates.PERIODS[column.part]} if column.part in dates.PERIODS else {}
        return facts | moments(values) | period | {"has_missing": bool(np.isnan(values).any())}
    counts = collections.Counter[bytes]()
    if column.kind == "category":
        found = np.bincount(values.codes)
        for value, count in zip(values.values[np.flatnonzero(found)], found[found > 0].tolist(), strict=True):
            counts[value] += count
    else:  # Split as `keras.layers.TextVectorization` does by default, which lowers only ASCII letters.
        for start in range(0, len(values.codes), 2**15):
            text = b" ".join(np.asarray(values[start : start + 2**15]).tolist())
            text = text.lower().translate(None, string.punctuation.encode())
            words = pc.ascii_split_whitespace(pa.array([text], pa.large_string())).flatten().cast(pa.large_binary())
            counts.update(dict(zip(*(own.to_pylist() for own in words.value_counts().flatten()), strict=True)))
        counts.pop(b"", None)
    counts.pop(b"[UNK]", None)  # Keras reserves it.
    common = sorted(sorted(counts), key=counts.__getitem__, reverse=True)[:vocabulary_size]
    return facts | {"vocabulary": [value.decode() for value in common]}


def moments(values: np.ndarray) -> dict[str, float]:
    """Returns the mean and standard deviation of the values that are not missing. The latter is 1 for a constant."""
    present = np.sort(values[~np.isnan(values)]).astype(np.float64)
    if not present.size:
        return {"mean": 0.0, "deviation": 1.0}
    return {"mean": float(present.mean()), "deviation": float(present.std()) if present[0] < present[-1] else 1.0}
