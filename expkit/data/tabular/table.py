"""`dataset.table`: the rows of a CSV, TSV or Parquet file as examples."""

import contextlib
import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from expkit.data.catalog import Catalog, Files, HeldOut
from expkit.data.identities import Identities
from expkit.data.source import Source
from expkit.data.splits import held_out, is_by_name
from expkit.data.tabular import columns, roles
from expkit.data.tabular.columns import Column, Kind
from expkit.data.tabular.numbers import Numbers
from expkit.data.tabular.sheet import Sheet, read_sheet
from expkit.data.tabular.source import TableRows, identify_rows, read_ignored
from expkit.errors import UsageError
from expkit.parameters import NonNegativeInt, PositiveInt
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
) -> Source | dict[str, Source]:
    """A table with numeric, categorical and text columns, for classes or regression.

    Args:
        path: A CSV, TSV or Parquet file with a heading for each column.
        target: The heading of the column to predict. Every column without another role is an input.
        split: The split to read. 'held_out', for `Experiment.eval_data`, gives whichever of validation and test exist.
            The validation split takes the name that it is bound to, and the test split is named 'test'.
        kind: None means classes for text or two values, and regression for other numbers. It must be set for a target
            of 3 to 20 whole numbers.
        ignore: The headings of columns that are not inputs, such as identifiers.
        categorical: The headings of columns to read as categories, whatever they hold.
        text: The headings of columns to read as free text, whatever they hold.
        missing: What marks a missing number, such as '-999', besides an empty cell, NA, N/A, NaN, null, None and ?.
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
    """
    paths = {"train": path, "validation": validation_path, "test": test_path}
    sheets = {name: read_sheet(Path(file).expanduser(), target) for name, file in paths.items() if file}
    main = sheets["train"]
    target = main.require(target, "dataset.table.target")
    splitter = main.find("split") if split_column is None else None
    splitter = main.require(split_column, "dataset.table.split_column") if split_column else splitter
    group = main.require(group_column, "dataset.table.group_column") if group_column else None
    if group_column is None and not is_by_name():
        group = roles.find_group(main, (target, splitter), [main.find(name) or "" for name in (*categorical, *text)])
        ignore = [heading for heading in ignore if not group or main.find(heading) != group]
    has_classes = (kind or ("classes" if class_names else roles.target_kind(main, target))) == "classes"
    if class_names and not has_classes:
        raise UsageError("dataset.table.class_names has no effect on a regression.")

    stored: dict[str, Files] = {}
    places: dict[str, tuple[str, int]] = {}
    for name, sheet in sheets.items():
        labels = roles.filled(sheet, target, class_names or (), missing)
        prefix = "" if sheet is main else f"{name} "
        files = roles.rows_of(sheet, labels if has_classes else [""] * len(labels), group, prefix)
        places |= {row_name: (name, row) for row, row_name in enumerate(files.paths)}
        if name in stored:
            raise UsageError(f"dataset.table.{name}_path is set, but {main.file} has a {name} split of its own.")
        stored |= roles.by_split(sheet, files, splitter) if sheet is main else {name: files}
    catalog = Catalog(main.file, stored)
    names = catalog.class_names(class_names, "dataset.table") if has_classes else []
    if "train" not in stored:
        raise UsageError(f"{path} has no split 'train', only {', '.join(stored)}.")

    def rows(files: Files) -> np.ndarray:
        return np.array([places[row_name][1] for row_name in files.paths])

    roles_taken = {target: "target", group: "group_column", splitter: "split_column"}
    declared = _declared(main, {"ignore": ignore, "categorical": categorical, "text": text}, roles_taken)
    inputs = _inputs(main, declared, rows(stored["train"]).tolist(), missing, report=split == "train")
    numeric = [column.heading for column in inputs if column.kind == "number"] + ([] if has_classes else [target])
    ignored = [heading for heading, setting in declared.items() if heading and setting == "ignore"]
    if group and split == "train":
        log.info("The rows of each %r stay in one split.", group)

    @functools.cache
    def read(name: str) -> tuple[dict[str, np.ndarray], Identities]:
        """Returns the arrays and the identities of a stored split."""
        sheet, chosen = sheets[places[stored[name].paths[0]][0]], rows(stored[name])
        numbers = Numbers(sheet, numeric, missing, decimal)
        arrays = columns.read_values(sheet, inputs, numbers)
        arrays["label"] = _class_indices(sheet, target, names) if has_classes else _amounts(numbers, target)
        arrays = {key: values[chosen] for key, values in arrays.items()}
        unused = {key: values[chosen] for key, values in read_ignored(numbers, ignored, missing).items()}
        found = identify_rows({c.heading: arrays[c.name] for c in inputs}, unused, arrays["label"])
        return arrays, found.grouped(stored[name].groups or _undeclared_groups(sheet, chosen, group_column, target))

    def units() -> np.ndarray:
        return read("train")[1].units()

    splits = catalog.divided(validation_fraction, test_fraction, split_seed, "dataset.table", units)
    if split != "held_out" and split not in splits:
        raise UsageError(
            f"{path} has no split {split!r}, only {', '.join(splits)}. Set validation_fraction or test_fraction. "
            "split = 'held_out' takes whichever exist."
        )

    def source(name: str) -> Source:
        home = name if name in stored else "train"
        (arrays, identities), chosen = read(home), np.searchsorted(rows(stored[home]), rows(splits[name]))
        own = {key: values[chosen] for key, values in arrays.items()}
        reading = {"missing": list(missing), "decimal": decimal}
        found = identities.select(chosen)
        return TableRows(own, inputs, splits[name], names, found, name == "test", vocabulary_size, reading)

    return (
        held_out({name: source(name) for name in splits if name != "train"}) if split == "held_out" else source(split)
    )


def _undeclared_groups(sheet: Sheet, rows: np.ndarray, group_column: str | None, target: str) -> list[str] | None:
    """A run that is divided by names takes a column of groups for an input. Its scores must still leave them out."""
    with contextlib.suppress(UsageError):
        if is_by_name() and group_column is None and (heading := roles.find_group(sheet, [target], ())):
            return [sheet.cells(heading)[row] for row in rows]
    return None


def _declared(sheet: Sheet, lists: dict[str, Sequence[str]], taken: dict[str | None, str]) -> dict[str | None, str]:
    """Returns the setting that names each column."""
    declared = dict(taken)
    for setting, headings in lists.items():
        for heading in headings:
            found = sheet.require(heading, f"dataset.table.{setting}")
            if declared.setdefault(found, setting) != setting:
                raise UsageError(f"dataset.table.{setting} names {found!r}, as does dataset.table.{declared[found]}.")
    return declared


def _inputs(
    sheet: Sheet, declared: dict[str | None, str], rows: list[int], missing: Sequence[str], report: bool
) -> list[Column]:
    kinds: dict[str, Kind] = {}
    for heading in sheet.columns:
        if declared.get(heading) in ("categorical", "text"):
            kinds[heading] = "text" if declared[heading] == "text" else "category"
        elif heading not in declared:
            kind = columns.infer_kind(sheet, heading, rows, missing)
            if kind:
                kinds[heading] = kind
            if kind == "category":
                columns.require_one_spelling(sheet, heading)
            if report and kind is None:
                log.warning("%r in %s has no value in the training rows, so it is left out.", heading, sheet.file)
            elif report and kind != "text":
                roles.warn_if_identifier(sheet, heading, kind == "number", rows)
    if not kinds:
        raise UsageError(f"{sheet.file} has no column left to use as an input.")
    for kind, title in (("number", "Numeric"), ("category", "Categorical"), ("text", "Text")) if report else ():
        if headings := [heading for heading in kinds if kinds[heading] == kind]:
            more = f" and {len(headings) - 20} more" if len(headings) > 20 else ""
            log.info("%s columns of %s: %s%s.", title, sheet.file.name, ", ".join(headings[:20]), more)
    return columns.named(kinds)


def _class_indices(sheet: Sheet, target: str, names: Sequence[str]) -> np.ndarray:
    index = {name: place for place, name in enumerate(names)}
    return np.array([index[cell] for cell in sheet.cells(target)], np.int32)


def _amounts(numbers: Numbers, target: str) -> np.ndarray:
    values = numbers.read(target)
    if (gaps := np.flatnonzero(np.isnan(values))).size:
        raise UsageError(f"{numbers.sheet.where(gaps[0])} has no value under {target!r}. Fill it in or delete the row.")
    return values
