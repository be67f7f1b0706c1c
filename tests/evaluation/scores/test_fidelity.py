"""Image scores and the L1 loss against scikit-image and NumPy."""

import numpy as np
import pytest
import tensorflow as tf
from skimage import metrics

from expkit.evaluation.scores import MSE, PSNR, SSIM, Scored, SpectralAngle
from expkit.losses import L1, batch_mean

RNG = np.random.default_rng(0)
TARGET = RNG.uniform(size=(7, 12, 15, 4)).astype(np.float32)
# Errors that differ between examples tell a figure of the whole set from a mean of figures.
PREDICTION = (TARGET + RNG.normal(size=TARGET.shape) * np.geomspace(0.01, 0.5, 7)[:, None, None, None]).astype("f4")


def score(metric, target=TARGET, prediction=PREDICTION, batch_size=7):
    scored = Scored(metric)
    for start in range(0, len(target), batch_size):
        scored.update(scored.measure(*(tf.constant(x[start : start + batch_size]) for x in (target, prediction))))
    return scored.result()[metric.name]


def angle(target, prediction):
    target, prediction = target.astype(np.float64), prediction.astype(np.float64)
    norms = np.linalg.norm(target, axis=-1) * np.linalg.norm(prediction, axis=-1)
    return np.arccos(np.mean((target * prediction).sum(axis=-1) / norms))


def similarity(peak):
    options = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": -1, "data_range": peak}
    return np.mean([metrics.structural_similarity(*pair, **options) for pair in zip(TARGET, PREDICTION, strict=True)])


@pytest.mark.parametrize("batch_size", [1, 3, 7])
@pytest.mark.parametrize(
    ("metric", "reference"),
    [
        (MSE(), lambda: metrics.mean_squared_error(TARGET, PREDICTION)),
        (PSNR(), lambda: metrics.peak_signal_noise_ratio(TARGET, PREDICTION, data_range=1)),
        (PSNR(3), lambda: metrics.peak_signal_noise_ratio(TARGET, PREDICTION, data_range=3)),
        (SSIM(), lambda: similarity(1)),
        (SSIM(3), lambda: similarity(3)),
        (SpectralAngle(), lambda: angle(TARGET, PREDICTION)),
    ],
)
def test_a_score_matches_its_reference_at_any_batch_size(metric, reference, batch_size):
    assert score(metric, batch_size=batch_size) == pytest.approx(reference(), rel=1e-5)


def test_a_small_angle_keeps_its_digits():
    near = TARGET + (PREDICTION - TARGET) / 1000
    assert score(SpectralAngle(), prediction=near) == pytest.approx(angle(TARGET, near), rel=1e-3)


def test_the_angle_leaves_out_empty_targets_but_not_empty_predictions():
    target = TARGET.copy()
    target[0] = 0
    assert score(SpectralAngle(), target) == pytest.approx(angle(TARGET[1:], PREDICTION[1:]), rel=1e-5)
    assert score(SpectralAngle(), prediction=0 * TARGET) == pytest.approx(np.pi / 2)
    assert np.isnan(score(SpectralAngle(), 0 * TARGET))


@pytest.mark.parametrize("metric", [MSE(), PSNR(), SSIM(), SpectralAngle()])
def test_one_nan_in_a_prediction_shows(metric):
    prediction = PREDICTION.copy()
    prediction[3, 5, 5, 0] = np.nan
    assert np.isnan(score(metric, prediction=prediction))


def test_l1_is_the_mean_absolute_error_and_does_not_broadcast():
    terms = L1()(tf.constant(TARGET), tf.constant(PREDICTION))
    np.testing.assert_allclose(terms.values, np.abs(TARGET - PREDICTION).mean(axis=(1, 2, 3)), rtol=1e-5)
    assert float(batch_mean(terms)) == pytest.approx(np.abs(TARGET - PREDICTION).mean(), rel=1e-5)
    with pytest.raises(tf.errors.InvalidArgumentError):
        L1()(tf.constant(TARGET), tf.constant(PREDICTION[..., :1]))
