"""The formats of scans. Each module has `SUFFIXES`, `read(path, is_mask)` and `write(path, labels, like, note)`."""

from pathlib import Path
from types import ModuleType

from expkit.data.scans.formats import dicom, itk, nifti, pictures

NAMES = "NIfTI, NRRD, MetaImage, DICOM, PNG, BMP or TIFF"

_MODULES = (nifti, itk, dicom, pictures)


def suffix(name: str) -> str:
    """Returns the end of a name that says which format it has, or ''."""
    known = (own for module in _MODULES for own in module.SUFFIXES)
    return next((name[-len(own) :] for own in known if name.lower().endswith(own)), "")


def stem(name: str) -> str:
    return name.removesuffix(suffix(name))


def of(path: Path) -> ModuleType:
    """Returns the module for a scan. Only DICOM needs no suffix: its scans are folders, or files of any name."""
    return next((module for module in _MODULES if path.name.lower().endswith(module.SUFFIXES)), dicom)


def is_volume(path: Path) -> bool:
    """Whether `path` is a 3D scan and not a 2D picture. A DICOM series counts, and its single slices do not."""
    return dicom.is_series(path) if path.is_dir() else of(path) in (nifti, itk)


def is_picture(path: Path) -> bool:
    return of(path) is pictures


def is_scan(path: Path) -> bool:
    return dicom.is_series(path) if path.is_dir() else bool(suffix(path.name))


def parts(scan: Path) -> list[Path]:
    """Returns all the files that hold a scan."""
    if scan.is_dir():
        return dicom.slices_in(scan)
    return [scan, *itk.data_files(scan)] if of(scan) is itk else [scan]
