"""Reads splits and classes from the names of folders."""

import collections
import dataclasses
from pathlib import Path
from typing import Literal

from expkit.data.file_names import composed
from expkit.data.splits import SPLIT_NAMES, split_of, without_split
from expkit.errors import UsageError

TopFolders = Literal["splits", "classes"] | None
# Maps each top-level folder to the paths inside it, relative to that folder. Files in no folder are under "".
Tree = dict[str, list[str]]

_NO_CLASS = {"images", "image", "imgs", "img", "data", "files", "unknown", "unlabeled", "unlabelled"}
_DECIDE = "Set dataset.image_folder.top_folders to 'splits' or 'classes'."


@dataclasses.dataclass(frozen=True)
class Part:
    """The images under the folder `prefix`, which holds class folders or else the images themselves."""

    prefix: str
    tree: Tree

    @property
    def paths(self) -> list[str]:
        return [
            f"{self.prefix}{name}/{path}" if name else self.prefix + path
            for name, paths in self.tree.items()
            for path in paths
        ]


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where the images are. All paths are relative to the listed folder.

    Attributes:
        top: The folders that hold everything, as after unpacking an archive.
        splits: The paths and the classes of each split. Without split folders, all is in 'train'. An image in no class
            folder has the class ''.
        outside: The paths in each folder that is beside the splits and is not one.
    """

    top: str
    splits: dict[str, tuple[list[str], list[str]]]
    outside: Tree
    has_split_folders: bool


def branch(paths: list[str]) -> Tree:
    tree: Tree = collections.defaultdict(list)
    for path in paths:
        folder, slash, rest = path.partition("/")
        tree[folder if slash else ""].append(rest or path)
    return dict(tree)


def read_layout(root: Path, images: list[str], top_folders: TopFolders, has_tables: bool) -> Layout:
    """Raises `UsageError` if the top folders could be splits as well as classes.

    Args:
        has_tables: Tables give the labels, so folders of images need not be classes.
    """
    top, tree = "", branch(images)
    while len(tree) == 1 and (only := next(iter(tree))) and not _is_lone_split(only, tree[only], top_folders):
        top, tree = f"{top}{only}/", branch(tree[only])
    folders = {} if top_folders == "classes" else _split_folders(root / top, tree, top_folders, has_tables)
    if not folders:
        inner = None if top_folders == "classes" else _splits_inside_classes(top, tree)
        return Layout(top, inner or {"train": _labelled(Part(top, tree))}, {}, bool(inner))
    parts = {split: Part(f"{top}{name}/", branch(tree[name])) for split, name in folders.items()}
    classes = {name for part in parts.values() if len(part.tree) > 1 for name in part.tree}
    splits = {split: _labelled(_unwrapped(part, classes)) for split, part in parts.items()}
    outside = {name: Part(top, {name: paths}).paths for name, paths in tree.items() if name not in folders.values()}
    return Layout(top, splits, outside, True)


def _is_lone_split(name: str, paths: list[str], top_folders: TopFolders) -> bool:
    holds_splits = len({split_of(inner) for inner in branch(paths)} & {"train", "validation", "test"}) > 1
    return name.lower() in SPLIT_NAMES and top_folders != "classes" and not holds_splits


def _split_folders(root: Path, tree: Tree, top_folders: TopFolders, has_tables: bool) -> dict[str, str]:
    """Returns the folder of each split, or an empty dict if the folders are classes."""
    named = {name: split for name in tree if (split := split_of(name))}
    exact = {name: split for name, split in named.items() if name.lower() in SPLIT_NAMES}
    named = {name: split for name, split in named.items() if name in exact or split not in exact.values()}
    if top_folders == "splits" and not named:
        raise UsageError(f"dataset.image_folder.top_folders is 'splits', but no folder in {root} is named like one.")
    if not named or not (top_folders or _are_splits(root, tree, named, has_tables)):
        return {}
    folders: dict[str, str] = {}
    for name, split in named.items():
        if (twin := folders.setdefault(split, name)) != name:
            raise UsageError(
                f"{root} has both {twin} and {name}, which name the same split. Move or rename one. If they are "
                "classes, set dataset.image_folder.top_folders = 'classes'."
            )
    return folders


def _are_splits(root: Path, tree: Tree, named: dict[str, str], has_tables: bool) -> bool:
    others = [name for name in tree if name and name not in named]
    has_subfolders = any("/" in path for name in named for path in tree[name])
    if len(set(named.values())) == 1:
        if not others or has_tables:
            return len(named) == 1
        if has_subfolders:
            raise UsageError(
                f"{root / min(named)} looks like a split, but {root / max(others)} like a class. {_DECIDE}"
            )
        return False  # A class may be named 'train'.
    are_alike = len(set(map(without_split, named))) == 1
    if has_tables or (has_subfolders and ("train" in named.values() or not others)) or (are_alike and not others):
        return True
    raise UsageError(f"{' and '.join(sorted(named)[:2])} in {root} could be splits or classes. {_DECIDE}")


def _splits_inside_classes(top: str, tree: Tree) -> dict[str, tuple[list[str], list[str]]] | None:
    """Reads <class>/<split>/..., or returns None if that is not the layout."""
    inner = {name: branch(paths) for name, paths in tree.items()}
    found = {split_of(folder) for folders in inner.values() for folder in folders}
    if None in found or "train" not in found or len(found) < 2:
        return None
    splits: dict[str, tuple[list[str], list[str]]] = collections.defaultdict(lambda: ([], []))
    for name, folders in inner.items():
        for folder, paths in folders.items():
            own, classes = splits[str(split_of(folder))]
            own += [f"{top}{name}/{folder}/{path}" for path in paths]
            classes += [composed(name)] * len(paths)
    return dict(splits)


def _unwrapped(part: Part, classes: set[str]) -> Part:
    """Goes into a split's only folder, as in train/train/ or val/images/, unless that is a class."""
    while len(part.tree) == 1 and (only := next(iter(part.tree))) and only not in classes:
        inner = branch(part.tree[only])
        if "" in inner and only.lower() not in _NO_CLASS and not split_of(only):
            break
        part = Part(f"{part.prefix}{only}/", inner)
    return part


def _labelled(part: Part) -> tuple[list[str], list[str]]:
    return part.paths, [label for name, paths in part.tree.items() for label in [composed(name)] * len(paths)]
