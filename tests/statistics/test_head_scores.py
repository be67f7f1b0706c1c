"""A head's scores against scikit-learn, their influences against its weighted scores, and what is fitted."""

import numpy as np
import pytest
import scipy.special
from sklearn import metrics
from sklearn.calibration import calibration_curve

from expkit.errors import UsageError
from expkit.statistics.fitting import Fitting
from expkit.statistics.head import Head
from expkit.statistics.predicted import Predicted

BINARY, THREE, LABELS = Head("class", ("no", "yes")), Head("class", tuple("abc")), Head("labels", tuple("abc"))


def drawn(head, examples=300, sureness=1.0):
    """Returns the truth, and logits with ties that are calibrated once they are divided by `sureness`."""
    rng = np.random.default_rng(0)
    logits = np.round(rng.normal(size=(examples, len(head.names))) * 1.5, 1) - np.arange(len(head.names))
    if head.kind == "labels":
        return (rng.random(logits.shape) < scipy.special.expit(logits)).astype(float), logits * sureness
    return (logits + rng.gumbel(size=logits.shape)).argmax(axis=1), logits * sureness


def predicted(head, truth, outputs):
    return Predicted(head, truth.reshape(len(truth), -1).T.__getitem__, outputs.T.__getitem__)


def decided(score, **options):
    return lambda y, p, w: score(y, p.argmax(axis=1), sample_weight=w, **options)


def of_rest(score):
    return lambda y, p, w: score(np.eye(3)[y] if y.ndim == 1 else y, p, sample_weight=w)


def of_second(score):
    return lambda y, p, w: score(y, p[:, 1], sample_weight=w)


REFERENCES = [
    (BINARY, "auc", of_second(metrics.roc_auc_score)),
    (BINARY, "average_precision", of_second(metrics.average_precision_score)),
    (BINARY, "brier", of_second(metrics.brier_score_loss)),
    (BINARY, "sensitivity", decided(metrics.recall_score)),
    (BINARY, "specificity", decided(metrics.recall_score, pos_label=0)),
    (THREE, "brier", lambda y, p, w: np.average(np.square(p - np.eye(3)[y]).sum(axis=1), weights=w)),
    (THREE, "accuracy", decided(metrics.accuracy_score)),
    (THREE, "balanced_accuracy", decided(metrics.balanced_accuracy_score)),
    (THREE, "macro_f1", decided(metrics.f1_score, average="macro")),
    (THREE, "macro_precision", decided(metrics.precision_score, average="macro")),
    *((head, "auc", of_rest(metrics.roc_auc_score)) for head in (THREE, LABELS)),
    *((head, "average_precision", of_rest(metrics.average_precision_score)) for head in (THREE, LABELS)),
    (LABELS, "brier", of_rest(metrics.mean_squared_error)),
    *(
        (Head("values", tuple("abc")), name, of_rest(score))
        for name, score in (
            ("mae", metrics.mean_absolute_error),
            ("rmse", metrics.root_mean_squared_error),
            ("r2", metrics.r2_score),
        )
    ),
]


@pytest.mark.parametrize(("head", "name", "reference"), REFERENCES)
def test_a_score_and_its_influences_are_those_of_the_weighted_reference(head, name, reference):
    truth, logits = drawn(LABELS if head.kind == "values" else head)
    outputs, ones = head.probabilities(logits), np.ones(len(truth))
    value, influence = predicted(head, truth, outputs).estimate(name)
    exact = outputs.astype(float)
    assert value == pytest.approx(reference(truth, exact, ones), rel=1e-6)
    change = np.random.default_rng(1).normal(size=len(truth))
    up, down = (reference(truth, exact, ones + sign * 1e-4 * change) for sign in (1, -1))
    assert influence @ change == pytest.approx((up - down) / 2e-4, rel=1e-4)


@pytest.mark.parametrize("head", [BINARY, THREE])
def test_the_calibration_error_weighs_the_gaps_of_the_calibration_curve(head):
    truth, logits = drawn(head, sureness=3)
    outputs = head.probabilities(logits)
    happened, chances = (truth, outputs[:, 1]) if head.is_binary else (outputs.argmax(1) == truth, outputs.max(1))
    frequency, mean = calibration_curve(happened, chances, n_bins=15)
    sizes = np.histogram(chances, 15, (0, 1))[0]
    expected = np.average(np.abs(frequency - mean), weights=sizes[sizes > 0])
    assert predicted(head, truth, outputs).scores()["calibration_error"] == pytest.approx(expected, rel=1e-5)


def test_unknown_truths_do_not_count_and_a_diverged_model_has_no_score():
    truth, logits = drawn(BINARY)
    outputs = BINARY.probabilities(logits)
    partly = predicted(BINARY, np.where(np.arange(300) < 100, -1, truth), outputs)
    assert partly.scores() == pytest.approx(predicted(BINARY, truth[100:], outputs[100:]).scores())
    outputs[7] = np.nan
    assert np.isnan(list(predicted(BINARY, truth, outputs).scores().values())).all()


@pytest.mark.parametrize("head", [BINARY, THREE, LABELS])
def test_the_temperature_undoes_overconfidence(head):
    assert Fitting(calibrate=True).fit(head, *drawn(head, 20_000, sureness=3)).temperature == pytest.approx(3, rel=0.04)


@pytest.mark.parametrize("positive", [0, 1])
def test_thresholds_are_those_of_the_reference_curves(positive):
    truth, logits = drawn(BINARY)
    outputs, is_positive = BINARY.probabilities(logits), truth == positive

    def flagged(wanted):
        decision = Fitting(threshold_for=wanted, positive_class=BINARY.names[positive]).fit(BINARY, truth, logits)
        return BINARY.decide(outputs, decision) == positive

    precision, recall, levels = metrics.precision_recall_curve(is_positive, outputs[:, positive])
    assert metrics.f1_score(is_positive, flagged("f1")) == pytest.approx(
        max(2 * precision * recall / (precision + recall + 1e-12))
    )
    np.testing.assert_array_equal(
        flagged({"sensitivity": 0.9}), outputs[:, positive] >= levels[recall[:-1] >= 0.9].max()
    )


@pytest.mark.parametrize(
    ("settings", "head", "message"),
    [
        ({"threshold_for": {"sensitivity": 90}}, BINARY, "a share such as"),
        ({"threshold_for": "f1"}, THREE, "two classes"),
        ({"threshold_for": "f1"}, Head("class", ("cancer", "healthy")), "to 'cancer' or 'healthy'"),
        ({"positive_class": "yse"}, BINARY, "no class 'yse'"),
        ({"calibrate": True}, Head("values", ("y",)), "needs a classifier"),
    ],
)
def test_what_cannot_be_fitted_is_refused(settings, head, message):
    with pytest.raises(UsageError, match=message):
        Fitting(**settings).check([head])
