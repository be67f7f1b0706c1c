"""Lists the image files under a folder, skipping hidden files and operating-system files such as Thumbs.db."""

import dataclasses
import logging
import os
import unicodedata
from pathlib import Path

from expkit.data.images.decoding import SUFFIXES
from expkit.errors import UsageError
from expkit.storage.file_index import stamp

log = logging.getLogger(__name__)

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")
_CLUTTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx", "@eadir", "$recycle.bin", "lost+found"}


@dataclasses.dataclass(frozen=True, eq=False)
class Listing:
    """The files under `root`, as relative paths with '/'. `images` is in the same order on every file system."""

    root: Path
    images: list[str]
    others: list[str]
    stamps: dict[str, tuple[int, ...] | None]

    def is_current(self) -> bool:
        try:
            return all(old and old == stamp(Path(folder).stat()) for folder, old in self.stamps.items())
        except OSError:
            return False


_latest: list[Listing] = []


def composed(name: str) -> str:
    """Returns the NFC form of `name`, for comparisons: macOS stores 'é' as two code points, other systems as one."""
    return unicodedata.normalize("NFC", name)


def _is_clutter(name: str) -> bool:
    return name[0] == "." or name.lower() in _CLUTTER


def entries(folder: Path) -> list[Path]:
    """Returns what `folder` holds in a fixed order, without hidden files such as macOS's `._` ones."""
    try:
        found = [entry for entry in folder.iterdir() if not _is_clutter(entry.name)]
    except OSError as error:
        raise UsageError(f"Cannot list {folder}: {error.strerror}.") from None
    return sorted(found, key=lambda entry: composed(entry.name))


def list_images(root: Path) -> Listing:
    """Lists `root` recursively, following symlinks. The latest listing is cached until one of its folders changes."""
    root = root.absolute()
    for listing in _latest:
        if listing.root == root and listing.is_current():
            return listing
    listing = Listing(root, [], [], {})
    try:
        _add_folder(listing, "", frozenset())
    except OSError as error:
        raise UsageError(f"Cannot list {error.filename}: {error.strerror}.") from None
    if strays := [name for name in listing.others if not name.lower().endswith(TABLE_SUFFIXES)]:
        count, first = len(strays), min(strays)
        log.info("Leaving out %s file(s) in %s without an image's suffix, such as %s.", f"{count:,}", root, first)
    if not listing.images:
        raise UsageError(f"{root} holds no images. Their names must end in one of {', '.join(SUFFIXES)}.")
    listing.images.sort(key=composed)
    _latest[:] = [listing]
    return listing


def _add_folder(listing: Listing, prefix: str, ancestors: frozenset[tuple[int, int]]) -> None:
    folder = listing.root / prefix
    status = folder.stat()
    if (identity := (status.st_dev, status.st_ino)) in ancestors:
        raise UsageError(f"{folder} links to a folder that contains it. Remove the link.")
    listing.stamps[str(folder)] = stamp(status)
    folders = []
    with os.scandir(folder) as scanned:
        for entry in scanned:
            name = entry.name.lower()
            if _is_clutter(name):
                continue
            if entry.is_dir():
                folders.append(entry.name)
            elif name.endswith(SUFFIXES):
                listing.images.append(prefix + entry.name)
            elif entry.is_symlink() and not Path(entry).exists():  # The target may be a whole class or split.
                raise UsageError(f"{entry.path} links to something that does not exist.")
            else:
                listing.others.append(prefix + entry.name)
    for name in folders:
        _add_folder(listing, f"{prefix}{name}/", ancestors | {identity})
