import numpy as np
import pytest
import tensorflow as tf
from scipy import ndimage

from expkit.augment.planes import from_pixels, to_images
from expkit.experiments.mt3 import BatchAugment, Mt3Views
from tests.experiments.mt3.tiny import IMAGES, streams

ROWS = range(8)


def test_crops_are_squares_of_20_to_31_pixels_anywhere():
    top, left, height, width = map(np.array, Mt3Views().boxes(tf.constant([32, 32]), (32, 32), streams(range(3000))))
    assert set(height) == set(range(20, 32)) and (height == width).all()
    assert set(top[height == 20]) == set(left[height == 20]) == set(range(13))


def test_crops_are_resized_as_tf_image_does():
    views = Mt3Views(vertical_flip_probability=1, jitter_probability=0, greyscale_probability=0)
    boxes = np.array(views.boxes(tf.constant([6, 6]), (9, 7), streams(ROWS)), int).T
    for image, view, (top, left, side, _) in zip(IMAGES, views.view(IMAGES, (9, 7), streams(ROWS)), boxes, strict=True):
        crop = image[top : top + side, left : left + side] / 255
        np.testing.assert_allclose(view, tf.image.resize(crop, (9, 7))[::-1], atol=1e-5)


def test_jitter_is_tf_images_four_adjustments_and_one_clip():
    views = Mt3Views(vertical_flip_probability=0, jitter_probability=1, greyscale_probability=0)
    found = to_images(views.distort(from_pixels(IMAGES), streams(ROWS)))
    random = streams(ROWS)
    draws = [random.fork() for _ in range(2)][1].uniform(4, low=-1.0).numpy()
    for image, view, (brightness, contrast, saturation, hue) in zip(IMAGES, found, draws, strict=True):
        image = tf.image.adjust_contrast(np.float32(image / 255 + 0.16 * brightness), 1 + 0.16 * contrast)
        image = tf.image.adjust_hue(tf.image.adjust_saturation(image, 1 + 0.16 * saturation), 0.04 * hue)
        np.testing.assert_allclose(view, np.clip(image, 0, 1), atol=1e-4)


def test_batch_flips_and_blur():
    images = np.float32(IMAGES / 255)
    (found,) = BatchAugment(1, 1, 1, 0, 0)([tf.constant(images)], streams([0]), streams(ROWS))
    expected = ndimage.gaussian_filter(images[:, ::-1, ::-1], 1, mode="constant", radius=1, axes=(1, 2))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_batch_brightness_and_sigma_are_shared_and_the_noise_is_not():
    grey = tf.fill([200, 24, 24, 1], 0.5)
    first, second = np.reshape(
        BatchAugment(0, 0, 0)([grey] * 2, streams(range(200)), streams(range(200))), (2, 200, -1)
    )
    np.testing.assert_allclose(first.mean(1), second.mean(1), atol=0.005)
    np.testing.assert_allclose((first - second).std(1), np.sqrt(2) * first.std(1), rtol=0.2)
    assert (first.mean(1).min(), first.mean(1).max()) == pytest.approx((0.3, 0.7), abs=0.01)
    assert first.std(1).max() == pytest.approx(0.02, rel=0.1)
