import itertools

import numpy as np
import pytest

from expkit.evaluation import windows


@pytest.mark.parametrize(
    ("shape", "window", "multiple"), [((23, 9, 14), (8, 12, 6), 1), ((5, 41), (8, 8), 4), ((37, 8), (8, 8), 4)]
)
def test_blending_equals_the_weighted_mean_of_all_windows(shape, window, multiple):
    axes = [windows.starts(side, size, 0.5, multiple) for side, size in zip(shape, window, strict=True)]
    values = {
        corner: np.random.default_rng(at).random((*window, 2)) for at, corner in enumerate(itertools.product(*axes))
    }
    offsets = (np.moveaxis(np.indices(window), 0, -1) + 0.5) / window - 0.5
    weight = np.exp(-32 * np.square(offsets).sum(axis=-1))[..., None]
    sums, weights = np.zeros((2, *np.add(shape, 24), 2))
    for corner, own in values.items():
        box = tuple(slice(12 + at, 12 + at + size) for at, size in zip(corner, window, strict=True))
        sums[box] += own * weight
        weights[box] += weight
    inside = tuple(slice(12, -12) for _ in shape)

    found = windows.blended(lambda corners: np.array([values[corner] for corner in corners]), shape, window, axes, 3)
    np.testing.assert_allclose(list(found), sums[inside] / weights[inside], rtol=1e-5)


def test_windows_cover_every_side_and_overlap_enough():
    for side, overlap, multiple in itertools.product(range(1, 70), (0, 0.5, 0.75), (1, 4)):
        starts = windows.starts(side, 16, overlap, multiple)
        assert starts[0] <= 0 < side <= starts[-1] + 16
        assert all(0 < step <= 16 * (1 - overlap) for step in np.diff(starts))
        assert not any(start % multiple for start in starts)
