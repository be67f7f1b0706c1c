"""Thins learning curves to what a page can hold."""

import math

import numpy as np

from expkit.report.run import Curve

_POINTS_PER_PAGE, _FEWEST, _MOST = 250_000, 30, 1000
ENDS_AND_EXTREMES = 4  # The fewest points that `thinned` can keep.


def allowance(curves: int) -> int:
    """Returns how many points each of so many curves may have."""
    return min(max(_POINTS_PER_PAGE // max(curves, 1), _FEWEST), _MOST)


def thinned(curve: Curve, most: int) -> Curve:
    """Keeps both ends, and the lowest and highest point of each stretch, so that no spike or best value is lost."""
    count = len(curve.steps)
    if count <= most:
        return curve
    length = math.ceil(count / (most // 2 - 1))
    starts = np.arange(0, count, length)
    stretches = curve.values[np.minimum(starts[:, None] + np.arange(length), count - 1)]
    gaps = np.isnan(stretches)
    lowest, highest = np.where(gaps, np.inf, stretches).argmin(1), np.where(gaps, -np.inf, stretches).argmax(1)
    kept = np.unique(np.concatenate([[0, count - 1], starts + lowest, starts + highest]))
    return Curve(curve.steps[kept], curve.values[kept])
