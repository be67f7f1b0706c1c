"""NRRD and MetaImage, through SimpleITK."""

import contextlib
import locale
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from expkit.data.scans.formats.stored import LPS, Stored
from expkit.errors import RunError, UsageError, extra

SUFFIXES = (".nrrd", ".nhdr", ".mha", ".mhd")
# The formats whose voxels are in a second file, which `write` names <stem>.raw.
DETACHED = (".nhdr", ".mhd")

_HEADER_BYTES = 2**16
_DATA_FILE = re.compile(rb"^(?:data ?file:|ElementDataFile\s*=)[ \t]*(.*?)\s*$", re.MULTILINE)
_PLACE = re.compile(rb"^(space directions:|(TransformMatrix|Orientation|Rotation|Offset|Position|Origin)\s*=)", re.M)


def read(path: Path, is_mask: bool) -> Stored:
    data_files(path)
    kind = "NRRD" if path.suffix.lower() in (".nrrd", ".nhdr") else "MetaImage"
    reader = opened(path, kind)
    size, components = reader.GetSize(), reader.GetNumberOfComponents()
    if len(size) > (3 if components > 1 else 4) or not all(size):
        raise UsageError(f"{path} holds {components} value(s) for each of {list(size)}, which is no 3D or 4D scan.")
    shape = (*size, 1, 1)[:3]
    channels = size[3] if len(size) == 4 else components
    is_placed = bool(_PLACE.search(_header(path)))
    return Stored(path, shape, channels, [affine_of(reader)], lambda: voxels(reader, kind), is_placed, native=size)


def write(path: Path, labels: np.ndarray, like: Stored, note: str) -> None:
    is_flat = isinstance(like.native, tuple) and len(like.native) == 2
    image = image_of(labels[..., 0] if is_flat else labels, like.affines[0])
    image.SetMetaData("Comment", note)
    # ITK knows its suffixes only in lower case.
    lower = path.with_suffix(path.suffix.lower())
    with writing(path):
        library(path).WriteImage(image, str(lower), useCompression=lower.suffix not in DETACHED)
    lower.rename(path)


def data_files(path: Path) -> list[Path]:
    """Returns the separate file that holds the voxels of `path`, or nothing if `path` holds them itself."""
    named = _DATA_FILE.search(_header(path))
    if not named or named[1].upper() == b"LOCAL":
        return []
    if not (file := path.parent / named[1].decode(errors="surrogateescape")).is_file():
        raise UsageError(f"{path} has its voxels in {file.name!r}, which is not a file beside it.")
    return [file]


def library(path: Path) -> Any:
    return extra("SimpleITK", "scans", str(path))


def opened(path: Path, kind: str) -> Any:
    """Returns a reader that has read the header of a 'NRRD', 'MetaImage' or 'DICOM' file."""
    reader = library(path).ImageFileReader()
    reader.SetImageIO({"NRRD": "NrrdImageIO", "MetaImage": "MetaImageIO", "DICOM": "GDCMImageIO"}[kind])
    reader.SetFileName(str(path))
    with _reading(path, kind):
        reader.ReadImageInformation()
    return reader


def voxels(reader: Any, kind: str) -> np.ndarray:
    """Returns [x, y, z, channels]."""
    path, size = Path(reader.GetFileName()), reader.GetSize()
    with _reading(path, kind):
        values = library(path).GetArrayFromImage(reader.Execute())
    if values.dtype.kind not in "iuf":
        raise UsageError(f"{path} holds {values.dtype} values, and a scan has real numbers.")
    return values.T if len(size) == 4 else values.reshape(*(*size, 1, 1)[2::-1], -1).transpose(2, 1, 0, 3)


def affine_of(reader: Any) -> np.ndarray:
    count = reader.GetDimension()
    steps, affine, used = (
        np.reshape(reader.GetDirection(), (count, count)) * reader.GetSpacing(),
        np.eye(4),
        min(count, 3),
    )
    affine[:used, :used], affine[:used, 3] = steps[:used, :used], reader.GetOrigin()[:used]
    return LPS @ affine


def image_of(labels: np.ndarray, affine: np.ndarray) -> Any:
    """Returns an image of SimpleITK for [x, y] or [x, y, z] and an affine in RAS."""
    image = extra("SimpleITK", "scans", "Writing this format").GetImageFromArray(labels.T)
    steps, origin = (LPS @ affine)[: labels.ndim, : labels.ndim], (LPS @ affine)[: labels.ndim, 3]
    spacing = np.linalg.norm(steps, axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((steps / spacing).ravel().tolist())
    image.SetOrigin(origin.tolist())
    return image


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    before = locale.setlocale(locale.LC_ALL)
    try:
        yield
    except RuntimeError as error:
        raise RunError(f"{path.name} could not be written: {_reason(error)}") from None
    finally:  # The DICOM writer leaves the process in the C locale, in which Python reads and writes text as ASCII.
        locale.setlocale(locale.LC_ALL, before)


@contextlib.contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise UsageError(f"{path} is truncated, damaged or not a {kind} file: {_reason(error)}") from None


def _reason(error: RuntimeError) -> str:
    """The first lines name ITK's source files, and MetaImage adds an errno even if there was none."""
    lines = [line for line in str(error).splitlines() if line.strip() and line != "Reason: Success"]
    return re.sub(r"^.*\(0x\w+\): ", "", lines[-1])


def _header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEADER_BYTES)
