"""`dataset.table`: the rows of a table as examples."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from expkit.data.catalog import HeldOut
from expkit.data.source import Source
from expkit.data.splits import held_out
from expkit.data.tabular import dividing
from expkit.data.tabular.examples import Request
from expkit.data.tabular.sheet import Reading
from expkit.errors import UsageError
from expkit.parameters import NonNegativeInt, Operating, PositiveInt
from expkit.registry import register

log = logging.getLogger(__name__)


@register("dataset")
def table(
    path: Path,
    target: str,
    split: Literal["train", "validation", "test", "held_out"] = "train",
    kind: Literal["classes", "regression"] | None = None,
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    text: Sequence[str] = (),
    missing: Sequence[str] = (),
    decimal: Literal[".", ","] | None = None,
    class_names: Sequence[str] | None = None,
    validation_path: Path | None = None,
    test_path: Path | None = None,
    validation_fraction: HeldOut | None = None,
    test_fraction: HeldOut = 0.0,
    split_seed: NonNegativeInt = 0,
    group_column: str | None = None,
    split_column: str | None = None,
    vocabulary_size: PositiveInt = 2000,
    numeric: Sequence[str] = (),
    time_column: str | None = None,
    day_first: bool | None = None,
    columns: Sequence[str] | None = None,
    sheet: str | None = None,
    encoding: Operating[str | None] = None,
) -> Source | dict[str, Source]:
    """A table of numbers, dates, categories and text, for classes or regression.

    Args:
        path: A CSV, TSV, .xlsx, Parquet or JSON Lines file, which may be compressed.
        target: The heading of the column to predict. Rows without a value there are left out.
            Every column that has no other role and is no identifier is an input.
        split: The split to read. 'held_out', for `Experiment.eval_data`, gives whichever of validation and test exist.
            The validation split takes the name that it is bound to, and the test split is named 'test'.
        kind: None means classes for text or two values, and regression for other numbers. It must be set for a target
            of 3 to 20 whole numbers.
        ignore: The headings of columns that are not inputs.
        categorical: The headings of columns to read as categories, whatever they hold.
        text: The headings of columns to read as free text, whatever they hold.
        missing: What marks a missing number, date or target, such as '-999', besides an empty cell, NA, N/A, NaN,
            null, None and ?.
        decimal: The decimal mark. None infers it from the file.
        class_names: The class names in index order. The default is the sorted classes of all splits.
        validation_path: A file with the validation split.
        test_path: A file with the test split.
        validation_fraction: The fraction of the training rows to hold out for validation. None means 0.2 for data that
            has no validation split and is not cross-validated, and otherwise 0.
        test_fraction: The fraction to hold out for testing, if the data has no test split.
        split_seed: The seed that selects the held-out rows. `Experiment.seed` does not affect the selection.
        group_column: The heading of a column of groups, such as patients. All rows of a group stay in the same split
            and fold, and it is no input. None looks for common headings such as 'patient_id', and '' means no groups.
        split_column: The heading of a column that holds train, validation or test. None looks for 'split', and '' takes
            such a column for an input.
        vocabulary_size: The most values that a categorical column, and the most words that a text column, tells apart.
            The most frequent in the training split are kept.
        numeric: The headings of columns to read as numbers, although they look like row counters or codes.
        time_column: The heading of a column of dates or numbers. The fractions then hold out the latest rows.
        day_first: Whether 01/02/2024 is the first of February. None infers it from each column.
        columns: The headings of all columns, for files that have no header.
        sheet: The name of the sheet in a workbook. None takes the one that has the target.
        encoding: The code page, such as 'cp1252', of files that are neither UTF-8 nor UTF-16.
    """
    paths = {"train": path, "validation": validation_path, "test": test_path}
    request = Request(
        files={name: Path(file).expanduser() for name, file in paths.items() if file},
        reading=Reading("dataset.table", encoding, sheet, columns and list(columns), list(missing), decimal, day_first),
        target=target,
        kind=kind,
        class_names=list(class_names or ()),
        declared={"ignore": [*ignore], "categorical": [*categorical], "text": [*text], "numeric": [*numeric]},
        group_column=group_column,
        split_column=split_column,
        time_column=time_column,
    )
    found = dividing.divide(request, validation_fraction, test_fraction, split_seed, vocabulary_size)
    if split != "held_out" and split not in found.splits:
        raise UsageError(
            f"{path} has no split {split!r}, only {', '.join(found.splits)}. Set validation_fraction or test_fraction. "
            "split = 'held_out' takes whichever exist."
        )
    for name, notes in found.notes.items():
        for note in notes if name == split or (split == "held_out" and name != "train") else ():
            log.warning("%s", note)
    for line in found.summary if split == "train" else ():
        log.info("%s", line)
    return held_out(found.splits) if split == "held_out" else found.splits[split]
