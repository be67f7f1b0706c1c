"""Chooses how to preprocess, cut and segment a data set, from the facts of its training split."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from expkit.data.scans.grid import Grid, require_three
from expkit.errors import UsageError

_SMALLEST_MAP = 4
_MOST_LEVELS = 6


@dataclasses.dataclass(frozen=True)
class Plan:
    """The grid, the patch and the network's levels for a data set. All sizes are in RAS order.

    Attributes:
        strides: By how much each level of the network shrinks the one before it. The first is [1, 1, 1].
        kernels: The size of each level's convolutions.
    """

    grid: Grid
    patch_size: Sequence[int]
    strides: Sequence[Sequence[int]]
    kernels: Sequence[Sequence[int]]

    @classmethod
    def choose(
        cls, scans: Mapping[str, Any], grid: Grid, patch_size: Sequence[int] | None, most_voxels: int, depth: int | None
    ) -> "Plan":
        """The patch is the median scan, shortened along its longest side in millimetres until it has `most_voxels`."""
        require_three(patch_size, "task.segment.patch_size")
        spacing = np.array(grid.spacing, float)
        wanted = np.array(patch_size or np.maximum(1, np.round(scans["median_extent"] / spacing)), int)
        while True:
            strides, kernels = _levels(wanted, spacing, depth)
            multiples = np.prod(strides, axis=0)
            size = np.maximum(1, np.floor(wanted / multiples + 0.5)).astype(int) * multiples
            if patch_size or math.prod(size.tolist()) <= most_voxels or wanted.max() == 1:
                break
            wanted[np.argmax(np.where(wanted > 1, wanted * spacing, 0))] -= 1
        if depth and len(strides) < depth:
            raise UsageError(f"task.segment.depth is {depth}, and a patch of {size.tolist()} allows {len(strides)}.")
        if patch_size and list(patch_size) != size.tolist():
            raise UsageError(
                f"task.segment.patch_size must be a multiple of {multiples.tolist()}, by which the network shrinks it. "
                f"The nearest is {size.tolist()}."
            )
        return cls(grid, size.tolist(), strides, kernels)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Plan":
        return cls(**{**stored, "grid": Grid(**stored["grid"])})

    def bindings(self) -> str:
        """Returns the plan as the gin bindings that would override it, with the rest as comments."""
        lines = [
            f"task.segment.spacing = {list(self.grid.spacing)}",
            f"task.segment.normalization = {list(self.grid.normalization)}",
            f"task.segment.patch_size = {self.patch_size}",
            f"task.segment.depth = {len(self.strides)}",
            f"# Strides: {self.strides}",
            f"# Kernels: {self.kernels}",
        ]
        for place, (kind, known) in enumerate(zip(self.grid.normalization, self.grid.intensities, strict=True)):
            if kind == "ct":
                lines.append(
                    f"# Channel {place} is clipped to [{known['low']:g}, {known['high']:g}], and standardised by the "
                    f"mean {known['mean']:g} and the standard deviation {known['deviation']:g}."
                )
        return "\n".join(lines)


def _levels(patch: np.ndarray, spacing: np.ndarray, depth: int | None) -> tuple[list[list[int]], list[list[int]]]:
    """Halves the finest axes first. An axis is convolved once its voxels are less than twice as long as the finest."""
    sides, spacing = patch.astype(float), spacing.copy()
    strides, kernels, convolved = [[1, 1, 1]], [], np.zeros(3, bool)
    while True:
        convolved |= (spacing < 2 * spacing[patch > 1].min(initial=np.inf)) & (patch > 1)
        kernels.append(np.where(convolved, 3, 1).tolist())
        is_long = sides >= 2 * _SMALLEST_MAP
        if depth and not is_long.any():
            is_long = sides >= 4
        if len(strides) == (depth or _MOST_LEVELS) or not is_long.any():
            return strides, kernels
        stride = np.where(is_long & (spacing < 2 * spacing[is_long].min()), 2, 1)
        strides.append(stride.tolist())
        sides, spacing = sides / stride, spacing * stride
