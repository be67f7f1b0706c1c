"""The cases of a data set, whatever its layout."""

import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path

from expkit.data.file_names import entries
from expkit.data.scans.nifti import is_nifti
from expkit.errors import UsageError

_MASK_WORDS = {"mask", "masks", "seg", "segmentation", "label", "labels", "truth", "gt"}


@dataclasses.dataclass(frozen=True)
class Case:
    """One examination.

    Attributes:
        images: The files whose volumes are its channels, in order.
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
        structures: The name of each label value but 0, where the data set declares them.
    """

    root: Path
    layout: str
    cases: list[Case]
    channels: tuple[str, ...]
    structures: dict[int, str] | None = None

    def __post_init__(self) -> None:
        seen: dict[str, Case] = {}
        for case in self.cases:
            if (other := seen.setdefault(case.name, case)) is not case:
                raise UsageError(f"Two cases are named {case.name!r}: {other.images[0]} and {case.images[0]}.")


def scans_in(folder: Path) -> list[Path]:
    return [entry for entry in entries(folder) if is_nifti(entry.name) and not entry.is_dir()]


def words(name: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+", name.casefold()))


def choose_mask(names: Iterable[str], where: object) -> str | None:
    """Returns the one of these names of files or columns that says it is a mask."""
    found = [name for name in names if words(name) & _MASK_WORDS or "mask" in name.casefold()]
    if len(found) > 1:
        raise UsageError(
            f"{where} has the masks {found[0]!r} and {found[1]!r}. Name the one to learn in dataset.nifti.mask."
        )
    return found[0] if found else None
