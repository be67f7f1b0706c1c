"""Reads scans and writes masks. Every array here has its axes in RAS order: to the right, the front and the top."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from expkit.data.scans import formats
from expkit.data.scans.formats.stored import Stored
from expkit.errors import UsageError

MOST_VOXELS = 2**31

# Tools round affines differently, and store whole labels through a scale slope with small errors.
_GRID_TOLERANCE_VOXELS = 0.25
_LABEL_TOLERANCE = 0.05


@dataclasses.dataclass(frozen=True)
class Header:
    """Describes one scan, whose voxels are read only on request.

    Attributes:
        shape: The three spatial sizes, in RAS order.
        affine: Maps an index in RAS order to millimetres.
        orientation: The reordering and flips from the stored axes to RAS, as nibabel describes them.
    """

    stored: Stored
    shape: tuple[int, ...]
    affine: np.ndarray
    orientation: np.ndarray

    @classmethod
    def read(cls, path: Path, is_mask: bool = False) -> "Header":
        if not path.exists():
            raise UsageError(f"{path} does not exist.")
        stored = formats.of(path).read(path, is_mask)
        if np.prod(stored.shape, dtype=float) * stored.channels > MOST_VOXELS:
            raise UsageError(f"{path} has the shape {list(stored.shape)}, and at most {MOST_VOXELS:,} voxels are read.")
        if not (affines := [own for own in stored.affines if np.isfinite(own).all() and np.linalg.det(own)]):
            raise UsageError(f"{path} has no usable affine, so the size of its voxels is unknown.")
        return cls.placed(dataclasses.replace(stored, affines=affines), affines[0])

    @classmethod
    def placed(cls, stored: Stored, affine: np.ndarray) -> "Header":
        import nibabel

        orientation = nibabel.io_orientation(affine)
        shape = tuple(int(stored.shape[axis]) for axis in np.argsort(orientation[:, 0]))
        return cls(stored, shape, affine @ nibabel.orientations.inv_ornt_aff(orientation, stored.shape), orientation)

    @property
    def spacing(self) -> tuple[float, ...]:
        """The size of a voxel in millimetres, to the precision of the file's float32."""
        return tuple(float(f"{size:.6g}") for size in np.linalg.norm(self.affine[:3, :3], axis=0))

    def on_grid_of(self, image: "Header", is_mask: bool = False) -> "Header":
        """Returns the header that reads this file voxel for voxel like `image`, or refuses one that lies elsewhere."""
        own, other = self.stored, image.stored
        is_spaced_alike = any(np.allclose(own.spacing, size, rtol=0.01) for size in (1, other.spacing))
        if own.shape == other.shape and is_spaced_alike and not (own.is_placed and other.is_placed):
            return Header.placed(own, other.affines[0])
        readings = [self]
        # Registration rewrites an sform and leaves the qform, by which the program that drew a mask may have gone.
        if is_mask and not (self._fits(image) and np.array_equal(self.orientation, image.orientation)):
            pairs = itertools.product(own.affines, other.affines)
            readings += [Header.placed(own, other.affines[0] @ np.linalg.solve(theirs, ours)) for ours, theirs in pairs]
        fitting = [reading for reading in readings if reading._fits(image)]
        if len({reading.orientation.tobytes() for reading in fitting}) > 1:
            raise UsageError(
                f"{own.path} fits {other.path} in one direction by the sform and in another by the qform. Set the code "
                "of the wrong one to 0."
            )
        if fitting:
            return fitting[0]
        advice = "Resample one to the other's grid."
        if self.shape != image.shape and own.shape != other.shape:
            shapes = [list(own.shape), list(other.shape)]
            raise UsageError(f"{own.path} has the shape {shapes[0]}, and {other.path} has {shapes[1]}. {advice}")
        if own.shape == other.shape:
            advice = (
                "If it was saved without its geometry, as with an identity affine, copy the header of the other into "
                "it. Resample it only if both headers are right."
            )
        distance = np.linalg.norm(self._offsets(image), axis=0).max()
        raise UsageError(
            f"{own.path} lies up to {distance:.3g} mm away from {other.path}: their spacings, origins or orientations "
            f"differ. {advice}"
        )

    def fill(self, values: np.ndarray) -> None:
        """Reads the scaled voxels into float32 `values` [*shape, channels], without a float64 copy."""
        import nibabel

        values[...] = nibabel.apply_orientation(self.stored.voxels(), self.orientation)
        values *= self.stored.slope
        values += self.stored.intercept

    def _offsets(self, other: "Header") -> np.ndarray:
        corners = [(*corner, 1) for corner in itertools.product(*((0, size - 1) for size in self.shape))]
        return (self.affine - other.affine) @ np.transpose(corners)

    def _fits(self, other: "Header") -> bool:
        voxels = np.abs(np.linalg.solve(other.affine, self._offsets(other))).max()
        return self.shape == other.shape and voxels <= _GRID_TOLERANCE_VOXELS


def read_headers(files: Sequence[Path], channels: int | None = None) -> list[Header]:
    """Checks that the files of one case share a grid, and that they have the model's number of `channels`."""
    first = Header.read(files[0])
    headers = [first, *(Header.read(file).on_grid_of(first) for file in files[1:])]
    if channels not in (None, found := sum(header.stored.channels for header in headers)):
        raise UsageError(f"{' with '.join(map(str, files))} has {found} channel(s), and the model takes {channels}.")
    return headers


def read_image(files: Sequence[Path], channels: int | None = None) -> tuple[np.ndarray, Header, int]:
    """Returns float32 [x, y, z, channels], the first file's header, and how many NaN or infinite values became 0."""
    headers = read_headers(files, channels)
    image = np.empty((*headers[0].shape, sum(header.stored.channels for header in headers)), np.float32)
    start = 0
    for header in headers:
        header.fill(image[..., start : start + header.stored.channels])
        start += header.stored.channels
    replaced = 0
    for plane in image:
        replaced += int(np.count_nonzero(broken := ~np.isfinite(plane)))
        plane[broken] = 0
    if replaced == image.size:
        raise UsageError(f"{files[0]} holds only NaN or infinity.")
    return image, headers[0], replaced


def read_mask(file: Path, image: Header) -> np.ndarray:
    """Returns the label values [x, y, z] in the smallest unsigned type, or refuses a mask that does not fit `image`."""
    header = Header.read(file, is_mask=True).on_grid_of(image, is_mask=True)
    if header.stored.channels > 1:
        raise UsageError(
            f"{file} has {header.stored.channels} volumes. A mask has one, with a number for each structure."
        )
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


def write_mask(path: Path, labels: np.ndarray, image: Header, note: str) -> None:
    """Writes `labels` [x, y, z] with the stored axes and the geometry of `image`, in the format that `path` names."""
    import nibabel

    undoing = nibabel.orientations.ornt_transform(nibabel.orientations.axcodes2ornt("RAS"), image.orientation)
    formats.of(path).write(path, nibabel.apply_orientation(labels, undoing), image.stored, note)
