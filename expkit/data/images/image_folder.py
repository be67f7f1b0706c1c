"""The user's own images, in folders or listed in a table."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from expkit.data.catalog import Catalog, Files, HeldOut, Kind
from expkit.data.images import deep, finder, survey
from expkit.data.images.decoder import Decoder, choose_decoder
from expkit.data.images.image_files import ImageFiles
from expkit.data.images.layout import TopFolders
from expkit.data.images.merge_labels import Rules
from expkit.data.images.store import Store
from expkit.data.source import Source
from expkit.data.splits import held_out, is_cross_validated
from expkit.errors import UsageError
from expkit.parameters import Evaluation, NonNegativeFloat, NonNegativeInt, Operating, PositiveInt
from expkit.registry import register

log = logging.getLogger(__name__)

LABEL_TABLES = ("labels.csv", "labels.tsv")
_ORDER = ("all", "train", "validation", "test")


@register("dataset")
def image_folder(
    path: Path,
    split: Literal["train", "validation", "test", "held_out", "all"] = "train",
    size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None,
    channels: Literal[1, 3] = 3,
    labels: bool = True,
    class_names: Sequence[str] | None = None,
    validation_fraction: HeldOut | Literal["if_missing"] | None = None,
    test_fraction: HeldOut = 0.0,
    split_seed: NonNegativeInt = 0,
    skip_unreadable: bool = False,
    path_column: str | None = None,
    label_column: str | Sequence[str] | None = None,
    group_column: str | None = None,
    split_column: str | None = None,
    image_root: Path | None = None,
    cache_gib: Operating[NonNegativeFloat] = 1.0,
    disk_cache_gib: Operating[NonNegativeFloat] = 10.0,
    top_folders: TopFolders = None,
    tables: Sequence[str] | None = None,
    kind: Kind | None = None,
    bands: Sequence[NonNegativeInt] | None = None,
    window: tuple[float, float] | None = None,
    full_precision: bool = True,
    drop_duplicates: Evaluation[bool] = False,
    pages: deep.Pages = None,
    encoding: Operating[str | None] = None,
) -> Source | dict[str, Source]:
    """Image files in [split/][class/] folders or listed in tables, with a class, several labels or values.

    Args:
        path: A folder or a table. If a folder contains labels.csv or labels.tsv, only that table is read.
        split: The split to read. 'held_out', for `Experiment.eval_data`, gives whichever of validation and test exist
            and are labelled. The validation split takes the name that it is bound to, and the test split is named
            'test'. 'all' gives every image.
        size: The side length, or (height, width), to which images are resized and centre-cropped. None keeps their
            original sizes.
        channels: 1 converts images to greyscale, and 3 to RGB. Images with other numbers of bands keep them all.
        labels: Whether to read labels. False ignores class folders and the label column.
        class_names: The class names in index order. The default is the sorted classes of all splits.
        validation_fraction: The fraction of the training images to hold out for validation. None and 'if_missing' mean
            0.2 for data that has no validation split and is not cross-validated, and otherwise 0.
        test_fraction: The fraction of the training images to hold out for testing, if the data has no test split.
        split_seed: The seed that selects the held-out images. `Experiment.seed` does not affect the selection.
        skip_unreadable: Whether to decode every image at the start, and to list and skip those that fail.
        path_column: The heading of the table's column of image paths. None looks for common headings such as 'path' and
            'filename'.
        label_column: The heading of the column of labels, or a list of several. None looks for common headings such as
            'label' and 'class', and else takes what columns are left if that is unambiguous.
        group_column: The heading of a column of groups, such as patients. All rows of a group stay in the same split.
            None looks for common headings such as 'group' and 'patient', and '' ignores such a column.
        split_column: The heading of a column that holds train, validation or test. None looks for 'split', and ''
            ignores such a column.
        image_root: The folder that the table's relative paths start from. The default is the table's own folder.
        cache_gib: The memory for caching decoded images, in GiB per split.
        disk_cache_gib: The limit, in GiB, of the cache of decoded images that all runs share. 0 turns it off.
        top_folders: Whether the folders in `path` are 'splits' or 'classes'. None infers it from their names.
        tables: The tables and lists to read, relative to `path`. None finds them, and [] reads folders alone.
        kind: Whether an image has one of the 'classes', any number of 'labels', or 'values' to predict. None infers it.
        bands: The bands to keep, counted from 0. None keeps all.
        window: The stored values that the model sees as 0 and 1, such as (-160, 240) for CT. Others are clipped. None
            means each band's range in the training split, for images that are deeper than 8 bits or have more bands.
        full_precision: False scales 16-bit and floating-point greyscale images to 8 bits, from 0-65535 or 0-1.
        drop_duplicates: Whether to remove the copies of an earlier split's images from a split, and to keep one of each
            image in cross-validation. Scores leave out copies of training and validation images without it.
        pages: Whether the pages of a TIFF are the 'bands' of one image, or only the 'first' is read. None refuses a
            file of several pages, unless it says that they are channels.
        encoding: The code page, such as 'cp1252', of tables that are neither UTF-8 nor UTF-16.
    """
    if not labels and (class_names or label_column or kind):
        raise UsageError(
            "dataset.image_folder: class_names, label_column and kind have no effect while labels is False."
        )
    if (window and window[0] >= window[1]) or (not full_precision and (window or bands or pages == "bands")):
        raise UsageError(
            "dataset.image_folder.window must be (low, high). It, bands and pages = 'bands' need full_precision."
        )
    rules = Rules(
        labels,
        path_column,
        label_column,
        group_column,
        split_column,
        kind,
        tables,
        top_folders,
        skip_unreadable,
        encoding,
    )
    catalog = _read(Path(path).expanduser(), rules, image_root and Path(image_root))
    names = catalog.class_names(class_names, "dataset.image_folder")
    shape = (size, size) if isinstance(size, int) else size and (size[0], size[1])
    # A split without labels beside labelled ones is often large, and is seldom used.
    is_labelled = any(files.labels for files in catalog.splits.values())
    stored = {"all": _joined(catalog)} if split == "all" else catalog.splits
    used = [n for n in _ORDER if n in stored and (n in (split, "train") or stored[n].labels or not is_labelled)]
    paths = [own for name in used for own in stored[name].paths]
    everything, places = survey.of_files(catalog.root, paths, pages), {own: place for place, own in enumerate(paths)}

    def units() -> np.ndarray:
        pool = stored["train"]
        return survey.identities(everything[: len(pool.paths)]).grouped(pool.groups).units()

    splits = stored
    if split != "all":
        splits = catalog.divided(
            validation_fraction, test_fraction, split_seed, "dataset.image_folder", units, every_class=False
        )
    surveyed = [name for name in _ORDER if name in splits and splits[name].paths[0] in places]
    facts = {name: everything[[places[own] for own in splits[name].paths]] for name in surveyed}
    decoder = Decoder(channels, shape, scales_deep=not full_precision, pages=pages)
    if not (pages or skip_unreadable):
        survey.refuse_stacks(paths, everything)
    if full_precision:
        decoder = choose_decoder(decoder, paths, everything, bands, bool(window), skip_unreadable)

    def source(name: str) -> Source:
        files = splits[name]
        kept = _without_copies(name, facts) if drop_duplicates else np.ones(len(files.paths), bool)
        if skip_unreadable:
            kept &= _readable(catalog.root, files.paths, name, decoder)
        files = files if kept.all() else files.select(np.flatnonzero(kept).tolist())
        if (
            name == "train"
            and catalog.kind == "classes"
            and files.labels
            and (absent := sorted(set(names) - set(files.labels)))
        ):
            log.warning("%s has no training images of the class(es) %s.", path, ", ".join(absent))
        survey.name_losses(files.paths, facts[name][kept])
        room = int(cache_gib * 2**30), int(disk_cache_gib * 2**30)
        store = Store(catalog.root, files.paths, facts[name][kept], decoder, *room)
        is_test = name == "test" or (name == "all" and "test" in catalog.splits)
        return ImageFiles(store, files, names, catalog.kind, window, is_test)

    if split == "held_out":
        return held_out({name: source(name) for name in _scorable(path, splits)})
    if split not in splits:
        raise UsageError(
            f"{path} has no split {split!r}, only {', '.join(splits)}. Add a folder for it, or set "
            "validation_fraction or test_fraction. split = 'held_out' takes whichever exist."
        )
    return source(split)


def _read(path: Path, rules: Rules, image_root: Path | None) -> Catalog:
    if not path.exists():
        raise UsageError(f"dataset.image_folder.path: {path} does not exist.")
    if rules.tables is not None and not path.is_dir():
        raise UsageError(f"dataset.image_folder.tables applies to a folder, and {path} is a file.")
    defaults = LABEL_TABLES if rules.tables is None else ()
    found = [path / name for name in defaults if (path / name).exists()] if path.is_dir() else [path]
    if len(found) > 1:
        raise UsageError(f"{path} has both {' and '.join(LABEL_TABLES)}. Give one of them as the path.")
    if not found:
        if image_root:
            raise UsageError(f"Columns and image_root apply to a table, but {path} is a folder without labels.csv.")
        return finder.from_folder(path, rules)
    return finder.from_table(found[0], image_root, rules, is_found=path.is_dir())


def _readable(root: Path, paths: list[str], split: str, decoder: Decoder) -> np.ndarray:
    """Returns which files can be decoded. All are tried up front, so that the examples and their order are known."""
    faults = survey.faults(root, paths, decoder)
    if len(faults) == len(paths):
        raise UsageError(f"No image of the split {split!r} is readable. {faults[0]}")
    if faults:
        listed = "\n  ".join(faults.values())
        log.warning("Skipping %d of the %d images in the split %r:\n  %s", len(faults), len(paths), split, listed)
    return ~np.isin(np.arange(len(paths)), list(faults))


def _without_copies(name: str, facts: dict[str, np.ndarray]) -> np.ndarray:
    """Returns which images of a split no earlier split has. A hash of 0, that of an unreadable file, matches none."""
    hashes, kept = facts[name]["content"], np.ones(len(facts[name]), bool)
    if is_cross_validated():  # Any two images may end up in different folds.
        kept = np.isin(np.arange(len(hashes)), np.unique(hashes, return_index=True)[1])
    for earlier in list(facts)[: list(facts).index(name)]:
        kept &= ~np.isin(hashes, facts[earlier]["content"])
    kept |= hashes == 0
    if not kept.any():
        raise UsageError(f"dataset.image_folder.drop_duplicates leaves nothing of the split {name!r}.")
    if not kept.all():
        log.info("Leaving out %d image(s) of the split %r that are copies.", np.sum(~kept), name)
    return kept


def _joined(catalog: Catalog) -> Files:
    parts = [files for _, files in sorted(catalog.splits.items())]
    labels = [label for files in parts for label in files.labels or ()]
    paths = [path for files in parts for path in files.paths]
    if 0 < len(labels) < len(paths):
        raise UsageError(f"Only some splits of {catalog.root} have labels, so split = 'all' needs labels = False.")
    groups = [group for files in parts for group in files.groups or [""] * len(files.paths)]
    return Files(paths, labels or None, groups if any(groups) else None)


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
