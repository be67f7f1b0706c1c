import itertools

import numpy as np
import pytest
import tensorflow as tf
from scipy import ndimage

from expkit.augment import blur, colour, geometry
from expkit.augment.planes import from_pixels, to_images
from expkit.randomness import Random

QUANTILES = [0.05, 0.25, 0.5, 0.75, 0.95]


def pixels(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype="uint8")


def draw_boxes(size, min_area=0.1, aspects=(3 / 4, 4 / 3), count=20_000):
    return [field.numpy() for field in geometry.random_boxes(size, Random(0, tf.range(count)), min_area, aspects)]


def bicubic(image, size):
    return np.clip(tf.image.resize(image / np.float32(255), size, "bicubic"), 0, 1)


def test_crop_statistics_match_the_reference():
    # From 20,000 draws of google-research/simclr on 32×32 images.
    _, _, height, width = draw_boxes((32, 32))
    area = np.quantile(height * width / 32**2, QUANTILES)
    np.testing.assert_allclose(area, [0.118, 0.219, 0.391, 0.623, 0.844], atol=0.015)
    np.testing.assert_allclose(np.quantile(width / height, QUANTILES), [0.778, 0.9, 1.043, 1.185, 1.308], atol=0.015)


@pytest.mark.parametrize("size", [(8, 8), (20, 45), (45, 20), (1, 1), (2, 300)])
def test_boxes_are_large_enough_inside_the_image_and_centred_on_average(size):
    top, left, height, width = draw_boxes(size, min_area=0.3)
    assert (height * width >= 0.3 * size[0] * size[1]).all()
    for start, length, full in [(top, height, size[0]), (left, width, size[1])]:
        assert start.min() == 0 and (start + length).max() == full
        assert np.mean(start + length / 2) == pytest.approx(full / 2, rel=0.01)


@pytest.mark.parametrize("size", [(5, 7), (24, 31)])
def test_crop_and_resize_matches_tf_image(size):
    images, boxes = pixels(8, 14, 19, 3), geometry.Boxes(*draw_boxes((14, 19), count=8))
    batched = to_images(geometry.crop_and_resize(from_pixels(images), boxes, size))
    for index, (top, left, height, width) in enumerate(np.transpose(boxes).astype(int)):
        expected = bicubic(images[index, top : top + height, left : left + width], size)
        np.testing.assert_allclose(batched[index], expected, atol=2e-3)  # tf.image reads its weights from a table.
        box = geometry.Boxes(*(field[index:] for field in boxes))
        np.testing.assert_allclose(
            geometry.crop_and_resize_example(images[index], box, size), 255 * expected, atol=0.501
        )


@pytest.mark.parametrize(
    ("shape", "size", "window"),
    [
        ((64, 64), (40, 40), np.s_[4:60, 4:60]),
        ((48, 81), (40, 40), np.s_[3:45, 20:62]),
        ((80, 64), (20, 40), np.s_[26:54, 4:60]),
        ((40, 60), (16, 16), np.s_[:, 10:50]),
    ],
)
def test_evaluation_crop_with_sizes_known_only_at_run_time(shape, size, window):
    images = pixels(2, *shape, 3)
    crop = tf.function(
        lambda images: geometry.evaluation_crop(images, size),
        [tf.TensorSpec([None, None, None, 3], tf.uint8)],
        autograph=False,
    )
    np.testing.assert_allclose(crop(images), 255 * bicubic(images[:, *window], size), atol=1)
    # A graph may round its arithmetic differently, which moves the odd pixel by one level.
    assert np.mean(crop(images) != geometry.evaluation_crop(tf.constant(images), size)) < 0.001


def test_small_images_are_untouched_in_evaluation():
    images = pixels(2, 32, 28, 1)
    crop = tf.function(lambda images: geometry.evaluation_crop(images, (32, 28)), autograph=False)
    np.testing.assert_array_equal(crop(images), images)
    np.testing.assert_array_equal(
        crop.get_concrete_function(tf.TensorSpec([None, None, None, 1], tf.uint8))(images), images
    )


@pytest.mark.parametrize(("channels", "width"), [(1, 6), (3, 6), (3, 350)])  # The widest is compiled.
def test_colour_adjustments_match_tf_image_in_every_order(channels, width):
    turns = np.array([*itertools.permutations(range(4)), [-1] * 4])
    generator = np.random.default_rng(1)
    factors = generator.uniform(0.2, 1.8, (25, 3)).astype("float32")
    shifts = generator.uniform(-0.5, 0.5, 25).astype("float32")
    images = pixels(25, 5, width, channels)
    images[:, 0, :3] = np.array([0, 128, 255])[:, None]  # Black, grey and white have no hue.
    adjusted = to_images(colour.adjust_in_order(from_pixels(images), factors, shifts, turns))
    operations = [tf.multiply, tf.image.adjust_contrast, tf.image.adjust_saturation, tf.image.adjust_hue]
    for index, image in enumerate(images / np.float32(255)):
        amounts = [*factors[index], shifts[index]]
        for which in np.argsort(turns[index]):
            if turns[index, 0] >= 0 and (channels == 3 or which < 2):
                image = np.clip(operations[which](image, amounts[which]), 0, 1)
        np.testing.assert_allclose(adjusted[index], image, atol=2e-5)


def test_jitter_draws_from_the_published_ranges(monkeypatch):
    monkeypatch.setattr(colour, "adjust_in_order", lambda planes, *draws: draws)
    factors, shift, turns = colour.jitter(None, Random(0, tf.range(5000)), 0.5)
    np.testing.assert_allclose(np.quantile(factors, [0, 1], axis=0), [[0.6] * 3, [1.4] * 3], atol=0.002)
    np.testing.assert_allclose(np.quantile(shift, [0, 1]), [-0.1, 0.1], atol=0.002)
    assert set(map(tuple, turns.numpy())) == set(itertools.permutations(range(4)))


def test_greyscale_matches_tf_image():
    images = pixels(2, 5, 6, 3)
    expected = tf.image.rgb_to_grayscale(images / np.float32(255))
    np.testing.assert_allclose(to_images(colour.greyscale(from_pixels(images))), expected, atol=1e-6)


def test_blur_matches_scipy():
    planes, sigmas = from_pixels(pixels(2, 9, 12, 3)).numpy(), np.float32([0.4, 2.0])
    for plane, sigma, blurred in zip(planes, sigmas, blur.gaussian_blur(planes, sigmas, 2), strict=True):
        expected = ndimage.gaussian_filter(plane, float(sigma), mode="constant", radius=2, axes=(1, 2))
        np.testing.assert_allclose(blurred, expected, atol=1e-6)
