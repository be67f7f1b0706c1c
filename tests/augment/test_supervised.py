import numpy as np
import pytest
import tensorflow as tf

from expkit import Random, UsageError
from expkit.augment.geometry import evaluation_crop
from expkit.augment.supervised import CropAndFlip

IMAGE = np.random.default_rng(0).integers(1, 256, size=(6, 7, 3), dtype="uint8")


def view(count=400, size=(6, 7), **settings):
    return CropAndFlip(**settings).view(tf.constant(np.stack([IMAGE] * count)), size, Random(0, tf.range(count)))


def distinct(images):
    return {np.rint(image).astype("uint8").tobytes() for image in np.asarray(images)}


def test_shifts_are_the_crops_of_a_padded_image():
    padded = np.pad(IMAGE, [(2, 2), (2, 2), (0, 0)])
    crops = [padded[top : top + 6, left : left + 7] for top in range(5) for left in range(5)]
    assert distinct(view(max_shift=2, flip_probability=0) * 255) == distinct(crops)


def test_the_flips_are_independent():
    flips = [IMAGE, IMAGE[::-1], IMAGE[:, ::-1], IMAGE[::-1, ::-1]]
    assert distinct(view(vertical_flip_probability=0.5) * 255) == distinct(flips)


def test_without_a_crop_training_sees_what_evaluation_does():
    expected = evaluation_crop(tf.constant(IMAGE[None]), (40, 40), 1.0)
    np.testing.assert_allclose(view(1, (40, 40), flip_probability=0) * 255, expected, atol=0.51)


@pytest.mark.slow
def test_xla_equals_eager():
    def everything():
        return view(8, min_area=0.5, max_shift=1, vertical_flip_probability=0.5, jitter_strength=0.5)

    np.testing.assert_allclose(tf.function(everything, jit_compile=True, autograph=False)(), everything(), atol=1e-4)


def test_a_shift_beyond_the_image_is_refused():
    with pytest.raises(UsageError, match="max_shift"):
        view(max_shift=6)
