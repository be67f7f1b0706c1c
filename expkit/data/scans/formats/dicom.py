"""DICOM series, through SimpleITK. A series is a folder of slices, or one file that has all its frames."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from expkit.data.file_names import entries
from expkit.data.scans.formats import itk
from expkit.data.scans.formats.stored import LPS, Stored
from expkit.errors import UsageError

SUFFIXES = (".dcm", ".dicom", ".ima")

_MAGIC = slice(128, 132)
# The classes of the files that exports put beside slices: their index, radiotherapy, reports, views and segmentations.
_NO_SLICE = re.compile(rb"1\.2\.840\.10008\.(1\.3\.10|5\.1\.4\.1\.1\.(481|88|11|66|104))(?!\d)")
_SERIES, _POSITION, _ORIENTATION = "0020|000e", "0020|0032", "0020|0037"
# What lets a viewer lay a mask over its scan: the patient, the study, the modality and the frame of reference.
_INHERITED = (
    *("0010|0010", "0010|0020", "0008|0005", "0008|0020", "0008|0030", "0008|0050"),
    *("0008|0060", "0020|000d", "0020|0010", "0020|0052"),
)
_TOLERANCE = 0.1  # Of the distance between slices. Scanners round positions.


def is_series(folder: Path) -> bool:
    return any(_slices(folder))


def slices_in(folder: Path) -> list[Path]:
    return list(_slices(folder))


def read(path: Path, is_mask: bool) -> Stored:
    """Orders the slices by their positions. ITK's own reader would space an incomplete series evenly."""
    readers = [itk.opened(file, "DICOM") for file in (slices_in(path) if path.is_dir() else [path])]
    if not readers:
        raise UsageError(f"{path} holds no DICOM slices.")
    first, affine = readers[0], itk.affine_of(readers[0])
    for reader in readers[1:]:
        is_alike = reader.GetSize() == first.GetSize() and first.GetSize()[2] == 1
        is_alike &= np.allclose(itk.affine_of(reader)[:3, :2], affine[:3, :2], atol=1e-3)
        if not is_alike or _tag(reader, _SERIES) != _tag(first, _SERIES):
            raise UsageError(
                f"{first.GetFileName()} and {reader.GetFileName()} are not slices of one DICOM series. Give each "
                "series a folder of its own."
            )
    if len(readers) > 1:
        readers, affine = _stacked(readers, affine)

    def voxels() -> np.ndarray:
        # Each slice has its own slope and intercept, which ITK applies.
        return np.concatenate([itk.voxels(reader, "DICOM").astype(np.float32) for reader in readers], axis=2)

    shape = (*first.GetSize()[:2], first.GetSize()[2] * len(readers))
    tags = {key: _tag(first, key) for key in (*_INHERITED, _SERIES) if first.HasMetaDataKey(key)}
    return Stored(path, shape, first.GetNumberOfComponents(), [affine], voxels, native=tags)


def write(path: Path, labels: np.ndarray, like: Stored, note: str) -> None:
    """Makes the folder `path`, with a derived series in the study of `like` whose pixels are the labels."""
    affine = like.affines[0]
    series = _uid(like.native.get(_SERIES), note, hashlib.sha256(labels.tobytes()).hexdigest(), affine.tolist())
    steps = (LPS @ affine)[:3, :3]
    spacing = np.linalg.norm(steps, axis=0)
    # An ASCII value stays valid in any character set, and the study's UID links the mask without a name.
    tags = {key: value for key, value in like.native.items() if value.isascii()} | {
        _SERIES: series,
        _ORIENTATION: _numbers((steps / spacing).T[:2].ravel()),
        "0008|0008": "DERIVED\\SECONDARY",
        "0008|103e": note.encode("ascii", "replace").decode()[:64],
        "0018|0050": _numbers(spacing[2:]),
    }
    # Of the usual modalities, only these two have classes of single slices with a position and plain values.
    tags["0008|0060"] = "MR" if tags.get("0008|0060") == "MR" else "CT"
    writer = itk.library(like.path).ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    path.mkdir()
    for z in range(labels.shape[2]):
        placed = np.column_stack([affine[:, :3], affine @ (0, 0, z, 1)])
        image = itk.image_of(labels[:, :, z : z + 1].astype(np.uint16), placed)
        own = {_POSITION: _numbers((LPS @ placed)[:3, 3]), "0020|0013": str(z + 1), "0008|0018": _uid(series, z)}
        for key, value in (tags | own).items():
            image.SetMetaData(key, value)
        writer.SetFileName(str(path / f"{z + 1:04d}.dcm"))
        with itk.writing(path):
            writer.Execute(image)


def _slices(folder: Path) -> Iterator[Path]:
    """Scanners often name slices without a suffix, or by a UID with dots."""
    for file in entries(folder):
        is_named = file.name.lower().endswith(SUFFIXES)
        if file.is_file() and (is_named or not file.suffix[1:].isalpha()):
            with file.open("rb") as stream:
                start = stream.read(256)
            if (is_named or start[_MAGIC] == b"DICM") and not _NO_SLICE.search(start):
                yield file


def _stacked(readers: Sequence[Any], affine: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """Returns the slices in order, and their affine. With a tilted gantry, it is sheared."""
    positions = np.array([itk.affine_of(reader)[:3, 3] for reader in readers])
    order = np.argsort(positions @ affine[:3, 2], kind="stable")
    readers, positions = [readers[place] for place in order], positions[order]
    steps = np.diff(positions, axis=0)
    usual, distances = np.median(steps, axis=0), np.linalg.norm(steps, axis=1)
    errors = np.where(distances > 0, np.linalg.norm(steps - usual, axis=1), np.inf)
    if errors[at := errors.argmax()] > _TOLERANCE * np.linalg.norm(usual):
        raise UsageError(
            f"The DICOM slices {readers[at].GetFileName()} and {readers[at + 1].GetFileName()} lie "
            f"{distances[at]:.3g} mm apart, and most lie {np.linalg.norm(usual):.3g} mm apart. A slice is missing or "
            "repeated, or the folder has several volumes. Mend it, or resample it to a NIfTI file."
        )
    stacked = affine.copy()
    stacked[:3, 2], stacked[:3, 3] = steps.mean(axis=0), positions[0]
    return readers, stacked


def _tag(reader: Any, key: str) -> str:
    return reader.GetMetaData(key).strip("\0 ") if reader.HasMetaDataKey(key) else ""


def _numbers(values: np.ndarray) -> str:
    return "\\".join(f"{value:.9g}" for value in values)


def _uid(*parts: object) -> str:
    """The same mask gets the same UID. Anyone may use the root 2.25."""
    return f"2.25.{int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:16])}"
