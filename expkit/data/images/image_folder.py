"""The user's own images, in folders or listed in a table."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from expkit.data.images import tables
from expkit.data.images.catalog import Catalog, Files, HeldOut
from expkit.data.images.folders import read_folders
from expkit.data.images.image_files import ImageFiles, readable
from expkit.data.source import Source
from expkit.data.tabular.text import SUFFIXES
from expkit.errors import UsageError
from expkit.parameters import NonNegativeFloat, NonNegativeInt, Operating, PositiveInt
from expkit.registry import register

log = logging.getLogger(__name__)

LABEL_TABLES = ("labels.csv", "labels.tsv")


@register("dataset")
def image_folder(
    path: Path,
    split: Literal["train", "validation", "test", "held_out", "all"] = "train",
    size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None,
    channels: Literal[1, 3] = 3,
    labels: bool = True,
    class_names: Sequence[str] | None = None,
    validation_fraction: HeldOut | None = None,
    test_fraction: HeldOut = 0.0,
    split_seed: NonNegativeInt = 0,
    skip_unreadable: bool = False,
    path_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    split_column: str | None = None,
    image_root: Path | None = None,
    cache_gib: Operating[NonNegativeFloat] = 1.0,
) -> Source | dict[str, Source]:
    """Image files in [split/][class/] folders, or listed in a CSV or TSV table.

    Args:
        path: A folder or a table. If a folder contains labels.csv or labels.tsv, that table is read.
        split: The split to read. 'held_out', for `Experiment.eval_data`, gives whichever of validation and test exist
            and are labelled. The first takes the name that it is bound to, and a second is named 'test'. 'all' gives
            every image.
        size: The side length, or (height, width), to which images are resized and centre-cropped. None keeps their
            original sizes.
        channels: 1 converts images to greyscale, and 3 to RGB.
        labels: Whether to read labels. False ignores class folders and the label column.
        class_names: The class names in index order. The default is the sorted classes of all splits.
        validation_fraction: The fraction of each class of the training images to hold out for validation. None means
            0.2 for labelled data that has no validation split and no labelled test split, unless it is
            cross-validated, and otherwise 0.
        test_fraction: The fraction of each class of the training images to hold out for testing, if the data has no
            test split.
        split_seed: The seed that selects the held-out images. `Experiment.seed` does not affect the selection.
        skip_unreadable: Whether to decode every image at the start, and to list and skip those that fail.
        path_column: The heading of the table's column of image paths. None looks for common headings such as 'path' and
            'filename'.
        label_column: The heading of the column of labels. None looks for common headings such as 'label' and 'class'.
        group_column: The heading of a column of groups, such as patients. All rows of a group stay in the same split.
            None looks for common headings such as 'group' and 'patient', and '' ignores such a column.
        split_column: The heading of a column that holds train, validation or test. None looks for 'split', and ''
            ignores such a column.
        image_root: The folder that the table's relative paths start from. The default is the table's own folder.
        cache_gib: The memory for caching decoded images, in GiB per split.
    """
    columns = tables.Columns(path_column, label_column, group_column, split_column)
    if not labels and (class_names or label_column):
        raise UsageError("dataset.image_folder: class_names and label_column have no effect while labels is False.")
    catalog = _read(Path(path).expanduser(), columns, image_root, labels, skip_unreadable)
    names = catalog.class_names(class_names, "dataset.image_folder")
    shape = (size, size) if isinstance(size, int) else size and (size[0], size[1])
    if split == "all":
        splits, division = {"all": _joined(catalog)}, ""
    else:
        splits, division = catalog.divided(validation_fraction, test_fraction, split_seed, "dataset.image_folder")

    def source(name: str) -> Source:
        files = readable(catalog.root, splits[name], name, channels, shape) if skip_unreadable else splits[name]
        if name == "train" and files.labels and (absent := sorted(set(names) - set(files.labels))):
            log.warning("%s has no training images of the class(es) %s.", path, ", ".join(absent))
        return ImageFiles(catalog.root, files, names, channels, shape, int(cache_gib * 2**30), division)

    if split == "held_out":
        return {key: source(name) for key, name in zip(("", "test"), _scorable(path, splits), strict=False)}
    if split not in splits:
        raise UsageError(
            f"{path} has no split {split!r}, only {', '.join(splits)}. Add a folder for it, or set "
            "validation_fraction or test_fraction. split = 'held_out' takes whichever exist."
        )
    return source(split)


def _read(path: Path, columns: tables.Columns, image_root: Path | None, labels: bool, skip: bool) -> Catalog:
    if not path.exists():
        raise UsageError(f"dataset.image_folder.path: {path} does not exist.")
    found = [path / name for name in LABEL_TABLES if (path / name).exists()] if path.is_dir() else [path]
    if len(found) > 1:
        raise UsageError(f"{path} has both {' and '.join(LABEL_TABLES)}. Give one of them as the path.")
    if not found:
        if columns != tables.Columns() or image_root:
            raise UsageError(f"Columns and image_root apply to a table, but {path} is a folder without labels.csv.")
        return read_folders(path, labels)
    if found[0].suffix.lower() not in SUFFIXES:
        raise UsageError(f"{path} is neither a folder nor a CSV or TSV table. Save a spreadsheet as 'CSV UTF-8'.")
    return tables.read_table(found[0], columns, image_root and Path(image_root), labels, require_files=not skip)


def _joined(catalog: Catalog) -> Files:
    parts = [files for _, files in sorted(catalog.splits.items())]
    labels = [label for files in parts for label in files.labels or ()]
    paths = [path for files in parts for path in files.paths]
    if 0 < len(labels) < len(paths):
        raise UsageError(f"Only some splits of {catalog.root} have labels, so split = 'all' needs labels = False.")
    return Files(paths, labels or None)


def _scorable(path: Path, splits: dict[str, Files]) -> list[str]:
    present = [name for name in ("validation", "test") if name in splits]
    if not any(files.labels for files in splits.values()):
        log.info("The images in %s have no labels, so there is nothing to evaluate on.", path)
    elif not present:
        log.info("%s has no validation or test split, so there is nothing to evaluate on.", path)
    else:
        for name in present:
            if not splits[name].labels:
                log.info("The %s split of %s has no labels, so it is not evaluated.", name, path)
    return [name for name in present if splits[name].labels]
