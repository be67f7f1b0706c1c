"""The spacing and the intensity scale in which a model sees every scan."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from expkit.data.scans import nifti, resampling
from expkit.errors import UsageError

Normalization = Literal["ct", "mri", "none"]


@dataclasses.dataclass(frozen=True)
class Grid:
    """How scans are preprocessed.

    Attributes:
        spacing: The size of a voxel in millimetres, in RAS order.
        normalization: For each channel. 'mri' standardises each scan by its own non-zero voxels. 'ct' clips and
            standardises all scans alike, by the training split's `intensities`.
    """

    spacing: Sequence[float]
    normalization: Sequence[Normalization]
    intensities: Sequence[Mapping[str, float]]

    @classmethod
    def choose(
        cls,
        scans: Mapping[str, Any],
        spacing: Sequence[float] | None,
        normalization: Normalization | Sequence[Normalization] | None,
        component: str,
    ) -> "Grid":
        """Takes what is None from `scans`, the training split's `DataInfo.facts['scans']`."""
        kinds: list[Normalization] = ["ct" if channel["is_ct"] else "mri" for channel in scans["intensities"]]
        if normalization is not None:
            kinds = [normalization] * len(kinds) if isinstance(normalization, str) else list(normalization)
        if len(kinds) != len(scans["channels"]):
            raise UsageError(f"{component}.normalization needs one entry for each of {', '.join(scans['channels'])}.")
        require_three(spacing, f"{component}.spacing")
        return cls(list(spacing or scans["spacing"]), kinds, scans["intensities"])

    def shape_of(self, header: nifti.Header) -> tuple[int, ...]:
        sizes = np.array(header.shape) * header.spacing / self.spacing
        if sizes.prod() > nifti.MOST_VOXELS:
            raise UsageError(
                f"{header.path} has voxels of {list(header.spacing)} mm. At the model's {list(self.spacing)} mm it "
                f"would have more than {nifti.MOST_VOXELS:,}. Are the units in its header right?"
            )
        return tuple(max(1, round(size)) for size in sizes)

    def resampled(self, files: Sequence[Path]) -> tuple[np.ndarray, nifti.Header]:
        """Returns float32 [x, y, z, channels], after all that does not depend on the training split's intensities."""
        image, header, _ = nifti.read_image(files, len(self.normalization))
        for place, kind in enumerate(self.normalization):
            if kind == "mri":
                _standardize(image[..., place])
        return resampling.resized_image(image, self.shape_of(header)), header

    def finished(self, part: np.ndarray) -> np.ndarray:
        """Returns a normalised copy of any part of what `resampled` gives."""
        part = np.array(part)
        for place, (kind, known) in enumerate(zip(self.normalization, self.intensities, strict=True)):
            if kind == "ct":
                clipped = part[..., place].clip(known["low"], known["high"])
                part[..., place] = (clipped - known["mean"]) / known["deviation"]
        return part

    def box(self, image: np.ndarray, corner: Sequence[int], shape: Sequence[int]) -> np.ndarray:
        """Returns a finished box of a resampled image, with zeros where it reaches outside."""
        inside, margins = overlap(image.shape, corner, shape)
        return np.pad(self.finished(image[inside]), [*margins, (0, 0)])


def overlap(
    volume: Sequence[int], corner: Sequence[int], shape: Sequence[int]
) -> tuple[tuple[slice, ...], list[tuple[int, int]]]:
    """Returns the part of a volume that a box covers, and the padding that makes it the box. They must intersect."""
    axes = list(zip(volume[:3], corner, shape, strict=True))
    inside = tuple(slice(max(0, start), min(side, start + size)) for side, start, size in axes)
    return inside, [(max(0, -start), max(0, start + size - side)) for side, start, size in axes]


def require_three(values: Sequence[float] | None, setting: str) -> None:
    if values is not None and len(values) != 3:
        raise UsageError(f"{setting} needs three numbers: left to right, back to front, and bottom to top.")


def _standardize(channel: np.ndarray) -> None:
    """Zeros do not count, since they are padding or what skull stripping has removed."""
    count = sum(np.count_nonzero(plane) for plane in channel) or 1
    mean = float(channel.sum(dtype=np.float64)) / count
    variance = sum(np.square(plane[plane != 0] - mean, dtype=np.float64).sum() for plane in channel) / count
    channel -= mean
    channel /= float(np.sqrt(variance)) or 1.0
