import numpy as np
import pytest
import tensorflow as tf
from scipy import ndimage

from expkit import Random, UsageError
from expkit.augment.aligned import Aligned, sample

SPACES = [(12, 9), (9, 8, 7)]


def augment(image, **settings):
    """Returns `image` augmented as an input, as a mask and as a target."""
    arrays = [{"a": tf.constant(image, tf.float32)}] * 3
    return [group["a"].numpy() for group in Aligned(**settings)(*arrays, Random(3, tf.range(len(image))))]


def ramps(space):
    """Each pixel holds its own indices, plus one."""
    return np.stack([np.moveaxis(np.indices(space), 0, -1) + 1.0] * 6)


@pytest.mark.parametrize("space", SPACES)
def test_images_and_masks_move_together_and_rigidly(space):
    image, mask, target = augment(
        ramps(space), flip_probability=0.5, crop_probability=0.5, rotation_probability=1.0, max_degrees=40.0
    )
    np.testing.assert_array_equal(image, target)
    np.testing.assert_array_equal(mask, mask.round())
    np.testing.assert_array_equal(mask == 0, image == 0)
    assert np.abs(image - mask).max() <= 0.6
    for moved, nearest in zip(image, mask, strict=True):
        inner = np.all((nearest > 2) & (nearest < np.array(space) - 1), axis=-1)  # Where the spline is exact.
        places = np.column_stack([np.argwhere(inner), np.ones(inner.sum())])
        matrix = np.linalg.lstsq(places, moved[inner])[0][:-1]
        np.testing.assert_allclose(matrix @ matrix.T, np.eye(len(space)), atol=1e-4)
        assert np.abs(np.abs(matrix) - np.eye(len(space))).max() > 0


def test_a_crop_is_centred_and_not_resized():
    image, mask, _ = augment(ramps((12, 9)), crop_probability=1.0, crop_fraction=0.5)
    np.testing.assert_array_equal(image, mask)
    for moved in image:
        top, left = moved[3, 2].astype(int) - 1
        expected = np.pad(ramps((12, 9))[0, top : top + 6, left : left + 4], [(3, 3), (2, 3), (0, 0)])
        np.testing.assert_array_equal(moved, expected)
    assert len(np.unique(image[:, 3, 2], axis=0)) > 1


def test_flips_keep_to_their_axes():
    image, *_ = augment(ramps((3, 4, 5)), flip_probability=1.0, flip_axes=[0, 2])
    np.testing.assert_array_equal(image, ramps((3, 4, 5))[:, ::-1, :, ::-1])


def test_intensities_change_in_inputs_alone():
    original = ramps((4, 5))
    image, mask, target = augment(original, brightness_probability=1.0, contrast_probability=1.0)
    np.testing.assert_array_equal([mask, target], [original, original])
    shifts, factors = (image - original).mean(axis=(1, 2)), image.std(axis=(1, 2)) / original.std(axis=(1, 2))
    assert 0.05 < np.abs(shifts).max() <= 0.2 and 0.05 < np.abs(factors - 1).max() <= 0.15
    np.testing.assert_array_equal(augment(original)[0], original)


@pytest.mark.parametrize(("interpolation", "order"), [("nearest", 0), ("linear", 1)])
def test_sampling_is_scipys(interpolation, order):
    random = np.random.default_rng(0)
    volume, points = random.random((4, 5, 6), np.float32), random.uniform(-1, 6, (3, 4, 5, 6)).astype(np.float32)
    sampled = sample(tf.constant(volume[None, ..., None]), list(tf.constant(points[:, None])), interpolation)
    expected = ndimage.map_coordinates(volume, points, order=order, mode="nearest")
    np.testing.assert_allclose(sampled[0, ..., 0], expected, atol=1e-5)


def test_settings_without_effect_are_refused():
    with pytest.raises(UsageError, match="max_degrees has no effect while rotation_probability is 0"):
        Aligned(max_degrees=10.0)
    with pytest.raises(UsageError, match="axis 2"):
        augment(ramps((4, 5)), flip_probability=0.5, flip_axes=[2])
