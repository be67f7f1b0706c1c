"""Recognises the layout of a data set of scans, or of the scans to predict."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from expkit.data.file_names import entries
from expkit.data.scans import challenges, formats, subjects, survey, tables, volumes
from expkit.data.scans.cases import Case, Collection, is_mask, name_unread, scans_in
from expkit.data.scans.formats import dicom, stem
from expkit.data.scans.subjects import Roles
from expkit.data.tabular import sheet
from expkit.data.tabular.sheet import Sheet
from expkit.errors import UsageError

log = logging.getLogger(__name__)


def find(
    path: Path,
    roles: Roles,
    label_table: Path | None,
    seeks_table: bool,
    reads_structures: bool,
    encoding: str | None = None,
) -> tuple[Collection, Sheet | None]:
    """Returns the cases at `path`, and the table that their rows refer to.

    Args:
        seeks_table: Whether to look for a label table beside the subjects.
        reads_structures: Whether to take the structures from dataset.json.
    """
    if not path.exists():
        raise UsageError(f"dataset.nifti.path: {path} does not exist.")
    table = None
    if not path.is_dir():
        collection = tables.of_paths(table := tables.read(path, encoding), roles)
    elif (path / challenges.IMAGES).is_dir():
        if roles != Roles():
            raise UsageError(f"dataset.nifti.channels and .mask have no effect on {path}, which has imagesTr.")
        collection = challenges.read(path, reads_structures)
    else:
        collection = subjects.read(path, roles)
        if seeks_table and not label_table:
            return _with_found_table(collection, encoding)
    if label_table:
        collection = tables.joined(collection, table := tables.read(label_table, encoding))
    return collection, table


def without_labels(collection: Collection, fault: UsageError) -> Collection:
    """Raises a table's `fault` unless all cases have masks. Then it is kept for a task that needs the labels."""
    if not all(case.mask for case in collection.cases):
        raise fault
    log.info("Only masks are read, and no labels from a table: %s", fault)
    return dataclasses.replace(collection, table_fault=str(fault))


def to_predict(path: Path, scans: Mapping[str, Any], encoding: str | None = None) -> list[Case]:
    """Returns the checked cases in a scan, a table, or a folder. `scans` describes the training data."""
    cases = [dataclasses.replace(case, mask=None) for case in _cases_at(path, scans, encoding)]
    for case in cases:
        if formats.is_picture(case.images[0]) != scans.get("are_pictures", False):
            kind = "2D pictures" if scans.get("are_pictures") else "scans with a spacing, and not on pictures"
            raise UsageError(f"{case.images[0]} does not suit the model, which was trained on {kind}.")
        volumes.read_headers(case.images, len(scans["channels"]))
    survey.measure_all(cases)
    return cases


def _cases_at(path: Path, scans: Mapping[str, Any], encoding: str | None) -> list[Case]:
    named = scans["files"] if scans["layout"] in ("subjects", "table") else None
    if formats.is_scan(path) and not (path.is_dir() and any(map(formats.is_volume, entries(path)))):
        return [Case(stem(path.absolute().name), (path,))]
    # Channels are found by name, since their alphabetical order need not be the model's.
    wanted = named or (scans["channels"] if len(scans["channels"]) > 1 else None)
    roles = Roles(wanted, "" if wanted else None)
    if not path.is_dir():
        table = tables.read(path, encoding)
        is_lone = len(tables.file_columns(table)) == 1 and len(named or ()) < 2
        return tables.of_paths(table, Roles(None, "") if is_lone else roles).cases
    files = scans_in(path)
    masks = [file for file in files if is_mask(stem(file.name))]
    if dicom.is_series(path) or (masks and subjects.series_in(path) and all(f.is_dir() or f in masks for f in files)):
        return [subjects.case_in(path, roles)[0]]
    # Slices may lie in a subject's own folder, beside its other files.
    has_subjects = all(file.is_dir() and scans_in(file) for file in files) or all(map(formats.is_picture, files))
    if has_subjects and subjects.folders_in(path) and not (files and scans.get("are_pictures")):
        return subjects.read(path, roles).cases
    if not files:
        inner = [entry for entry in entries(path) if entry.is_dir()]
        raise UsageError(f"{path} holds no {formats.NAMES} files." + (f" Did you mean {inner[0]}?" if inner else ""))
    if len(named or ()) > 1 and not challenges.has_channel_numbers(files):
        return [subjects.case_in(path, roles)[0]]
    name_unread([path], files)
    may_be_numbered = scans["layout"] == "nnunet" or len(named or ()) > 1
    is_numbered = challenges.has_channel_numbers(files) and may_be_numbered
    if len(scans["channels"]) == 1:
        is_numbered &= all(stem(file.name).endswith("_0000") for file in files)
    return [Case(name, own) for name, own in challenges.group_channels(files, is_numbered).items()]


def _with_found_table(collection: Collection, encoding: str | None) -> tuple[Collection, Sheet | None]:
    root = collection.root
    found = [entry for entry in entries(root) if entry.suffix.lower() in sheet.SUFFIXES]
    named = [entry for entry in found if "label" in entry.stem.casefold()]
    found = named or [entry for entry in found if entry.suffix.lower() != ".txt"]
    try:
        if len(found) > 1:
            raise UsageError(
                f"{root} has {found[0].name} and {found[1].name}. Choose one with dataset.nifti.label_table."
            )
        table = tables.read(found[0], encoding) if found else None
        return (tables.joined(collection, table) if table else collection), table
    except UsageError as fault:
        if any(map(_divides, found)):
            raise UsageError(f"{fault} To do without its groups or splits, set dataset.nifti.labels = [].") from None
        return without_labels(collection, fault), None


def _divides(file: Path) -> bool:
    with contextlib.suppress(UsageError):
        return tables.divides(tables.read(file, "cp437"))  # Any code page shows the headings that matter.
    return False
