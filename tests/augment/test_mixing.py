import keras
import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
from scipy.special import log_softmax

from expkit import DataInfo, Random, Step, UsageError
from expkit.augment.mixing import CutMix, Mixup, mix
from expkit.experiments.classification import Classification


def streams(count, first=0):
    return Random(3, tf.range(first, first + count))


def black_and_white(count):
    return tf.constant(np.broadcast_to(np.arange(count)[:, None, None, None] % 2, [count, 16, 12, 1]), tf.float32)


def test_mixups_weights_follow_the_beta_distribution():
    blends, shares = mix(black_and_white(2000), [Mixup(0.4)], streams(2000))
    assert scipy.stats.kstest(shares, scipy.stats.beta(0.4, 0.4).cdf).pvalue > 0.01
    np.testing.assert_allclose(blends[1::2, 3, 4, 0], shares[1::2], atol=1e-6)


def test_cutmix_pastes_one_box_and_counts_its_area():
    blends, shares = (values.numpy() for values in mix(black_and_white(2000), [CutMix()], streams(2000)))
    pasted = blends[::2, :, :, 0] == 1
    assert np.isin(blends, [0, 1]).all()
    np.testing.assert_array_equal(pasted, pasted.any(2)[:, :, None] & pasted.any(1)[:, None])
    np.testing.assert_allclose(1 - shares[::2], pasted.mean((1, 2)), atol=1e-6)
    # A side s keeps s - s²/4 inside the image on average, and s² is uniform.
    assert pasted.mean() == pytest.approx(1 / 2 - 1 / 5 + 1 / 48, abs=0.02)


def test_replicas_do_not_change_the_blends():
    images, methods = tf.random.stateless_uniform([8, 4, 4, 3], [0, 1]), [Mixup(), CutMix(probability=0.5)]
    halves = [mix(images[first : first + 4], methods, streams(4, first))[0] for first in (0, 4)]
    np.testing.assert_array_equal(mix(images, methods, streams(8))[0], np.concatenate(halves))
    with pytest.raises(UsageError, match="takes 3 at a time"):
        mix(images[:3], methods, streams(3))


def test_the_loss_is_the_cross_entropy_of_the_blended_labels():
    task = Classification(lambda shape: keras.Sequential([keras.Input(shape), keras.layers.Flatten()]), mix=[Mixup])
    specs = {"image": tf.TensorSpec([16, 12, 1], tf.uint8), "label": tf.TensorSpec([], tf.int32)}
    model = task.build(DataInfo(4, specs, ("black", "white")))
    batch = {"image": tf.cast(255 * black_and_white(4), tf.uint8), "label": tf.constant([0, 1, 0, 1])}
    blends = mix(black_and_white(4), [Mixup()], streams(4))[0].numpy()
    white = blends.mean((1, 2, 3))
    expected = -(np.stack([1 - white, white], 1) * log_softmax(model(blends)["logits"], 1)).sum(1).mean()
    assert float(task.loss(model, batch, Step(tf.constant(0), 1, streams(4)))[0]) == pytest.approx(expected, rel=1e-5)
