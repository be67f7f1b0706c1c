import numpy as np
import pytest
import tensorflow as tf
from scipy.special import softmax
from sklearn.metrics import log_loss

from expkit.losses import Cox, CrossEntropy, SoftDice, batch_mean

MISSING = [0, 1, 2, 5]  # Three of the first replica's four, and one of the second's.


def classes(*space):
    random = np.random.default_rng(0)
    labels = random.integers(3, size=(8, *space))
    labels[3] %= 2  # A mask that lacks a class.
    target = np.eye(3, dtype=np.float32)[labels]
    target[MISSING] = -1
    if space:
        target[4, 0] = -1
    return target, random.normal(size=target.shape).astype(np.float32)


def survival():
    target = np.array([[-1, -1], [-1, -1], [1, -1], [1, 3], [0, 3], [-1, 9], [1, 0], [1, 3]], np.float32)
    return target, np.random.default_rng(0).normal(size=(8, 1)).astype(np.float32) * 30


def value_and_gradient(loss, target, prediction):
    prediction = tf.convert_to_tensor(prediction)
    with tf.GradientTape() as tape:
        tape.watch(prediction)
        value = batch_mean(loss(tf.convert_to_tensor(target), prediction))
    return value, tape.gradient(value, prediction)


@pytest.mark.parametrize("space", [(), (3, 4, 2)])
def test_cross_entropy_is_scikit_learns_over_the_labelled(space):
    target, logits = classes(*space)
    weights, loss = np.array([0.5, 1, 4]), CrossEntropy()
    assert loss.weigh_classes(weights)
    expected = []
    for truth, scores in zip(target.reshape(8, -1, 3), logits.reshape(8, -1, 3).astype(float), strict=True):
        if (known := truth.max(axis=1) > 0).any():
            labels = truth[known].argmax(axis=1)
            total = log_loss(
                labels, softmax(scores[known], axis=1), normalize=False, sample_weight=weights[labels], labels=range(3)
            )
            expected.append(total / len(labels))
    assert float(value_and_gradient(loss, target, logits)[0]) == pytest.approx(np.mean(expected), rel=1e-5)


@pytest.mark.parametrize(("background", "inverse_volume"), [(True, False), (False, False), (True, True)])
def test_soft_dice(background, inverse_volume):
    target, logits = classes(4, 5)
    expected = []
    for truth, scores in zip(np.delete(target, MISSING, 0), np.delete(logits, MISSING, 0), strict=True):
        known = truth.max(axis=-1) > 0
        pairs = list(zip(truth[known].T, softmax(scores[known], axis=1).T, strict=True))[0 if background else 1 :]
        losses = [1 - 2 * (y * p).sum() / (y + p).sum() if y.any() else 0 for y, p in pairs]
        shares = [1 / y.sum() if y.any() else 0 for y, _ in pairs] if inverse_volume else None
        expected.append(np.average(losses, weights=shares))
    value, _ = value_and_gradient(SoftDice(background, inverse_volume), target, logits)
    assert float(value) == pytest.approx(np.mean(expected), rel=1e-5)


def test_cox_with_ties_and_censoring():
    target, risk = survival()
    risk /= 30
    (event, time), h = np.delete(target, MISSING, 0).T, np.delete(risk, MISSING, 0)[:, 0].astype(float)
    at_risk = time[None] >= time[:, None]
    sums = at_risk @ np.exp(h)
    value, gradient = value_and_gradient(Cox(), target, risk)
    assert float(value) == pytest.approx(np.mean(-event * (h - np.log(sums))), rel=1e-5)
    expected = (np.exp(h) * ((event / sums) @ at_risk) - event) / len(h)
    np.testing.assert_allclose(np.delete(gradient, MISSING, 0)[:, 0], expected, atol=1e-6)


CASES = {"class": (CrossEntropy, classes), "mask": (SoftDice, lambda: classes(4, 5)), "survival": (Cox, survival)}


@pytest.mark.parametrize("kind", CASES)
def test_missing_labels_give_no_gradient(kind):
    loss, (target, prediction) = (make() for make in CASES[kind])
    gradient = value_and_gradient(loss, target, prediction)[1].numpy()
    assert np.isfinite(gradient).all() and gradient.any() and not gradient[MISSING].any()
    value, gradient = value_and_gradient(loss, np.full_like(target, -1), prediction)
    assert value == 0 and not gradient.numpy().any()


@pytest.mark.parametrize("kind", CASES)
def test_two_replicas_give_the_loss_and_gradient_of_one(kind):
    loss, (target, prediction) = (make() for make in CASES[kind])
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())
    halves = strategy.experimental_distribute_values_from_function(
        lambda context: [tf.split(array, 2)[context.replica_id_in_sync_group] for array in (target, prediction)]
    )
    run = tf.function(lambda: strategy.run(lambda half: value_and_gradient(loss, *half), (halves,)), autograph=False)
    values, gradients = zip(*strategy.experimental_local_results(run()), strict=True)
    value, gradient = value_and_gradient(loss, target, prediction)
    assert np.mean(values) == pytest.approx(float(value), rel=1e-5)
    np.testing.assert_allclose(np.concatenate(gradients) / 2, gradient, atol=1e-5)
