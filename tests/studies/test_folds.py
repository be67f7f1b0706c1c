"""Sweeps with folds: out-of-fold predictions, ranking by the mean, and ensembles."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import expkit
from benchmarks.histories.project import points
from tests.runs.line import START
from tests.runs_on_disk import csv_rows, flags, load
from tests.shrunk import SHRUNK

pytestmark = [pytest.mark.slow, pytest.mark.bare]

RANKED = ["sweep.folds=2", "sweep.metric='error'", "sweep.direction='min'"]


def test_each_example_is_predicted_by_the_model_that_never_saw_it(cli, workdir):
    START.write()
    command = [
        "--gin_file=line.gin",
        "--run_dir=cv",
        "--jobs=2",
        *flags(*RANKED, "sweep.grid={'LEARNING_RATE': [0.001, 0.1]}"),
    ]
    cli(*command)
    x, y = points(0, True)
    rows = csv_rows("cv/out_of_fold/LEARNING_RATE=0.1/out_of_fold.csv")
    assert list(rows[0]) == ["index", "fold", "y", "predicted_y"]
    assert [int(row["index"]) for row in rows] == list(range(8))
    np.testing.assert_allclose([float(row["y"]) for row in rows], y, rtol=1e-6)
    folds, predicted = (np.array([float(row[name]) for row in rows]) for name in ("fold", "predicted_y"))
    weights = np.zeros([2, 2])
    for fold, own in enumerate(weights):
        for _ in range(6):
            own -= 0.1 * 2 * x[folds != fold].T @ (x[folds != fold] @ own - y[folds != fold]) / 4
        np.testing.assert_allclose(predicted[folds == fold], x[folds == fold] @ own, atol=1e-5)
        error = np.abs(x @ own - y)[folds == fold].mean()
        assert load(f"cv/LEARNING_RATE=0.1,fold={fold}/result.json")["eval/error"] == pytest.approx(error, rel=1e-4)

    Path("a.npz").unlink()  # The config's own evaluation set is never opened.
    assert "0 to run" in cli(*command).stderr
    assert [(row["seeds eval/error"], row["notes"]) for row in csv_rows("cv/report.csv")] == [("2", "")] * 4
    np.savez("new.npz", x=np.eye(2, dtype="float32"))
    cli("--run_dir=cv", "--mode=predict", "--input=new.npz", "--output=out.npz")
    np.testing.assert_allclose(np.load("out.npz")["y"], weights.mean(axis=0), atol=1e-5)


def test_a_classifiers_table_has_paths_and_classes_and_its_ensemble_averages_probabilities(cli, workdir):
    command = ["--gin_file=classify_folder.gin", "--run_dir=cv", *SHRUNK["classify_folder.gin"].flags(workdir)]
    command += flags("sweep.folds=2", "Experiment.eval_every_epochs=None", "Experiment.eval_steps=None")
    cli(*command, "--jobs=2")
    rows = csv_rows("cv/out_of_fold/base/out_of_fold.csv")
    assert [row["path"] for row in rows] == sorted(
        p.relative_to("photos").as_posix() for p in Path("photos").glob("*/*")
    )
    assert all(row["label"] == row["path"].partition("/")[0] for row in rows)
    for fold in "01":
        hits = [row["label"] == row["class"] for row in rows if row["fold"] == fold]
        assert load(f"cv/fold={fold}/result.json")["eval/label_top_1_accuracy"] == pytest.approx(np.mean(hits))
        expkit.run(mode="predict", run_dir=f"cv/fold={fold}", input="photos", output=f"{fold}.csv")
    cli(*command, "--mode=predict", "--input=photos", "--output=both.csv")
    chances = {name: [float(row["probability_cat"]) for row in csv_rows(f"{name}.csv")] for name in ("0", "1", "both")}
    np.testing.assert_allclose(chances["both"], np.mean([chances["0"], chances["1"]], axis=0), atol=1e-6)


def test_scans_are_cross_validated_by_subject(cli, workdir):
    cli(
        "--gin_file=medical.gin",
        "--run_dir=cv",
        "--jobs=2",
        *SHRUNK["medical.gin"].flags(workdir),
        *flags("sweep.folds=2"),
    )
    rows = csv_rows("cv/out_of_fold/base/out_of_fold.csv")
    assert [(row["path"], float(row["label/stained"])) for row in rows] == [
        (f"{n}_patch_0.hdf5", n % 2) for n in range(6)
    ]
    np.savez("new.npz", feature=np.zeros([1, 6, 6, 1], "float32"))
    cli("--run_dir=cv", "--mode=predict", "--input=new.npz", "--output=out.npz")
    out = np.load("out.npz")
    np.testing.assert_array_equal(out["mask_class"], out["mask_probabilities"].argmax(axis=-1))


def test_only_the_best_settings_folds_meet_the_test_set_and_only_once(cli, workdir):
    rng = np.random.default_rng(0)
    rows = [f"{x},{int(x + noise > 0)}" for x, noise in rng.normal(size=(200, 2))]
    Path("rows.csv").write_text("\n".join(["x,y", *rows]))
    command = ["--gin_file=table.gin", "--run_dir=cv", *flags("TABLE='rows.csv'", "TARGET='y'", "sweep.folds=2")]
    command += flags("dataset.table.test_fraction=0.3", "sweep.grid={'LEARNING_RATE': [1e-9, 0.01]}")
    command += flags("sweep.metric='brier'", "Experiment.train_epochs=4", "Experiment.threshold_for='f1'")
    assert "Ensemble of 2 runs" in cli(*command).stdout
    files = sorted(Path("cv").glob("*/**/predictions/test.parquet"))
    assert [file.parts[1] for file in files] == ["LEARNING_RATE=0.01,fold=0", "LEARNING_RATE=0.01,fold=1"]
    first, second = map(pd.read_parquet, files)
    expected = roc_auc_score(first.label == "1", first.probability_1 + second.probability_1)
    assert load("cv/report_ensemble.json")[0]["scores"]["test/auc"] == pytest.approx(expected)
    written = [file.stat().st_mtime_ns for file in files]
    assert "Ensemble of 2 runs" in cli(*command).stdout
    assert written == [file.stat().st_mtime_ns for file in files]
