"""Finds the image that a table's cell names: by its path, the end of its path, or its name without a suffix."""

import collections
import functools
import posixpath
from collections.abc import Callable
from pathlib import Path

from expkit.data.images.listing import composed
from expkit.data.images.split_names import split_of


class Lookup:
    """Searches the paths that `images` returns, which are relative to `root`. They are listed only when needed."""

    def __init__(self, root: Path, images: Callable[[], list[str]]) -> None:
        self.root, self._images = root, images

    def find(self, cell: str, folder: str, split: str | None) -> list[str]:
        """Returns the images that fit best, for a table in `folder` ('' or ending in '/') and a row of `split`."""
        written = posixpath.normpath(composed(cell).replace("\\", "/"))
        if exact := self._by_path.get(posixpath.normpath(folder + written)) or self._by_path.get(written):
            return [exact]
        *parents, name = written.lower().split("/")
        found = self._by_name.get(name) or self._by_name.get(_number(name), [])
        # One may have more folders in front than the other, but those that both have must agree.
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
