"""Compares two masks by their overlap, and by the distances between their surfaces in millimetres.

A surface runs between the voxels, as in marching cubes, and its elements count by their area. That is the definition
of Nikolov et al. (2018), with which the Medical Segmentation Decathlon was scored.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_CORNERS = np.array(list(itertools.product((0, 1), repeat=3)))
_PERCENTILE = 0.95


class Agreement(NamedTuple):
    """The scores of one structure in one case. All are NaN if neither mask has it.

    Attributes:
        surface_dice: The share of both surfaces that lies within the tolerance of the other.
        hd95: The larger of the two directed 95th percentiles of the distances. If only one mask has the structure, it
            is the diagonal of the scan, so that a miss makes a mean worse and does not drop out of it.
    """

    dice: float
    surface_dice: float
    hd95: float


def compare(truth: np.ndarray, predicted: np.ndarray, spacing: Sequence[float], tolerance: float) -> Agreement:
    """Takes two boolean volumes, the size of their voxels, and the tolerance of the surface Dice.

    A lone slice is a 2D image, whose surface is its outline.
    """
    from scipy.spatial import KDTree

    sizes = np.count_nonzero(truth), np.count_nonzero(predicted)
    if not any(sizes):
        return Agreement(math.nan, math.nan, math.nan)
    is_flat = np.equal(truth.shape, 1)
    if not all(sizes):
        return Agreement(0.0, 0.0, float(np.linalg.norm(np.multiply(truth.shape, spacing)[~is_flat])))
    box = _bounds(truth | predicted)
    truth, predicted = truth[box], predicted[box]
    areas = np.linalg.norm(_area_vectors() * np.prod(spacing) / spacing, axis=2).sum(axis=1)
    surfaces = [_surface(mask, spacing, areas, is_flat) for mask in (truth, predicted)]
    near, total_area, percentiles = 0.0, 0.0, []
    for (points, weights), (others, _) in itertools.permutations(surfaces):
        distances = KDTree(others).query(points)[0]
        near += weights[distances <= tolerance * (1 + 1e-9)].sum()
        total_area += weights.sum()
        order = np.argsort(distances)
        covered = np.cumsum(weights[order])
        percentiles.append(distances[order[np.searchsorted(covered, _PERCENTILE * covered[-1])]])
    return Agreement(2 * np.count_nonzero(truth & predicted) / sum(sizes), near / total_area, float(max(percentiles)))


def _bounds(mask: np.ndarray) -> tuple[slice, ...]:
    used = (np.flatnonzero(mask.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1)))
    return tuple(slice(places[0], places[-1] + 1) for places in used)


def _surface(
    mask: np.ndarray, spacing: Sequence[float], areas: np.ndarray, is_flat: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the centre and the area of each cell of 2×2×2 voxels that the surface crosses."""
    padded = np.pad(mask, 1).view(np.uint8)
    for axis in np.flatnonzero(is_flat):
        padded = padded.take([1, 1, 1], axis)
    codes = np.zeros(np.add(mask.shape, 1), np.uint8)
    for bit, corner in enumerate(_CORNERS):
        codes |= padded[tuple(slice(at, at + side) for at, side in zip(corner, codes.shape, strict=True))] << bit
    places = np.nonzero((codes != 0) & (codes != 255))
    return np.stack(places, axis=1) * spacing, areas[codes[places]]


@functools.cache
def _area_vectors() -> np.ndarray:
    """Returns [256, triangles, 3]: for each filling of a unit cell, its triangles' normals times their areas."""
    table = np.zeros((256, 12, 3))
    for code in range(1, 255):
        inside = [bool(code >> bit & 1) for bit in range(8)]
        fewer = {bit for bit in range(8) if inside[bit] == (sum(inside) <= 4)}
        triangles = [triangle for piece in _pieces(fewer) for triangle in _cover(piece)]
        table[code, : len(triangles)] = triangles
    return table


def _pieces(corners: set[int]) -> list[set[int]]:
    """Groups the corners of a cell that its edges connect."""
    pieces: list[set[int]] = []
    for corner in corners:
        touching = [piece for piece in pieces if any(corner ^ step in piece for step in (1, 2, 4))]
        pieces = [piece for piece in pieces if piece not in touching] + [{corner}.union(*touching)]
    return pieces


def _cover(piece: set[int]) -> list[np.ndarray]:
    """Returns the area vectors of a fan of triangles through the midpoints of the edges that leave `piece`."""
    edges = [(corner, corner ^ step) for corner in piece for step in (1, 2, 4) if corner ^ step not in piece]
    midpoints = np.array([(_CORNERS[one] + _CORNERS[other]) / 2 for one, other in edges])
    spokes = midpoints - midpoints.mean(axis=0)
    triangles = []
    for axis, side in itertools.product(range(3), (0, 1)):
        on_face = np.flatnonzero(midpoints[:, axis] == side)
        # Four midpoints on one face cut off two opposite corners. Those of one corner are listed together.
        triangles += [np.cross(*spokes[pair]) / 2 for pair in on_face.reshape(-1, 2)]
    return triangles
