"""Stored predictions, and a threshold and temperature on their way from validation data to the export."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.special
import tensorflow as tf
from sklearn import metrics

import expkit
from expkit.evaluation import heads
from expkit.runs import contents, predictions
from expkit.runs.directory import RunDirectory

pytestmark = pytest.mark.slow

TABLE = ["TABLE='patients.csv'", "TARGET='state'", "dataset.table.test_fraction=0.3", "Experiment.train_epochs=2"]
FITTED = [
    "Experiment.calibrate=True",
    "Experiment.threshold_for={'sensitivity': 0.9}",
    "Experiment.positive_class='ill'",
]


@pytest.fixture
def patients(workdir):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"patient": [f"p{row // 2}" for row in range(600)], "a": rng.normal(size=600), "b": rng.normal(size=600)}
    )
    table["state"] = np.where(2 * table.a + rng.normal(size=600) > 2, "ill", "well")
    table.to_csv("patients.csv", index=False)
    return table


def exported(table):
    serve = tf.saved_model.load("run/export/saved_model").signatures["serving_default"]
    return {
        key: own.numpy() for key, own in serve(**{key: tf.constant(table[key], tf.float32) for key in "ab"}).items()
    }


def test_a_fit_on_validation_data_reaches_the_test_scores_predict_and_the_export(patients, monkeypatch):
    monkeypatch.setattr(heads, "_BLOCK_BYTES", 200)
    monkeypatch.setattr(predictions, "_CELLS_AT_ONCE", 2000)
    small = [*TABLE, "Experiment.eval_batch_size=32"]
    scores = expkit.run("table.gin", [*small, *FITTED], "train", "run")
    valid, test = expkit.predictions("run"), expkit.predictions("run", "test")
    rows = patients.iloc[[int(name.split()[-1]) - 1 for name in test.path]]
    assert (list(test.label), list(test.group)) == (list(rows.state), list(rows.patient))
    assert test.unit.nunique() == test.group.nunique() < len(test) == scores["test/examples"]

    assert scores["eval/sensitivity"] >= 0.9 and "test/fitted_threshold" not in scores
    assert scores["eval/fitted_threshold"] < np.quantile(valid.probability_ill[valid.label == "ill"], 0.15)
    is_ill, is_flagged = test.label == "ill", test.probability_ill >= scores["eval/fitted_threshold"]
    assert list(test["class"] == "ill") == list(is_flagged) != list(test.probability_ill > 0.5)
    expected = {
        "accuracy": metrics.accuracy_score(is_ill, is_flagged),
        "sensitivity": metrics.recall_score(is_ill, is_flagged),
        "auc": metrics.roc_auc_score(is_ill, test.probability_ill),
        "average_precision": metrics.average_precision_score(is_ill, test.probability_ill),
        "brier": metrics.brier_score_loss(is_ill, test.probability_ill),
    }
    assert {name: scores[f"test/{name}"] for name in expected} == pytest.approx(expected, rel=1e-5)

    rows.to_csv("new.csv", index=False)
    expkit.run(mode="predict", run_dir="run", input="new.csv", output="out.csv")
    written, served = pd.read_csv("out.csv"), exported(rows)
    assert list(written["class"]) == list(test["class"]) == [("ill", "well")[own] for own in served["class_id"]]
    tempered = scipy.special.softmax(served["logits"] / scores["eval/fitted_temperature"], axis=1)[:, 0]
    for chances in (written.probability_ill, test.probability_ill, served["probabilities"][:, 0]):
        np.testing.assert_allclose(chances, tempered, atol=1e-5)
    assert contents.divided(RunDirectory("run"))[1] == []
    with pytest.raises(expkit.UsageError, match="No threshold or temperature has been fitted"):
        expkit.run(None, ["Experiment.threshold_for='f1'"], "predict", "run", input="new.csv", output="out.csv")

    # The finished run drops its fit without training, and keeps the earlier predictions aside.
    plain = expkit.run("table.gin", [*small, "Experiment.metrics=[@metric.auc]"], "train_then_eval", "run")
    assert plain["test/auc"] == pytest.approx(scores["test/auc"]) and "eval/fitted_threshold" not in plain
    served = exported(rows)
    np.testing.assert_array_equal(served["class_id"], served["logits"].argmax(axis=1))
    assert len(list(Path("run/set_aside").glob("*/predictions/*.parquet"))) == 2


def test_nothing_is_fitted_on_a_test_split(patients):
    with pytest.raises(expkit.UsageError, match="no set that is not a test split"):
        expkit.run("table.gin", [*TABLE, *FITTED, "dataset.table.validation_fraction=0"], "train", "run")
