import numpy as np
import pytest
import tensorflow as tf

from expkit import Random, UsageError
from expkit.augment.scan_patches import ScanPatches
from expkit.data.scans.grid import Grid
from expkit.data.scans.prepared import Prepared
from expkit.experiments.medical.segmentation import patches
from expkit.experiments.medical.segmentation.plan import Plan
from expkit.models.unet import planned_unet


def plan(shape, spacing, patch_size=None, depth=None):
    scans = {"median_extent": np.multiply(shape, spacing).tolist()}
    return Plan.choose(scans, Grid(spacing, ["none"], [{}]), patch_size, 128**3, depth)


def test_a_large_isotropic_scan_gets_a_cube():
    chosen = plan((512, 512, 480), (0.8, 0.8, 1))
    assert (chosen.patch_size, len(chosen.strides)) == ([128, 128, 112], 6)


def test_thick_slices_are_pooled_and_convolved_only_once_the_pixels_have_caught_up():
    chosen = plan((320, 320, 20), (0.625, 0.625, 3.6))
    assert chosen.strides == [[1, 1, 1], [2, 2, 1], [2, 2, 1], [2, 2, 2], [2, 2, 2], [2, 2, 1]]
    assert chosen.kernels == [[3, 3, 1]] * 2 + [[3, 3, 3]] * 4
    assert chosen.patch_size == [320, 320, 20]


@pytest.mark.parametrize("shape", [(40, 40, 1), (3, 3, 3), (17, 90, 9)])
def test_the_network_fits_every_plan(shape):
    chosen = plan(shape, (1, 1, 1))
    model = planned_unet((*chosen.patch_size, 1), chosen.strides, chosen.kernels, width=1)
    assert list(model.output.shape[1:4]) == chosen.patch_size


def test_overrides_are_kept_or_refused():
    assert len(plan((64, 64, 64), (1, 1, 1), [32, 32, 16], depth=2).strides) == 2
    with pytest.raises(UsageError, match=r"The nearest is \[32, 32, 16\]"):
        plan((64, 64, 64), (1, 1, 1), [33, 32, 16])
    with pytest.raises(UsageError, match="depth is 9"):
        plan((64, 64, 64), (1, 1, 1), depth=9)


def test_a_third_of_the_patches_hold_a_structure_of_one_voxel():
    classes = np.zeros((90, 90, 6), np.uint8)
    classes[88, 40, 2] = 1
    case = Prepared(np.zeros((90, 90, 6, 1), np.float32), classes, np.array([[[88, 40, 2]]]))
    chosen = plan((8, 8, 8), (1, 1, 1))
    corners = [patches.corner_of(case, chosen, draws, 0.33) for draws in np.random.default_rng(0).random((1000, 6))]
    assert np.mean([patches.cut(case, chosen, corner, np.eye(3))[1].any() for corner in corners]) == pytest.approx(
        0.33, abs=0.04
    )
    assert (np.min(corners, axis=0).tolist(), np.max(corners, axis=0).tolist()) == ([0, 0, -2], [82, 82, 0])


def test_a_patch_and_its_mask_come_from_where_the_matrix_points():
    places = np.moveaxis(np.indices((30, 30, 30), np.float32), 0, -1)
    case = Prepared(places, (places[..., 0] >= 15).astype(np.uint8), np.zeros((0, 1, 3)))
    chosen = Plan(Grid([1, 1, 2], ["none"] * 3, [{}] * 3), [8, 10, 6], [], [])
    offsets = np.moveaxis(np.indices((8, 10, 6)), 0, -1) - [3.5, 4.5, 2.5]
    for matrix in ScanPatches(0.5, degrees=60).matrices(Random(0, tf.range(16)), [1, 1, 2], [0, 2]).numpy():
        image, mask = patches.cut(case, chosen, np.array([11, 10, 12]), matrix)
        np.testing.assert_allclose(image, 14.5 + offsets @ matrix.T, atol=1e-4)
        np.testing.assert_array_equal(mask, image[..., 0] > 14.5)


def test_rotations_are_rigid_in_millimetres_and_do_not_tilt_thick_slices():
    augment = ScanPatches(1, degrees=40, zoom=0)
    rigid = np.diag([1, 1.5, 2]) @ augment.matrices(Random(0, tf.range(8)), [1, 1.5, 2], []).numpy() / [1, 1.5, 2]
    np.testing.assert_allclose(rigid @ rigid.transpose(0, 2, 1), [np.eye(3)] * 8, atol=1e-5)
    assert np.abs(rigid[:, 2, :2]).min() > 0
    thick = augment.matrices(Random(0, tf.range(8)), [1, 1, 5], []).numpy()
    np.testing.assert_allclose(thick[:, 2], [[0, 0, 1]] * 8, atol=1e-6)


def test_intensities_change_only_when_drawn():
    images = np.random.default_rng(0).normal(size=(200, 3, 3, 3, 2)).astype(np.float32)
    changed = ScanPatches().intensities(tf.constant(images), Random(0, tf.range(200))).numpy()
    same = np.isclose(changed, images, atol=1e-5).all(axis=(1, 2, 3, 4))
    assert same.mean() == pytest.approx(0.85**4, abs=0.1)
