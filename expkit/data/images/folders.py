"""The first reader's rules for split and class folders, which its runs keep. `layout.py` has the current ones."""

import logging
from pathlib import Path

from expkit.data.images.catalog import SPLIT_NAMES, Catalog, Files
from expkit.data.images.layout import Tree, branch
from expkit.data.images.listing import composed, list_images
from expkit.errors import UsageError

log = logging.getLogger(__name__)


def read_folders(root: Path, labels: bool) -> Catalog:
    """Returns the images in `root`/[split/][class/]. Without split folders, all are in 'train'.

    If all images are in a single subfolder, as after unpacking an archive, that subfolder is used as the root unless it
    has the name of a split.
    """
    listing = list_images(root)
    root, tree = listing.root, branch(listing.images)
    while len(tree) == 1 and (only := next(iter(tree))) and only.lower() not in SPLIT_NAMES:
        root, tree = root / only, branch(tree[only])
    if folders := _split_folders(root, tree):
        splits = {split: _files(root, f"{name}/", branch(tree[name]), labels) for split, name in folders.items()}
    else:
        splits = {"train": _files(root, "", tree, labels)}
    tables = [name for name in listing.others if "/" not in name and name.lower().endswith((".csv", ".tsv"))]
    if labels and tables:
        log.warning("%s is not read. If it holds the labels, give it as the path.", listing.root / min(tables))
    return Catalog(root, splits)


def _split_folders(root: Path, tree: Tree) -> dict[str, str]:
    """Returns the folder of each split, or an empty dict if the folders are classes. A class may be named 'train'."""
    named = [name for name in tree if name.lower() in SPLIT_NAMES]
    others = [name for name in tree if name not in named]
    folders = {SPLIT_NAMES[name.lower()]: name for name in named}
    if any(others) and not ("train" in folders and len(folders) > 1):
        for name in named:
            if any("/" in path for path in tree[name]):
                raise UsageError(
                    f"{root / name} looks like a split, but {root / max(others)} beside it like a class. Name the "
                    "splits train, val and test, or give the folder that holds the classes as the path."
                )
        return {}
    for name in named:
        if (twin := folders[SPLIT_NAMES[name.lower()]]) != name:
            raise UsageError(f"{root} has both {name} and {twin}, which name the same split. Move or rename one.")
    for name in others if folders else ():
        log.warning(
            "Leaving out %d image(s) that are in no split, such as %s.", len(tree[name]), root / name / tree[name][0]
        )
    return folders


def _files(root: Path, prefix: str, tree: Tree, labels: bool) -> Files:
    paths = [f"{prefix}{folder}/{path}" if folder else prefix + path for folder in tree for path in tree[folder]]
    if not labels or not any(tree):
        return Files(paths)
    if "" in tree:
        raise UsageError(
            f"{root / prefix / tree[''][0]} is in no class folder, unlike the images beside it in {max(tree)}. "
            "Move it, or set dataset.image_folder.labels = False if the folders are not classes."
        )
    return Files(paths, [name for folder in tree for name in [composed(folder)] * len(tree[folder])])
