"""Reads and writes NIfTI files. Every array here has its axes in RAS order: to the right, the front and the top."""

import contextlib
import dataclasses
import itertools
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from expkit.errors import UsageError
from expkit.storage import atomic

SUFFIXES = (".nii.gz", ".nii")
MOST_VOXELS = 2**31

_MILLIMETRES = {"meter": 1000.0, "micron": 0.001}
# Tools round affines differently, and store whole labels through a scale slope with small errors.
_GRID_TOLERANCE_VOXELS = 0.25
_LABEL_TOLERANCE = 0.05


def is_nifti(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def stem(name: str) -> str:
    return next((name[: -len(suffix)] for suffix in SUFFIXES if name.lower().endswith(suffix)), name)


@dataclasses.dataclass(frozen=True)
class Header:
    """Describes one file, whose voxels are read only on request.

    Attributes:
        shape: The three spatial sizes, in RAS order.
        channels: The size of the fourth axis, or 1.
        affine: Maps an index in RAS order to millimetres.
        orientation: The reordering and flips from the stored axes to RAS, as nibabel describes them.
    """

    path: Path
    shape: tuple[int, ...]
    channels: int
    affine: np.ndarray
    orientation: np.ndarray
    image: Any = dataclasses.field(repr=False)

    @classmethod
    def read(cls, path: Path) -> "Header":
        import nibabel

        with _reading(path):
            image: Any = nibabel.load(path, mmap=False)
            unit = _MILLIMETRES.get(image.header.get_xyzt_units()[0], 1.0)
        stored, extra = (*image.shape, 1, 1)[:3], [size for size in image.shape[3:] if size != 1]
        if image.get_data_dtype().kind not in "iuf" or len(extra) > 1 or not all(image.shape):
            raise UsageError(f"{path} holds {image.get_data_dtype()} {list(image.shape)}, which is no 3D or 4D scan.")
        if np.prod(image.shape, dtype=float) > MOST_VOXELS:
            raise UsageError(f"{path} has the shape {list(image.shape)}, and at most {MOST_VOXELS:,} voxels are read.")
        affine = np.diag([unit, unit, unit, 1.0]) @ image.affine
        if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
            raise UsageError(f"{path} has no usable affine, so the size of its voxels is unknown.")
        orientation = nibabel.io_orientation(affine)
        shape = tuple(int(stored[axis]) for axis in np.argsort(orientation[:, 0]))
        affine = affine @ nibabel.orientations.inv_ornt_aff(orientation, stored)
        return cls(path, shape, extra[0] if extra else 1, affine, orientation, image)

    @property
    def spacing(self) -> tuple[float, ...]:
        """The size of a voxel in millimetres, to the precision of the file's float32."""
        return tuple(float(f"{size:.6g}") for size in np.linalg.norm(self.affine[:3, :3], axis=0))

    def require_grid_of(self, other: "Header") -> None:
        """Refuses a file whose voxels lie elsewhere than the `other`'s. Its axes may be stored in another order."""
        advice = "Resample one to the other's grid."
        if self.shape != other.shape:
            shapes = [list(header.image.shape) for header in (self, other)]
            raise UsageError(f"{self.path} has the shape {shapes[0]}, and {other.path} has {shapes[1]}. {advice}")
        corners = np.array([(*corner, 1) for corner in itertools.product(*((0, size - 1) for size in self.shape))]).T
        offsets = (self.affine - other.affine) @ corners
        if np.abs(np.linalg.solve(other.affine, offsets)).max() > _GRID_TOLERANCE_VOXELS:
            raise UsageError(
                f"{self.path} lies up to {np.linalg.norm(offsets, axis=0).max():.3g} mm away from {other.path}: their "
                f"spacings, origins or orientations differ. {advice}"
            )

    def fill(self, values: np.ndarray) -> None:
        """Reads the scaled voxels into float32 `values` [*shape, channels], without a float64 copy."""
        values[...] = self._unscaled()
        values *= self.image.dataobj.slope
        values += self.image.dataobj.inter

    def _unscaled(self) -> np.ndarray:
        import nibabel

        with _reading(self.path):
            stored = self.image.dataobj.get_unscaled()
        stored = stored.reshape((*(*stored.shape, 1, 1)[:3], self.channels), order="F")
        return nibabel.apply_orientation(stored, self.orientation)


def read_headers(files: Sequence[Path], channels: int | None = None) -> list[Header]:
    """Checks that the files of one case share a grid, and that they have the model's number of `channels`."""
    headers = [Header.read(file) for file in files]
    for header in headers[1:]:
        header.require_grid_of(headers[0])
    if channels not in (None, found := sum(header.channels for header in headers)):
        raise UsageError(f"{' with '.join(map(str, files))} has {found} channel(s), and the model takes {channels}.")
    return headers


def read_image(files: Sequence[Path], channels: int | None = None) -> tuple[np.ndarray, Header, int]:
    """Returns float32 [x, y, z, channels], the first file's header, and how many NaN or infinite values became 0."""
    headers = read_headers(files, channels)
    image = np.empty((*headers[0].shape, sum(header.channels for header in headers)), np.float32)
    start = 0
    for header in headers:
        header.fill(image[..., start : start + header.channels])
        start += header.channels
    replaced = 0
    for plane in image:
        replaced += int(np.count_nonzero(broken := ~np.isfinite(plane)))
        plane[broken] = 0
    return image, headers[0], replaced


def read_mask(file: Path, image: Header) -> np.ndarray:
    """Returns the label values [x, y, z] in the smallest unsigned type, or refuses a mask that does not fit `image`."""
    header = Header.read(file)
    header.require_grid_of(image)
    if header.channels > 1:
        raise UsageError(f"{file} has {header.channels} volumes. A mask has one, with a number for each structure.")
    header.fill(values := np.empty((*header.shape, 1), np.float32))
    for plane in values:
        whole = np.rint(plane)
        if not (fits := (np.abs(plane - whole) <= _LABEL_TOLERANCE) & (whole >= 0) & (whole < 2**24)).all():
            raise UsageError(
                f"{file} holds the value {plane[~fits][0]:.6g}, and labels are whole numbers from 0. If the mask was "
                "resampled, do that again with nearest-neighbour interpolation."
            )
        plane[...] = whole
    return values[..., 0].astype(np.min_scalar_type(int(values.max())))


def write_mask(file: Path, labels: np.ndarray, image: Header, note: str) -> None:
    """Writes `labels` [x, y, z] atomically, with the stored axes, affines and units of `image`."""
    import nibabel

    undoing = nibabel.orientations.ornt_transform(nibabel.orientations.axcodes2ornt("RAS"), image.orientation)
    stored = nibabel.apply_orientation(labels, undoing).reshape(image.image.shape[:3])
    header = image.image.header.copy()
    header.extensions.clear()
    header.set_data_dtype(labels.dtype)
    header.set_intent("label")
    header["cal_min"], header["cal_max"], header["descrip"] = 0, 0, f"{_signature(stored)} {note}".encode()[:79]
    content = type(image.image)(stored, None, header).to_bytes()
    with atomic.staged(file) as draft:
        draft.write_bytes(zlib.compress(content, wbits=31) if file.suffix.lower() == ".gz" else content)


def is_prediction(file: Path) -> bool:
    """Whether `write_mask` made the file, and nobody has corrected its voxels since."""
    with contextlib.suppress(UsageError), _reading(file):
        image = Header.read(file).image
        description = bytes(image.header["descrip"])
        # The first test spares reading the voxels of a file that another program wrote.
        return description.startswith(b"expkit") and description.startswith(_signature(image.dataobj).encode())
    return False


def _signature(labels: Any) -> str:
    return f"expkit {zlib.crc32(np.ascontiguousarray(labels).data):08x}"


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    from nibabel.filebasedimages import ImageFileError
    from nibabel.spatialimages import HeaderDataError

    try:
        yield
    except FileNotFoundError:
        raise UsageError(f"{path} does not exist.") from None
    except (OSError, EOFError, ValueError, KeyError, zlib.error, ImageFileError, HeaderDataError) as error:
        raise UsageError(f"{path} is truncated, damaged or not a NIfTI file: {' '.join(str(error).split())}") from None
