"""Cuts a training patch from a prepared scan."""

import numpy as np

from expkit.data.scans.grid import overlap
from expkit.data.scans.prepared import Prepared
from expkit.experiments.medical.segmentation.plan import Plan

DRAWS = 6


def corner_of(case: Prepared, plan: Plan, draws: np.ndarray, foreground: float) -> np.ndarray:
    """Returns where a patch begins, from `DRAWS` numbers in [0, 1).

    With the probability `foreground`, it is placed around a voxel of one structure, and each structure is equally
    likely however small. A patch stays inside a larger scan, and a smaller scan inside its patch.
    """
    size = np.array(plan.patch_size)
    room = np.array(case.image.shape[:3]) - size
    low, high = np.minimum(0, room), np.maximum(0, room)
    if draws[0] < foreground and len(case.locations):
        voxels = case.locations[int(draws[1] * len(case.locations))]
        return (voxels[int(draws[2] * len(voxels))] - size // 2).clip(low, high)
    if len(case.labelled):  # A patch that lies anywhere might have nothing to learn from.
        return (case.labelled[int(draws[2] * len(case.labelled))] - size // 2).clip(low, high)
    return low + (draws[3:].astype(float) * (high - low + 1)).astype(int)


def cut(case: Prepared, plan: Plan, corner: np.ndarray, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the image and the classes of the patch at `corner`, transformed about its centre by `matrix`.

    Only the part that the patch covers is read. What lies outside the scan is zero, and background.
    """
    from scipy import ndimage

    size = np.array(plan.patch_size)
    if np.array_equal(np.abs(matrix), np.eye(3)):
        mirrored = tuple(np.flatnonzero(matrix.diagonal() < 0).tolist())
        image, classes = _box(case, plan, corner, size)
        return np.flip(image, mirrored), np.flip(classes, mirrored)
    half = (size - 1) / 2
    margin = np.maximum(0, np.ceil(np.abs(matrix) @ half - half)).astype(int) + 1
    image, classes = _box(case, plan, corner - margin, size + 2 * margin)
    offset = margin + half - matrix @ half

    def warped(volume: np.ndarray, order: int) -> np.ndarray:
        return ndimage.affine_transform(volume, matrix, offset, tuple(size), order=order)

    return np.stack([warped(channel, 1) for channel in np.moveaxis(image, -1, 0)], axis=-1), warped(classes, 0)


def _box(case: Prepared, plan: Plan, corner: np.ndarray, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    inside, margins = overlap(case.classes.shape, corner.tolist(), size.tolist())
    return plan.grid.box(case.image, corner.tolist(), size.tolist()), np.pad(case.classes[inside], margins)
