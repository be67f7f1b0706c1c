"""The layout of PrognosAIs: a folder for each subject, with a file for each channel and perhaps a mask."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from expkit.data.file_names import composed, entries
from expkit.data.scans.cases import Case, Collection, choose_mask, scans_in
from expkit.data.scans.nifti import stem
from expkit.data.splits import SPLIT_NAMES
from expkit.errors import UsageError, suggest


@dataclasses.dataclass(frozen=True)
class Roles:
    """Which files of a subject, or columns of a table, are the channels and the mask. None infers it."""

    channels: Sequence[str] | None = None
    mask: str | None = None

    def among(self, names: Sequence[str], where: object) -> tuple[tuple[str, ...], str | None]:
        """Returns the channels and the mask, as `names` spells them."""
        spelled = {name.casefold(): name for name in names}

        def find(name: str) -> str:
            if (found := spelled.get(composed(name).casefold())) is None:
                raise UsageError(f"{where} has no scan {name!r}.{suggest(name, names)} It has: {', '.join(names)}.")
            return found

        channels = [find(name) for name in self.channels or ()]
        if self.mask is None:
            mask = choose_mask([name for name in names if name not in channels], where)
        else:
            mask = find(self.mask) if self.mask else None
        if mask in channels:
            raise UsageError(f"dataset.nifti.channels has {mask!r}, which is the mask to learn.")
        if not (channels := channels or sorted((name for name in names if name != mask), key=str.casefold)):
            raise UsageError(f"{where} has a mask and no image. If {mask!r} is one, set dataset.nifti.channels.")
        return tuple(channels), mask


def folders_in(root: Path) -> list[tuple[Path, str]]:
    """Returns each subject's folder and split. Subjects lie in `root`, or in its folders train, validation and test."""
    found = []
    for folder in (entry for entry in entries(root) if entry.is_dir()):
        if scans_in(folder):
            found.append((folder, "train"))
        elif split := SPLIT_NAMES.get(folder.name.casefold()):
            found += [(inner, split) for inner in entries(folder) if inner.is_dir() and scans_in(inner)]
    return found


def read(root: Path, roles: Roles) -> Collection:
    cases, expected = [], None
    for folder, split in folders_in(root):
        case, channels = case_in(folder, roles)
        expected = expected or (channels, folder)
        if [name.casefold() for name in channels] != [name.casefold() for name in expected[0]]:
            raise UsageError(
                f"{folder} has the scans {', '.join(channels)}, and {expected[1]} has {', '.join(expected[0])}. Name "
                "them alike, or list those that all subjects have in dataset.nifti.channels."
            )
        cases.append(dataclasses.replace(case, split=split))
    if not expected:
        nested = [entry for entry in entries(root) if (entry / "imagesTr").is_dir()]
        raise UsageError(
            f"{root} has neither imagesTr nor a folder of NIfTI files for each subject."
            + (f" Did you mean {nested[0]}?" if nested else " Other layouts need a table of paths.")
        )
    return Collection(root, "subjects", cases, expected[0])


def case_in(folder: Path, roles: Roles) -> tuple[Case, tuple[str, ...]]:
    """Returns one subject's case, and the names of its channels."""
    files = _files_by_role(folder)
    channels, mask = roles.among(list(files), folder)
    images = tuple(files[name] for name in channels)
    return Case(composed(folder.absolute().name), images, files[mask] if mask else None), channels


def _files_by_role(folder: Path) -> dict[str, Path]:
    """A file's role is its name without the subject's, so P01/P01_flair.nii.gz is 'flair'."""
    found: dict[str, Path] = {}
    for file in scans_in(folder):
        name, subject = composed(stem(file.name)), composed(folder.absolute().name)
        shorter = name.removeprefix(subject) if name.startswith(subject) else name.removesuffix(subject)
        is_apart = shorter != shorter.strip("_-. ") or not shorter
        role = (shorter.strip("_-. ") or "image") if is_apart else name
        if (other := found.setdefault(role, file)) != file:
            raise UsageError(f"{other} and {file} are the same scan by their names. Remove one.")
    return found
