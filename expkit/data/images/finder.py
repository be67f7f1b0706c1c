"""Works out the splits and labels of an image folder, from its folders and from the tables among them."""

import collections
import logging
from pathlib import Path

from expkit.data.catalog import Catalog, Files, Kind, Label
from expkit.data.file_names import composed
from expkit.data.images import layout
from expkit.data.images.layout import Layout
from expkit.data.images.listing import TABLE_SUFFIXES, Listing, Lookup, list_images
from expkit.data.images.merge_labels import Row, Rules, merged_rows
from expkit.data.images.tables import ImageTable, open_table
from expkit.data.splits import split_of
from expkit.errors import UsageError

log = logging.getLogger(__name__)

# A folder with more text files than this has one for each image, such as boxes or captions.
_MOST_TABLES = 24
_NOT_LABELS = ("submission", "readme", "license", "licence", "~$")


def from_table(file: Path, image_root: Path | None, rules: Rules, is_found: bool) -> Catalog:
    """Reads one table, which alone says which images there are. If it `is_found` in a folder, split folders count."""
    root = (image_root or file.parent).absolute()
    table = open_table(
        file, Lookup(root, lambda: _images_if_any(root)), rules.path_column, rules.encoding, is_named=True
    )
    assert table
    table.named_split = None
    (rows, kind, names) = merged_rows([table], rules, has_class_folders=False)
    if rules.labels and all(row.label is None for row in rows.values()):
        raise UsageError(
            f"{file} has no labels under 'label'. Set dataset.image_folder.label_column, or labels = False."
        )
    homes = {path: split_of(path.partition("/")[0]) if is_found and "/" in path else None for path in rows}
    if rules.top_folders == "classes" or None in homes.values() or "train" not in homes.values():
        homes = {}
    return _catalog(
        root, {path: row._replace(split=row.split or homes.get(path)) for path, row in rows.items()}, kind, names
    )


def from_folder(root: Path, rules: Rules) -> Catalog:
    listing = list_images(root)
    root, tables = listing.root, _tables(listing, rules)
    found = layout.read_layout(root, listing.images, rules.top_folders, bool(tables))
    # Beside tables, folders are classes only if there are several in a split and they hold all of its images.
    with_classes = {split for split, (_, names) in found.splits.items() if len(set(names)) > 1 and "" not in names}
    rows, kind, names = merged_rows(tables, rules, bool(with_classes)) if tables else ({}, "classes", ())
    if not any(row.label is not None or row.split or row.group for row in rows.values()):
        columns = {rules.path_column, rules.group_column, rules.split_column}
        if columns != {None} or rules.label_column or rules.kind not in (None, "classes"):
            raise UsageError(f"Columns and kind apply to a table, but {root} is a folder without such a table.")
        for table in tables if rules.labels else ():
            log.info("%s gives no labels or splits. If it should, set dataset.image_folder.label_column.", table.file)
        return _from_folders(
            root,
            found if not tables else layout.read_layout(root, listing.images, rules.top_folders, False),
            rules.labels,
        )
    return _catalog(root, _joined(root, found, rows, with_classes if rules.labels else set(), kind, rules), kind, names)


def _from_folders(root: Path, found: Layout, labels: bool) -> Catalog:
    _warn_of_left_out(root, [path for paths in found.outside.values() for path in paths], "split")
    splits, start = {}, len(found.top)
    for split, (paths, names) in found.splits.items():
        if labels and any(names) and "" in names:
            raise UsageError(
                f"{root / paths[names.index('')]} is in no class folder, unlike the images beside it in {max(names)}. "
                "Move it, or set dataset.image_folder.labels = False if the folders are not classes."
            )
        splits[split] = Files([path[start:] for path in paths], list(names) if labels and any(names) else None)
    return Catalog(root / found.top, splits)


def _joined(
    root: Path, found: Layout, rows: dict[str, Row], with_classes: set[str], kind: Kind, rules: Rules
) -> dict[str, Row]:
    """Completes the tables' rows from the folders, and adds the split folders that no table covers."""
    joined, left_out, pairs = dict(rows), [], {}
    for split, (paths, names) in found.splits.items():
        is_covered = any(path in rows for path in paths) or not found.has_split_folders
        has_classes = split in with_classes or (with_classes and not is_covered and "" not in names)
        for path, name in zip(paths, names, strict=True):
            if is_covered and path not in rows:
                left_out.append(path)
                continue
            row = rows.get(path, Row(None, None, None, ""))
            if has_classes and row.label is not None:
                pairs[name, row.label] = path
            label = name if has_classes and row.label is None and kind == "classes" else row.label
            joined[path] = row._replace(split=row.split or split, label=label)
    left_out += [path for paths in found.outside.values() for path in paths if path not in rows]
    _warn_of_left_out(root, left_out, "table")
    if not pairs or rules.tables or rules.label_column:
        return joined
    if kind != "classes" or not len(pairs) == len({name for name, _ in pairs}) == len({label for _, label in pairs}):
        where = rows[next(iter(pairs.values()))].where.rpartition(", ")[0]
        raise UsageError(
            f"The folders of {root} and {where} put the images into different classes. Set "
            "dataset.image_folder.tables to the tables to read, or to [] to read the folders."
        )
    # Folders and table agree. The folders' names are kept, since the table may only number the classes.
    spelt = {label: name for name, label in pairs}
    return {
        path: row._replace(
            label=spelt.get(row.label, row.label) if path in rows and rows[path].label is not None else row.label
        )
        for path, row in joined.items()
    }


def _tables(listing: Listing, rules: Rules) -> list[ImageTable]:
    lookup = Lookup(listing.root, lambda: listing.images)
    for name in rules.tables or ():
        if not (listing.root / name).is_file():
            raise UsageError(f"dataset.image_folder.tables: {listing.root / name} does not exist.")
    names = _candidates(listing) if rules.tables is None else rules.tables
    tables = (
        open_table(listing.root / name, lookup, rules.path_column, rules.encoding, bool(rules.tables)) for name in names
    )
    return list(filter(None, tables))


def _candidates(listing: Listing) -> list[str]:
    """Returns the text files that may hold labels: all but those inside what may be class folders."""
    by_folder = collections.defaultdict(list)
    for name in sorted(listing.others):
        folder, _, own = name.rpartition("/")
        if own.lower().endswith(TABLE_SUFFIXES) and not any(word in own.lower() for word in _NOT_LABELS):
            by_folder[folder].append(name)
    if not by_folder:
        return []
    image_folders = {path.rpartition("/")[0] for path in listing.images}
    branches = collections.defaultdict(set)
    for folder in image_folders:
        while folder:
            parent = folder.rpartition("/")[0]
            branches[parent].add(folder)
            folder = parent

    def is_class(folder: str) -> bool:
        parent, _, own = folder.rpartition("/")
        has_siblings = folder in branches[parent] and len(branches[parent]) > 1
        return bool(folder) and ((has_siblings and not split_of(own)) or is_class(parent))

    return [
        name
        for folder, names in by_folder.items()
        if len(names) <= _MOST_TABLES and not is_class(folder)
        for name in names
    ]


def _images_if_any(root: Path) -> list[str]:
    try:
        return list_images(root).images
    except UsageError:
        return []


def _warn_of_left_out(root: Path, paths: list[str], place: str) -> None:
    if paths:
        log.warning("Leaving out %d image(s) that are in no %s, such as %s.", len(paths), place, root / paths[0])


def _catalog(root: Path, rows: dict[str, Row], kind: Kind, names: tuple[str, ...]) -> Catalog:
    by_split = collections.defaultdict(list)
    for path in sorted(rows, key=composed):
        by_split[rows[path].split or "train"].append(path)
    firsts: dict[str, Row] = {}
    splits = {}
    for split, paths in by_split.items():
        blank = [path for path in paths if rows[path].label is None and rows[path].where]
        if 0 < len(blank) < len(paths):
            log.warning("Leaving out %d row(s) without a label, such as %s.", len(blank), rows[blank[0]].where)
            paths = [path for path in paths if rows[path].label is not None or not rows[path].where]
        own = [rows[path] for path in paths]
        labels: list[Label] = [row.label for row in own if row.label is not None]
        if 0 < len(labels) < len(own):
            where = next(
                row.where or str(root / path) for path, row in zip(paths, own, strict=True) if row.label is None
            )
            raise UsageError(f"{where} has no label, unlike others in its split.")
        for row in own:
            if row.group:
                _require_one_spelling(row, firsts.setdefault(row.group.casefold(), row))
        groups = [row.group or "" for row in own] if any(row.group for row in own) else None
        splits[split] = Files(paths, labels or None, groups)
    return Catalog(root, splits, kind, names)


def _require_one_spelling(row: Row, first: Row) -> None:
    if row.group != first.group:
        raise UsageError(
            f"{row.where} has the group {row.group!r}, and {first.where} has {first.group!r}. "
            "Spell one group in one way."
        )
