"""The layout of PrognosAIs: a folder for each subject, with a file for each channel and perhaps a mask."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from expkit.data.file_names import composed, entries
from expkit.data.scans import formats
from expkit.data.scans.cases import Case, Collection, choose_mask, is_mask, name_unread, scans_in
from expkit.data.scans.formats import dicom, nifti, stem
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
    for folder in filter(Path.is_dir, entries(root)):
        split = SPLIT_NAMES.get(folder.name.casefold())
        if split and not any(file.is_file() and formats.is_volume(file) for file in entries(folder)):
            found += [(inner, split) for inner in entries(folder) if inner.is_dir()]
        else:
            found.append((folder, "train"))
    with_volumes = [own for own in found if any(map(formats.is_volume, entries(own[0]))) or series_in(own[0])]
    return with_volumes or [own for own in found if scans_in(own[0])]


def read(root: Path, roles: Roles) -> Collection:
    cases, expected, folders = [], None, folders_in(root)
    for folder, split in folders:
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
            f"{root} has neither imagesTr nor a folder of {formats.NAMES} files for each subject."
            + (f" Did you mean {nested[0]}?" if nested else " Other layouts need a table of paths.")
        )
    # Scans that `roles` has passed over were left out on purpose.
    scans = [scan for folder, _ in folders for scan in _scans_by_role(folder, roles).values()]
    name_unread(dict.fromkeys(place for folder, _ in folders for place in (root, folder.parent, folder)), scans)
    return Collection(root, "subjects", cases, expected[0])


def case_in(folder: Path, roles: Roles) -> tuple[Case, tuple[str, ...]]:
    """Returns one subject's case, and the names of its channels."""
    files = _scans_by_role(folder, roles)
    channels, mask = roles.among(list(files), folder)
    images = tuple(files[name] for name in channels)
    return Case(composed(folder.absolute().name), images, files[mask] if mask else None), channels


def _scans_by_role(folder: Path, roles: Roles) -> dict[str, Path]:
    """A scan's role is its name without the subject's, so P01/P01_flair.nii.gz is 'flair'."""
    series, subject = series_in(folder), composed(folder.absolute().name)
    files = [file for file in scans_in(folder) if file.is_file() and not (series and formats.is_picture(file))]
    # DICOM beside an image in another format is what that was converted from, unless it is asked for.
    if not roles.channels and any(not is_mask(stem(file.name)) for file in files[bool(roles.mask) :]):
        series = []
    found: dict[str, Path] = {}
    for scan in sorted([*files, *series], key=lambda scan: formats.of(scan) is not nifti):
        name = composed(stem(scan.absolute().name))
        shorter = name.removeprefix(subject) if name.startswith(subject) else name.removesuffix(subject)
        is_apart = shorter != shorter.strip("_-. ") or not shorter
        role = (shorter.strip("_-. ") or "image") if is_apart else name
        if series == [scan] and role[0].isdigit():  # A UID or a series number, which differs between subjects.
            role = "image"
        other = found.setdefault(role, scan)
        if other != scan and (formats.of(other) is not nifti or formats.of(scan) is nifti):
            raise UsageError(f"{other} and {scan} are the same scan by their names. Remove one.")
    return found


def series_in(folder: Path, depth: int = 3) -> list[Path]:
    """Archives put a subject's DICOM series into a folder for each study."""
    inner = filter(Path.is_dir, entries(folder)) if depth else ()
    return [folder] * dicom.is_series(folder) + [series for own in inner for series in series_in(own, depth - 1)]
