"""Applies a model to an image or a volume of any size, in overlapping windows that are blended without seams."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from expkit.runtime import signals

Corner = tuple[int, ...]

_DEVIATIONS_PER_SIDE = 8


def starts(side: int, window: int, overlap: float, multiple: int = 1) -> list[int]:
    """Returns where windows begin along an axis, evenly spread. One that is larger than the axis is centred on it.

    All are a `multiple`, so the last window may reach beyond the end.
    """
    if side <= window:
        return [-((window - side) // 2 // multiple * multiple)]
    last = math.ceil((side - window) / multiple)
    steps = math.ceil(last / max(1, int(window * (1 - overlap)) // multiple))
    return [round(last * step / steps) * multiple for step in range(steps + 1)]


def blended(
    predict: Callable[[Sequence[Corner]], np.ndarray],
    shape: Sequence[int],
    window: Sequence[int],
    axes: Sequence[Sequence[int]],
    batch_size: int,
) -> Iterator[np.ndarray]:
    """Yields the prediction for `shape` along its first axis: float32 [*shape[1:], channels] each.

    A window counts less towards its borders, by a Gaussian. Memory holds one window's depth of the result.

    Args:
        predict: Returns [len(corners), *window, channels] for the windows at these corners, which may reach outside.
        axes: The `starts` for each axis.
    """
    bells = [_bell(size) for size in window]
    # The windows form a grid, so dividing by the sum of their weights can be done for each axis on its own.
    totals = [_total(bell, own, side) for bell, own, side in zip(bells, axes, shape, strict=True)]
    ring: np.ndarray | None = None
    done = 0
    for first, following in zip(axes[0], [*axes[0][1:], shape[0]], strict=True):
        corners = list(itertools.product([first], *axes[1:]))
        for at in range(0, len(corners), batch_size):
            signals.check()
            batch = corners[at : at + batch_size]
            for corner, values in zip(batch, predict(batch), strict=True):
                if ring is None:
                    ring = np.zeros((min(window[0], shape[0]), *shape[1:], values.shape[-1]), np.float32)
                _add(ring, values, corner, bells, totals)
        assert ring is not None
        for row in range(done, following):
            yield ring[row % len(ring)].copy()
            ring[row % len(ring)] = 0
        done = following


def _bell(size: int) -> np.ndarray:
    return np.exp(-0.5 * ((np.arange(size) - (size - 1) / 2) * _DEVIATIONS_PER_SIDE / size) ** 2)


def _spans(start: int, size: int, side: int) -> tuple[slice, slice]:
    """Returns the same stretch as a part of the axis and as a part of the window."""
    low, high = max(0, start), min(side, start + size)
    return slice(low, high), slice(low - start, high - start)


def _total(bell: np.ndarray, own: Sequence[int], side: int) -> np.ndarray:
    total = np.zeros(side)
    for start in own:
        in_axis, in_window = _spans(start, len(bell), side)
        total[in_axis] += bell[in_window]
    return total


def _add(
    ring: np.ndarray, values: np.ndarray, corner: Corner, bells: list[np.ndarray], totals: list[np.ndarray]
) -> None:
    axes = zip(corner, bells, totals, strict=True)
    in_axes, in_windows = zip(*(_spans(start, len(bell), len(total)) for start, bell, total in axes), strict=True)
    spans = zip(bells, totals, in_axes, in_windows, strict=True)
    shares = [bell[in_window] / total[in_axis] for bell, total, in_axis, in_window in spans]
    weights = functools.reduce(np.multiply.outer, shares).astype(np.float32)
    for row, plane, weight in zip(range(in_axes[0].start, in_axes[0].stop), values[in_windows], weights, strict=True):
        ring[row % len(ring)][in_axes[1:]] += plane * weight[..., None]
