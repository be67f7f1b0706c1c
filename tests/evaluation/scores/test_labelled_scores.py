import itertools

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import softmax
from sklearn import metrics

from expkit.evaluation.scores import Accuracy, Auc, Concordance, Dice, Scored, Sensitivity, Specificity
from expkit.statistics import estimates
from tests.evaluation.scores import ranking


def figures(score, target, prediction, batch):
    metric = Scored(score)
    for start in range(0, len(target), batch):
        parts = metric.measure(*(tf.constant(a[start : start + batch], tf.float32) for a in (target, prediction)))
        metric.update({key: values.numpy() for key, values in parts.items()})
    return metric.result()


def labelled(classes, *shape):
    random = np.random.default_rng(1)
    labels = random.integers(classes, size=shape)
    target = np.eye(classes)[labels]
    logits = np.round(target + random.normal(size=target.shape))  # Rounded, for ties.
    target[::5] = -1
    return labels, target, logits


@pytest.mark.parametrize("batch", [7, 60])
@pytest.mark.parametrize("classes", [2, 3])
def test_class_scores_match_their_references(classes, batch):
    labels, target, logits = labelled(classes, 60)
    known = target.max(axis=1) > 0
    true, chosen, probabilities = labels[known], logits[known].argmax(axis=1), softmax(logits[known], axis=1)
    positives = [1] if classes == 2 else range(classes)
    expected = {
        Accuracy: metrics.accuracy_score(true, chosen),
        Auc: np.mean([ranking.auc(true == c, probabilities[:, c]) for c in positives]),
        Sensitivity: np.mean([metrics.recall_score(true == c, chosen == c) for c in positives]),
        Specificity: np.mean([metrics.recall_score(true != c, chosen != c) for c in positives]),
    }
    for score, value in expected.items():
        assert figures(score(), target, logits, batch)[score.name] == pytest.approx(value, abs=1e-12)


@pytest.mark.parametrize(("batch", "rounded"), [(4, False), (11, True)])
def test_dice_is_the_f1_of_each_mask(batch, rounded):
    labels, target, logits = labelled(3, 11, 3, 4, 2)
    labels[1], target[1], logits[1] = 0, [1, 0, 0], [5, 0, 0]  # Empty against empty.
    known = np.arange(11) % 5 > 0
    true = labels[known].reshape(8, -1)
    found = softmax(logits, axis=-1) > 0.5 if rounded else np.eye(3, dtype=bool)[logits.argmax(axis=-1)]
    found = found[known].reshape(8, -1, 3)
    each = [metrics.f1_score(true[i] == c, found[i, :, c], zero_division=1) for i in range(8) for c in (1, 2)]
    pooled = [metrics.f1_score(true.ravel() == c, found[..., c].ravel()) for c in (1, 2)]
    result = figures(Dice(rounded=rounded), target, logits, batch)
    assert (result["dice"], result["dice/pooled"]) == pytest.approx((np.mean(each), np.mean(pooled)))


@pytest.mark.parametrize("batch", [3, 40])
def test_concordance_is_harrells(batch):
    random = np.random.default_rng(2)
    target = np.stack([random.integers(2, size=40), random.integers(6, size=40)], axis=1)
    risk = random.integers(4, size=(40, 1)) - target[:, 1:]
    target[::7] = -1
    cases = [(event, time, h) for (event, time), (h,) in zip(target, risk, strict=True) if event >= 0]
    pairs = [
        (np.sign(a[2] - b[2]) + 1) / 2
        for a, b in itertools.permutations(cases, 2)
        if a[0] and (a[1], 0) < (b[1], 1 - b[0])
    ]
    assert figures(Concordance(), target, risk, batch) == {"concordance": pytest.approx(np.mean(pairs))}


def test_what_is_undefined_is_nan():
    target, logits = np.array([[1, 0], [1, 0], [-1, -1]]), np.zeros((3, 2))
    assert np.isnan(figures(Auc(), target, logits, 3)["auc"])
    assert np.isnan(figures(Sensitivity(), target, logits, 3)["sensitivity"])
    assert np.isnan(figures(Accuracy(), target, logits * np.nan, 3)["accuracy"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("truth", "scores", "expected"),
    [
        ([1, 0, 1, 0], [3, 2, 2, 1], (7 / 8, 5 / 6)),
        ([1, 0, 0, 0], [5, 5, 5, 5], (1 / 2, 1 / 4)),
        ([1, 1], [1, 2], (np.nan, 1)),
        ([0, 0], [1, 2], (np.nan, np.nan)),
        ([], [], (np.nan, np.nan)),
        ([0, 1], [1, np.nan], (np.nan, np.nan)),
        ([0, 1], [1, np.inf], (np.nan, np.nan)),
    ],
)
def test_ranking_scores_with_ties_absent_classes_and_broken_outputs(truth, scores, expected):
    found = [
        score(np.array(truth, bool), np.array(scores, float)).value
        for score in (estimates.auc, estimates.average_precision)
    ]
    np.testing.assert_allclose(found, expected)
