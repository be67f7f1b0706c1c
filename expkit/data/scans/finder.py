"""Recognises the layout of a data set of scans, or of the scans to predict."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from expkit.data.file_names import entries
from expkit.data.scans import challenges, subjects, tables
from expkit.data.scans.cases import Case, Collection, scans_in
from expkit.data.scans.nifti import is_nifti, stem
from expkit.data.scans.subjects import Roles
from expkit.data.tabular import sheet
from expkit.data.tabular.sheet import Sheet
from expkit.errors import UsageError


def find(path: Path, roles: Roles, label_table: Path | None) -> tuple[Collection, Sheet | None]:
    """Returns the cases at `path`, and the table that their rows refer to."""
    if not path.exists():
        raise UsageError(f"dataset.nifti.path: {path} does not exist.")
    table = None
    if not path.is_dir():
        collection = tables.of_paths(table := tables.read(path), roles)
    elif (path / challenges.IMAGES).is_dir():
        if roles != Roles():
            raise UsageError(f"dataset.nifti.channels and .mask have no effect on {path}, which has imagesTr.")
        collection = challenges.read(path)
    else:
        collection = subjects.read(path, roles)
        label_table = label_table or _label_table(path)
    if label_table:
        collection = tables.joined(collection, table := tables.read(label_table))
    return collection, table


def to_predict(path: Path, scans: Mapping[str, Any]) -> list[Case]:
    """Returns the cases in a file, a table, a folder of files or of subjects. `scans` describes the training data."""
    named = scans["files"] if scans["layout"] in ("subjects", "table") else None
    if is_nifti(path.name) and not path.is_dir():
        return [Case(stem(path.name), (path,))]
    # Channels are found by name, since their alphabetical order need not be the model's.
    wanted = named or (scans["channels"] if len(scans["channels"]) > 1 else None)
    roles = Roles(wanted, "" if wanted else None)
    if not path.is_dir():
        table = tables.read(path)
        is_lone = len(tables.file_columns(table)) == 1 and len(named or ()) < 2
        return tables.of_paths(table, Roles(None, "") if is_lone else roles).cases
    files = scans_in(path)
    if not files and subjects.folders_in(path):
        return subjects.read(path, roles).cases
    if not files:
        inner = [entry for entry in entries(path) if entry.is_dir()]
        raise UsageError(f"{path} holds no .nii or .nii.gz files." + (f" Did you mean {inner[0]}?" if inner else ""))
    if len(named or ()) > 1 and not challenges.has_channel_numbers(files):
        return [subjects.case_in(path, roles)[0]]
    may_be_numbered = scans["layout"] == "nnunet" or len(named or ()) > 1
    is_numbered = challenges.has_channel_numbers(files) and may_be_numbered
    if len(scans["channels"]) == 1:
        is_numbered &= all(stem(file.name).endswith("_0000") for file in files)
    return [Case(name, own) for name, own in challenges.group_channels(files, is_numbered).items()]


def _label_table(root: Path) -> Path | None:
    found = [entry for entry in entries(root) if entry.suffix.lower() in sheet.SUFFIXES]
    named = [entry for entry in found if "label" in entry.stem.casefold()]
    found = named or [entry for entry in found if entry.suffix.lower() != ".txt"]
    if len(found) > 1:
        raise UsageError(f"{root} has {found[0].name} and {found[1].name}. Choose one with dataset.nifti.label_table.")
    return found[0] if found else None
