"""The layouts of the Medical Segmentation Decathlon and of nnU-Net v2: imagesTr, labelsTr and dataset.json."""

import collections
import json
import logging
import re
from pathlib import Path
from typing import Any

from expkit.data.file_names import composed
from expkit.data.scans import formats
from expkit.data.scans.cases import Case, Collection, name_unread, scans_in
from expkit.data.scans.formats import stem
from expkit.data.scans.structures import Structures
from expkit.errors import UsageError

log = logging.getLogger(__name__)

IMAGES, DESCRIPTION = "imagesTr", "dataset.json"
_FOLDERS = {"train": (IMAGES, "labelsTr"), "test": ("imagesTs", "labelsTs")}
_CHANNEL = re.compile(r"(.+)_(\d{4})")


def read(root: Path, reads_labels: bool) -> Collection:
    """The folders decide which cases there are, since people add and remove files without editing dataset.json."""
    file = root / DESCRIPTION
    described = _description(file)
    channels = tuple(_numbered(described.get("channel_names", described.get("modality", {})), file).values())
    if not (images := scans_in(root / IMAGES)):
        raise UsageError(f"{root / IMAGES} holds no scans. They are read from {formats.NAMES} files.")
    masks = _by_stem(root / _FOLDERS["train"][1])
    # A Decathlon case may be named like a channel, as in liver_0007, but then its mask has that name too.
    is_numbered = has_channel_numbers(images) and not any(composed(stem(image.name)) in masks for image in images)
    cases = []
    for split, (image_folder, mask_folder) in _FOLDERS.items():
        masks = _by_stem(root / mask_folder)
        if split == "test" and not masks:
            continue
        found = group_channels(scans_in(root / image_folder), is_numbered)
        if unmasked := found.keys() - masks.keys():
            raise UsageError(f"{found[min(unmasked)][0]} has no mask in {root / mask_folder}.")
        if spare := masks.keys() - found.keys():
            raise UsageError(f"{masks[min(spare)]} has no image in {root / image_folder}.")
        cases += [Case(name, files, masks[name], split) for name, files in found.items()]
        name_unread([root / image_folder], (file for files in found.values() for file in files))
    count = sum(case.split == "train" for case in cases)
    if (declared := described.get("numTraining", count)) != count:
        log.warning("%s declares %s training cases, and %s holds %d.", file, declared, root / IMAGES, count)
    structures = None
    if reads_labels and "labels" in described:
        structures = Structures.declared(described["labels"], described.get("regions_class_order"), file)
    return Collection(root, "nnunet" if is_numbered else "decathlon", cases, channels, structures)


def has_channel_numbers(files: list[Path]) -> bool:
    return all(_CHANNEL.fullmatch(stem(file.name)) for file in files)


def group_channels(files: list[Path], is_numbered: bool) -> dict[str, tuple[Path, ...]]:
    """Returns each case's files by its name. With `is_numbered`, they are <name>_0000, <name>_0001 and so on."""
    grouped: dict[str, dict[int, Path]] = collections.defaultdict(dict)
    for file in files:
        name, channel = composed(stem(file.name)), 0
        if is_numbered:
            if not (match := _CHANNEL.fullmatch(name)):
                raise UsageError(f"{file} lacks the number of its channel, as in {name}_0000.")
            name, channel = match[1], int(match[2])
        if (other := grouped[name].setdefault(channel, file)) != file:
            raise UsageError(f"{other} and {file} are the same scan by their names. Remove one.")
    count = max((max(own) + 1 for own in grouped.values()), default=0)
    for name, own in grouped.items():
        if len(own) < count:
            absent = min(set(range(count)) - own.keys())
            raise UsageError(f"{files[0].parent} lacks {name}_{absent:04d}, a channel of the case {name!r}.")
    return {name: tuple(own[channel] for channel in range(count)) for name, own in grouped.items()}


def _by_stem(folder: Path) -> dict[str, Path]:
    found = group_channels(scans_in(folder), is_numbered=False) if folder.is_dir() else {}
    return {name: files[0] for name, files in found.items()}


def _description(file: Path) -> dict[str, Any]:
    try:
        described = json.loads(file.read_bytes()) if file.exists() else {}
    except (OSError, ValueError) as error:
        raise UsageError(f"{file} cannot be read as JSON in UTF-8: {error}") from None
    if not isinstance(described, dict):
        raise UsageError(f"{file} must hold a JSON object.")
    return described


def _numbered(table: Any, file: Path) -> dict[int, str]:
    try:
        return dict(sorted((int(number), composed(str(name)).strip()) for number, name in table.items()))
    except (AttributeError, TypeError, ValueError):
        raise UsageError(f'{file} has {json.dumps(table)} where names by number belong, as in {{"0": "CT"}}.') from None
