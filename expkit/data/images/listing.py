"""Lists the image files under a folder, and finds the one that a table's cell names."""

import collections
import dataclasses
import functools
import logging
import os
import posixpath
from collections.abc import Callable
from pathlib import Path

from expkit.data.file_names import composed, is_clutter
from expkit.data.images.decoding import SUFFIXES
from expkit.data.splits import split_of
from expkit.data.tabular import sheet
from expkit.errors import UsageError
from expkit.storage.file_index import stamp

log = logging.getLogger(__name__)

TABLE_SUFFIXES = (*sheet.SUFFIXES, ".jsonl", ".csv.gz", ".tsv.gz", ".csv.zip")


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
            if is_clutter(name):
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


class Lookup:
    """Finds an image by its path, the end of its path, or its name without a suffix.

    Args:
        images: Returns the paths to search, relative to `root`. It is called only when needed.
    """

    def __init__(self, root: Path, images: Callable[[], list[str]]) -> None:
        self.root, self._images = root, images

    def find(self, cell: str, folder: str, split: str | None) -> list[str]:
        """Returns the images that fit best, for a table in `folder` ('' or ending in '/') and a row of `split`."""
        written = posixpath.normpath(composed(cell).replace("\\", "/"))
        if exact := self._by_path.get(posixpath.normpath(folder + written)) or self._by_path.get(written):
            return [exact]
        *parents, name = written.lower().split("/")
        found = self._by_name.get(name) or self._by_name.get(_number(name), [])
        # The cell or the real path may have further leading folders, but the folders that both name must agree.
        found = [path for path in found if _agree(parents, composed(path).lower().split("/")[:-1])]
        found = [path for path in found if path.startswith(folder)] or found
        return [path for path in found if split and split in map(split_of, path.split("/")[:-1])] or found

    @functools.cached_property
    def _by_path(self) -> dict[str, str]:
        return {composed(path): path for path in self._images()}

    @functools.cached_property
    def _by_name(self) -> dict[str, list[str]]:
        index = collections.defaultdict(list)
        for spelt, path in self._by_path.items():
            name = spelt.rpartition("/")[2].lower()
            stem = name.rpartition(".")[0]
            for key in {name, stem, _number(stem)}:
                index[key].append(path)
        return dict(index)


def _number(name: str) -> str:
    """A spreadsheet drops the leading zeros of 0042. The slash keeps this key apart from a file's real name."""
    return f"/{name.lstrip('0')}" if name.isdecimal() else name


def _agree(written: list[str], actual: list[str]) -> bool:
    return all(one == other for one, other in zip(reversed(written), reversed(actual), strict=False))
