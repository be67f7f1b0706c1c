import math

import numpy as np
import pytest
import surface_distance
from scipy import ndimage

from expkit.evaluation.surfaces import compare

# The reference library imports from namespaces that SciPy has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:surface_distance")


@pytest.mark.parametrize("spacing", [(1, 1, 1), (0.7, 0.9, 3.0)])
@pytest.mark.parametrize("seed", range(4))
def test_scores_agree_with_deepminds_library(seed, spacing):
    rng = np.random.default_rng(seed)
    field, noise = (ndimage.gaussian_filter(rng.normal(size=(30, 26, 22)), 2.5) for _ in range(2))
    truth, predicted = field > 0.02, field + 0.6 * noise > 0.025
    distances = surface_distance.compute_surface_distances(truth, predicted, spacing)
    found = compare(truth, predicted, spacing, 1.5)
    assert found.dice == pytest.approx(surface_distance.compute_dice_coefficient(truth, predicted))
    # A bent element has a slightly different area in each triangulation.
    assert found.surface_dice == pytest.approx(
        surface_distance.compute_surface_dice_at_tolerance(distances, 1.5), abs=1e-3
    )
    assert found.hd95 == pytest.approx(surface_distance.compute_robust_hausdorff(distances, 95))


def test_a_shifted_box():
    truth = np.zeros((30, 12, 12), bool)
    truth[5:15, 1:11, 1:11] = True
    assert compare(truth, np.roll(truth, 3, axis=0), (2, 1, 1), 6) == pytest.approx((0.7, 1, 6))


def test_a_miss_counts_and_an_absent_structure_does_not():
    empty, full = np.zeros((3, 4, 6), bool), np.ones((3, 4, 6), bool)
    assert compare(full, empty, (1, 1, 2), 1) == compare(empty, full, (1, 1, 2), 1) == (0, 0, 13)
    assert all(map(math.isnan, compare(empty, empty, (1, 1, 1), 1)))
