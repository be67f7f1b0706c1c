"""The cases of a data set, whatever its layout."""

import dataclasses
import itertools
import logging
import os
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path

from expkit.data.file_names import entries
from expkit.data.scans import formats
from expkit.data.scans.structures import Structures
from expkit.errors import UsageError, abridged

log = logging.getLogger(__name__)

_NOTES = (".json", ".txt", ".md", ".csv", ".tsv", ".xlsx", ".parquet", ".pdf", ".bval", ".bvec", ".raw", ".zraw")
_MASK_WORDS = {"mask", "masks", "seg", "segmentation", "label", "labels", "truth", "gt"}


@dataclasses.dataclass(frozen=True)
class Case:
    """One examination.

    Attributes:
        images: The scans whose volumes are its channels, in order.
        split: 'train', 'validation' or 'test'.
        group: What must stay within one split, such as its patient. Empty if that is the case itself.
        row: Its row in the label table.
    """

    name: str
    images: tuple[Path, ...]
    mask: Path | None = None
    split: str = "train"
    group: str = ""
    row: int | None = None


@dataclasses.dataclass(frozen=True)
class Collection:
    """The cases under `root`.

    Attributes:
        layout: 'decathlon', 'nnunet', 'subjects' or 'table'.
        channels: The name of each channel for the first two layouts, and of each file of a case for the others.
        table_fault: Why a table beside masks was not read, for a task that needs its labels.
        structures: What the values in masks mean, where the data set declares that.
    """

    root: Path
    layout: str
    cases: list[Case]
    channels: tuple[str, ...]
    structures: Structures | None = None
    table_fault: str = ""

    def __post_init__(self) -> None:
        seen: dict[str, Case] = {}
        for case in self.cases:
            if (other := seen.setdefault(case.name, case)) is not case:
                raise UsageError(f"Two cases are named {case.name!r}: {other.images[0]} and {case.images[0]}.")


def scans_in(folder: Path) -> list[Path]:
    """Returns the volumes and DICOM series in `folder`, or else its pictures. Pictures beside volumes are previews."""
    found = entries(folder)
    return list(filter(formats.is_volume, found)) or list(filter(formats.is_picture, found))


def columns_of_scans(columns: Mapping[str, Sequence[str]], folder: Path, naming: Container[str | None]) -> list[str]:
    """Returns the headings of the columns of paths. Columns in `naming` hold names, even if they match folders."""
    volumes: list[str] = []
    pictures: list[str] = []
    for heading, cells in columns.items():
        paths = [folder / cell.replace("\\", "/") for cell in cells if cell.strip("./")]
        # `os.path.isdir` accepts a cell that is too long for a path, and `Path.is_dir` does not.
        folders = filter(os.path.isdir, paths) if heading not in naming else ()
        scans = itertools.chain((path for path in paths if formats.suffix(path.name)), filter(formats.is_scan, folders))
        if scan := next(scans, None):
            (pictures if formats.is_picture(scan) else volumes).append(heading)
    return volumes or pictures


def name_unread(folders: Iterable[Path], scans: Iterable[Path]) -> None:
    """Warns of the files and folders in `folders` that are no part of `scans`, and might have been meant as such."""
    scans = set(scans)
    used = {*scans, *(parent for scan in scans for parent in scan.parents)}
    found = [entry for folder in folders if folder not in scans for entry in entries(folder) if entry not in used]
    if unread := [entry for entry in found if not entry.name.lower().endswith((*_NOTES, ".raw.gz"))]:
        log.warning(
            "Leaving out %d file(s) or folder(s): %s. Scans are read from %s files, and pictures only without volumes.",
            *(len(unread), abridged(list(map(str, unread))), formats.NAMES),
        )


def words(name: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+", name.casefold()))


def is_mask(name: str) -> bool:
    return bool(words(name) & _MASK_WORDS) or "mask" in name.casefold()


def choose_mask(names: Iterable[str], where: object) -> str | None:
    """Returns the one of these names of files or columns that says it is a mask."""
    found = list(filter(is_mask, names))
    if len(found) > 1:
        raise UsageError(
            f"{where} has the masks {found[0]!r} and {found[1]!r}. Name the one to learn in dataset.nifti.mask."
        )
    return found[0] if found else None
