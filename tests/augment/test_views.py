import numpy as np
import pytest
import tensorflow as tf

from expkit.augment.views import SimclrViews
from expkit.randomness import Random

STAGES = ["flip_probability", "jitter_probability", "greyscale_probability", "blur_probability"]
NOTHING = {"min_area": 1.0} | dict.fromkeys(STAGES, 0.0)


def pixels(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype="uint8")


@pytest.mark.slow
@pytest.mark.parametrize("channels", [1, 3])
def test_a_view_is_the_same_in_any_batch_and_under_xla(channels):
    def view(images, positions):
        return SimclrViews().view(images, (20, 18), Random(3, positions))

    images = pixels(8, 25, 18, channels)
    whole = view(images, tf.range(8)).numpy()
    assert whole.shape == (8, 20, 18, channels) and whole.min() >= 0 and whole.max() <= 1
    alone = tf.function(view, autograph=False)
    np.testing.assert_allclose([alone(images[i : i + 1], tf.constant([i]))[0] for i in range(8)], whole, atol=1e-5)
    compiled = tf.function(view, jit_compile=True, autograph=False)
    np.testing.assert_allclose(compiled(images[5:], tf.range(5, 8)), whole[5:], atol=1e-4)


@pytest.mark.slow
def test_a_batch_large_enough_to_be_compiled_piece_by_piece_has_the_same_views():
    def view(images, first):
        return SimclrViews().view(images, (60, 130), Random(3, first + tf.range(images.shape[0])))

    images, traced = pixels(12, 70, 90, 3), tf.function(view, autograph=False)
    np.testing.assert_allclose(
        traced(images, 0), tf.concat([view(images[i : i + 4], i) for i in (0, 4, 8)], 0), atol=1e-4
    )
    for count, pieces in ((12, 5), (4, 0)):
        ops = traced.get_concrete_function(images[:count], 0).graph.get_operations()
        assert sum(op.type == "PartitionedCall" for op in ops) == pieces


@pytest.mark.slow
def test_a_large_batch_can_still_be_differentiated():
    def gradient(planes):
        with tf.GradientTape() as tape:
            tape.watch(planes)
            distorted = SimclrViews().distort(planes, Random(3, tf.range(len(planes))))
        return tape.gradient(distorted, planes)

    planes = tf.constant(pixels(12, 3, 64, 64) / 255, tf.float32)
    np.testing.assert_allclose(gradient(planes)[:4], gradient(planes[:4]), atol=1e-3)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.slow
def test_each_stage_changes_its_share_of_the_images(stage):
    images = pixels(1000, 20, 4, 3)
    views = SimclrViews(**NOTHING | {stage: 0.3}).view(images, (20, 4), Random(0, tf.range(1000))).numpy()
    changed = np.abs(views - images / 255).max(axis=(1, 2, 3)) > 1e-5
    assert changed.mean() == pytest.approx(0.3, abs=0.045)
    if stage == "flip_probability":
        np.testing.assert_allclose(views[changed], images[changed, :, ::-1] / 255, atol=1e-6)


def test_cropping_in_the_input_pipeline_gives_the_same_view():
    views, images = SimclrViews(), pixels(1, 30, 41, 3)
    random = Random(0, [0])
    in_two_parts = views.view_of_crops(views.crop_example(images[0], (20, 20), random)[None], random)
    np.testing.assert_allclose(in_two_parts, views.view(images, (20, 20), Random(0, [0])), atol=0.02)


def test_other_channel_counts_change_in_brightness_and_contrast():
    images = pixels(2, 20, 20, 4)
    jittered = SimclrViews(jitter_probability=1, greyscale_probability=1).view(images, (20, 20), Random(0, [0, 1]))
    views = SimclrViews(jitter_probability=0, greyscale_probability=0)
    plain = views.view(images, (20, 20), Random(0, [0, 1]))
    assert jittered.shape == plain.shape == images.shape and not np.allclose(jittered, plain, atol=0.01)
    assert not np.allclose(jittered[..., 0], jittered[..., 3], atol=0.01)
