"""NIfTI-1 and NIfTI-2, through nibabel."""

import contextlib
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from expkit.data.scans.formats.stored import Stored
from expkit.errors import UsageError

SUFFIXES = (".nii.gz", ".nii")

_MILLIMETRES = {"meter": 1000.0, "micron": 0.001}


def read(path: Path, is_mask: bool) -> Stored:
    import nibabel

    with _reading(path):
        image: Any = nibabel.load(path, mmap=False)
        unit = _MILLIMETRES.get(image.header.get_xyzt_units()[0], 1.0)
        forms = [image.header.get_sform(coded=True)[0]]
        with contextlib.suppress(ValueError):  # A damaged qform does not matter beside an sform.
            forms.append(image.header.get_qform(coded=True)[0])
    shape, extra = (*image.shape, 1, 1)[:3], [size for size in image.shape[3:] if size != 1]
    if image.get_data_dtype().kind not in "iuf" or len(extra) > 1 or not all(image.shape):
        raise UsageError(f"{path} holds {image.get_data_dtype()} {list(image.shape)}, which is no 3D or 4D scan.")
    channels, forms = extra[0] if extra else 1, [form for form in forms if form is not None]
    # Without either form, the standard only scales the indices. nibabel's own affine would also mirror them.
    unplaced = np.diag([*(*image.header.get_zooms(), 1, 1)[:3], 1.0])
    affines = [np.diag([unit, unit, unit, 1.0]) @ form for form in forms or [unplaced]]

    def voxels() -> np.ndarray:
        with _reading(path):
            return image.dataobj.get_unscaled().reshape((*shape, channels), order="F")

    return Stored(path, shape, channels, affines, voxels, bool(forms), image.dataobj.slope, image.dataobj.inter, image)


def write(path: Path, labels: np.ndarray, like: Stored, note: str) -> None:
    """The mask of a NIfTI scan gets the scan's qform, sform and units."""
    import nibabel

    source: Any = like.native
    if not isinstance(source, nibabel.Nifti1Image):
        source = nibabel.Nifti1Image(labels, like.affines[0])
        source.header.set_xyzt_units("mm")
    header = source.header.copy()
    header.extensions.clear()
    header.set_data_dtype(labels.dtype)
    header.set_intent("label")
    header["cal_min"], header["cal_max"], header["descrip"] = 0, 0, note.encode()[:79]
    content = type(source)(labels.reshape(source.shape[:3]), None, header).to_bytes()
    path.write_bytes(zlib.compress(content, wbits=31) if path.suffix.lower() == ".gz" else content)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    from nibabel.filebasedimages import ImageFileError
    from nibabel.spatialimages import HeaderDataError

    try:
        yield
    except (OSError, EOFError, ValueError, KeyError, zlib.error, ImageFileError, HeaderDataError) as error:
        raise UsageError(f"{path} is truncated, damaged or not a NIfTI file: {' '.join(str(error).split())}") from None
