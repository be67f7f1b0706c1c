"""Keeps each scan, resampled to a grid, in the disk cache that all runs share."""

import dataclasses
import functools
import json
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from expkit.data.scans import resampling, survey, volumes
from expkit.data.scans.grid import Grid
from expkit.errors import RunError, UsageError
from expkit.storage import cache

_VERSION = 3
_LOCATIONS = 1000
_LAYOUT = "layout.json"
_slots = threading.Semaphore(survey.AT_ONCE)


@dataclasses.dataclass(frozen=True)
class Scan:
    """A reference to a case's files, which passes through `tf.data` as the string feature `scan`.

    `ignore` and `merged_into` are those of its data set's `Structures`.
    """

    name: str
    images: Sequence[Path]
    mask: Path | None
    digest: str
    ignore: int | None
    merged_into: int

    def encode(self) -> bytes:
        return json.dumps(dataclasses.astuple(self), default=str).encode()

    @classmethod
    def decode(cls, feature: bytes | np.ndarray) -> "Scan":
        name, images, mask, *rest = json.loads(np.asarray(feature).item())
        return cls(name, [Path(image) for image in images], mask and Path(mask), *rest)

    def require_unchanged(self) -> None:
        try:
            is_same = survey.digest([*self.images, *([self.mask] if self.mask else [])]) == self.digest
        except OSError as error:
            raise UsageError(f"{error.filename} cannot be read: {error.strerror}.") from None
        if not is_same:
            raise UsageError(f"The files of {self.name!r} have changed during the run, such as {self.images[0]}.")

    def classes(self, header: volumes.Header, values: Sequence[int]) -> np.ndarray:
        """Returns the mask in its own grid, with each label replaced by its place in the ascending `values`.

        Voxels that nobody has labelled get `len(values)`.
        """
        if not self.mask:
            raise UsageError(f"The case {self.name!r} has no mask: {self.images[0]}.")
        mask = volumes.read_mask(self.mask, header)
        if self.merged_into:
            mask = (mask > 0) * np.array(self.merged_into, np.min_scalar_type(self.merged_into))
        known = [*values, *([self.ignore] if self.ignore else [])]
        places = np.zeros(max(int(mask.max()), *known) + 1, np.min_scalar_type(len(known) - 1))
        places[known] = range(len(known))
        classes = places[mask]
        if (unknown := mask[(classes == 0) & (mask != 0)]).size:
            raise UsageError(f"{self.mask} has the label {unknown[0]}, and the model knows only {list(values)}.")
        return classes


class Prepared(NamedTuple):
    """A case's arrays, mapped from disk. They take no memory once this is dropped.

    Attributes:
        image: What `Grid.resampled` gives.
        classes: Its mask [x, y, z] as class indices.
        locations: Voxels of each structure that the mask has, evenly spread: [structures, 1000, 3].
        labelled: If some voxels are to be ignored, as many of the others: [1000, 3].
    """

    image: np.ndarray
    classes: np.ndarray
    locations: np.ndarray
    labelled: np.ndarray = np.zeros((0, 3), np.int32)


def prepared(scan: Scan, grid: Grid, values: Sequence[int] = ()) -> Prepared:
    """Returns a case from the cache, after putting it there if need be. Without label `values`, it has no mask."""
    kinds = tuple("none" if kind == "ct" else kind for kind in grid.normalization)
    key = _VERSION, tuple(map(float, grid.spacing)), kinds, tuple(values), scan.ignore, scan.merged_into
    entry = _entry(cache.root(), key)
    folder = entry.path / scan.digest
    if found := _mapped(folder):
        return found
    try:
        with _slots, entry.claim(scan.digest):
            if found := _mapped(folder):
                return found
            arrays = _prepare(scan, grid, values)
            with entry.staged(scan.digest) as draft:
                draft.mkdir()
                for name, array in arrays._asdict().items():
                    array.tofile(draft / name)
                (draft / _LAYOUT).write_text(json.dumps([(array.dtype.str, array.shape) for array in arrays]))
            return arrays
    except OSError as error:
        reason = error.strerror or error
        raise RunError(f"Prepared scans cannot be written to {entry.path}: {reason}. {cache.ADVICE}") from None


@functools.lru_cache(maxsize=16)
def _entry(cache_root: Path, key: object) -> cache.Folder:
    """All scans of one grid are one entry, so that training does not evict the cases that its next epoch needs."""
    return cache.Folder("scans", key)


def _mapped(folder: Path) -> Prepared | None:
    # These are not .npy files, whose headers NumPy reads with `ast.parse`. In Python 3.11.7, that fails now and then
    # when two threads call it.
    def array(name: str, dtype: str, shape: list[int]) -> np.ndarray:
        return np.memmap(folder / name, dtype, "r", shape=tuple(shape)) if all(shape) else np.zeros(shape, dtype)

    try:
        layout = json.loads((folder / _LAYOUT).read_bytes())
        return Prepared(*(array(name, *own) for name, own in zip(Prepared._fields, layout, strict=True)))
    except (OSError, ValueError):
        return None


def _prepare(scan: Scan, grid: Grid, values: Sequence[int]) -> Prepared:
    image, header = grid.resampled(scan.images)
    classes = np.zeros(0, np.uint8)
    if values:
        classes = resampling.resized_classes(scan.classes(header, values), image.shape[:3])
    scan.require_unchanged()
    locations = np.concatenate(
        [_spread(classes == index) for index in range(1, len(values))] or [np.zeros(0, np.int32)]
    )
    case = Prepared(image, classes, locations.reshape(-1, _LOCATIONS, 3))
    return case._replace(labelled=_spread(classes < len(values))) if (classes == len(values)).any() else case


def _spread(chosen: np.ndarray) -> np.ndarray:
    """Returns the places of evenly spread voxels among the `chosen`, [1000, 3], or [0, 3] if there are none."""
    voxels = np.flatnonzero(chosen)
    voxels = voxels[np.arange(_LOCATIONS if voxels.size else 0) * voxels.size // _LOCATIONS]
    return np.stack(np.unravel_index(voxels, chosen.shape), axis=1).astype(np.int32)
