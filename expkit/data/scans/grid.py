"""The spacing and the intensity scale in which a model sees every scan."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from expkit.data.scans import resampling, volumes
from expkit.errors import UsageError

Normalization = Literal["ct", "mri", "zscore", "rescale_to_0_1", "rgb_to_0_1", "none"]

# In nnU-Net, these names of channels are instructions.
_BY_NAME: dict[str, Normalization] = {
    "nonorm": "none",
    "zscore": "zscore",
    "rescale_to_0_1": "rescale_to_0_1",
    "rgb_to_0_1": "rgb_to_0_1",
}


@dataclasses.dataclass(frozen=True)
class Grid:
    """How scans are preprocessed.

    Attributes:
        spacing: The size of a voxel in millimetres, in RAS order.
        normalization: For each channel. 'mri' standardises each scan by its own non-zero voxels, and 'zscore' by all.
            'ct' clips and standardises all scans alike, by the training split's `intensities`. 'rescale_to_0_1' maps
            each scan's own range to that, and 'rgb_to_0_1' divides by 255.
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
        """Plans the settings that are None from `scans`, the training split's `DataInfo.facts['scans']`."""
        kinds: list[Normalization] = [
            _BY_NAME.get(name.casefold(), "ct" if channel["is_ct"] else "mri")
            for name, channel in zip(scans["channels"], scans["intensities"], strict=True)
        ]
        if scans.get("is_mostly_zero"):  # nnU-Net then leaves the zeros out too.
            kinds = ["mri" if kind == "zscore" else kind for kind in kinds]
        if normalization is not None:
            kinds = [normalization] * len(kinds) if isinstance(normalization, str) else list(normalization)
        if len(kinds) != len(scans["channels"]):
            raise UsageError(f"{component}.normalization needs one entry for each of {', '.join(scans['channels'])}.")
        require_three(spacing, f"{component}.spacing")
        return cls(list(spacing or scans["spacing"]), kinds, scans["intensities"])

    def shape_of(self, header: volumes.Header) -> tuple[int, ...]:
        sizes = np.array(header.shape) * header.spacing / self.spacing
        if sizes.prod() > volumes.MOST_VOXELS:
            raise UsageError(
                f"{header.stored.path} has voxels of {list(header.spacing)} mm. At the model's {list(self.spacing)} "
                f"mm it would have more than {volumes.MOST_VOXELS:,}. Are the units in its header right?"
            )
        return tuple(max(1, round(size)) for size in sizes)

    def resampled(self, files: Sequence[Path]) -> tuple[np.ndarray, volumes.Header]:
        """Returns float32 [x, y, z, channels], resampled and normalised. CT channels are normalised by `finished`."""
        image, header, _ = volumes.read_image(files, len(self.normalization))
        for place, kind in enumerate(self.normalization):
            channel = image[..., place]
            if kind in ("mri", "zscore"):
                _standardize(channel, counts_zeros=kind == "zscore")
            elif kind == "rescale_to_0_1":
                channel -= channel.min()
                channel /= channel.max() or 1.0
            elif kind == "rgb_to_0_1":
                if channel.min() < 0 or channel.max() > 255:
                    raise UsageError(f"{files[0]} has values outside 0 to 255, so 'rgb_to_0_1' does not suit it.")
                channel /= 255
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


def _standardize(channel: np.ndarray, counts_zeros: bool) -> None:
    """Zeros are often padding, or what skull stripping has removed."""
    count = channel.size if counts_zeros else sum(np.count_nonzero(plane) for plane in channel) or 1
    mean = float(channel.sum(dtype=np.float64)) / count
    counted = (plane if counts_zeros else plane[plane != 0] for plane in channel)
    variance = sum(np.square(values - mean, dtype=np.float64).sum() for values in counted) / count
    channel -= mean
    channel /= float(np.sqrt(variance)) or 1.0
