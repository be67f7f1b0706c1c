"""Resamples a volume a plane at a time, so that neither it nor the result has to be in memory at once."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np


def resized(planes: Iterable[np.ndarray], count: int, shape: Sequence[int]) -> Iterator[np.ndarray]:
    """Interpolates `count` float32 planes [y, z, channels] linearly to the planes of a volume of `shape` (x, y, z).

    Both volumes cover the same box: their outer faces coincide, and not the centres of their outer voxels.
    """
    numbered = enumerate(planes)
    held: dict[int, np.ndarray] = {}
    for below, above, weight in zip(*_neighbours(count, shape[0]), strict=True):
        while above not in held:
            index, plane = next(numbered)
            held = {key: kept for key, kept in held.items() if key >= below}
            if index >= below:
                held[index] = _along(_along(plane, 0, shape[1]), 1, shape[2])
        yield held[below] + weight * (held[above] - held[below]) if weight else held[below]


def resized_image(image: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Returns float32 [*shape, channels]."""
    if image.shape[:3] == tuple(shape):
        return image
    return np.fromiter(resized(image, len(image), shape), (np.float32, (*shape[1:], image.shape[3])), shape[0])


def resized_classes(classes: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Gives each voxel the class with the largest interpolated share, which keeps borders smooth."""
    if classes.shape == tuple(shape):
        return classes
    one_hot = np.eye(int(classes.max()) + 1, dtype=np.float32)
    shares = resized((one_hot[plane] for plane in classes), len(classes), shape)
    return np.fromiter((plane.argmax(axis=-1) for plane in shares), (classes.dtype, tuple(shape[1:])), shape[0])


def _neighbours(old: int, new: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    places = ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
    below = places.astype(int)
    return below, np.ceil(places).astype(int), (places - below).astype(np.float32)


def _along(plane: np.ndarray, axis: int, size: int) -> np.ndarray:
    if plane.shape[axis] == size:
        return plane
    below, above, weights = _neighbours(plane.shape[axis], size)
    lower = plane.take(below, axis)
    return lower + weights.reshape(-1, *[1] * (2 - axis)) * (plane.take(above, axis) - lower)
