"""What each page of the manual says will come of its examples.

A function is named after its page. It runs in the directory in which tests/test_docs.py has run that page's examples,
and gets what each of their blocks has printed.
"""

import re
from pathlib import Path

import nibabel
import numpy as np
import pytest

import expkit
from tests.runs_on_disk import csv_rows, evaluated, exported, holding, load, rows, settings, tensors, trials

ACCURACY = "eval/label_top_1_accuracy"


def of(page):
    return globals()[Path(page).stem.lower().replace("-", "_")]


def only(pattern):
    (path,) = Path().glob(pattern)
    return path


def result(run):
    return load(Path(run, "result.json"))


def attempts(run):
    return load(Path(run, "run.json"))["attempts"]


def having(key, value):
    """Returns the one run that has this setting."""
    (run,) = (file.parent for file in Path().glob("runs/*/run.json") if settings(file.parent).get(key) == value)
    return run


def shapes(run):
    return {array.shape for name, array in tensors(run).items() if name.startswith("model:")}


def shown(metric, text):
    """Returns the value that a summary gives for `metric`, to within its rounding."""
    return pytest.approx(float(re.findall(rf"^ *{metric} +(\S+)", text, re.MULTILINE)[-1]), rel=1e-3)


def readme(printed):
    run = only("runs/simclr-*")
    assert result(run)["test/label_top_1_accuracy"] == shown("test/label_top_1_accuracy", printed[0])
    assert str(run / "export/saved_model") in printed[0]


def tutorial(printed):
    assert "Check passed" in printed[3]
    tuned, final = trials("runs/paper/tune"), trials("runs/paper/paper")
    assert (len(tuned), len(final)) == (2, 6)
    best = max(tuned, key=lambda run: result(run)[ACCURACY])
    assert {settings(run)["Experiment.learning_rate"] for run in final} == {settings(best)["Experiment.learning_rate"]}
    assert all((64, int(settings(run)["model.wide.width"])) in shapes(run) for run in final)
    assert all(Path("runs/paper", name).exists() for name in ("report.html", "table.tex", "report_scores.pdf"))
    assert "8 done" in printed[5] and "2 to do" in printed[5]
    assert printed[6].count("identical: ") == 2 and "2 of 2 cell(s) hold" in printed[6]


def jobs(printed):
    assert Path("runs/figure/figure/base/output/accuracy.png").exists()
    assert len(trials("runs/figure/train")) == 2
    assert [result(run)["loss"] for run in trials(only("runs/script-*"))] == pytest.approx([0.04, 0, 0.36])


def secrets(printed):
    assert "dataset.private_digits.token = '***'" in Path("runs/private/config.gin").read_text()
    assert not holding("hf_a1b2c3d4", "runs") and result("runs/private")


def changes(printed):
    old = Path("runs/rate/set_aside/1-restart")
    assert [settings(run)["Experiment.learning_rate"] for run in (old, "runs/rate")] == ["0.01", "0.003"]
    assert [attempt["first_step"] for attempt in attempts("runs/rate")] == [0]
    (row,) = csv_rows(old / "report.csv")
    assert float(row["eval/loss"]) == pytest.approx(result(old)["eval/loss"])
    assert result(old)["eval/loss"] != result("runs/rate")["eval/loss"]


def classification(printed):
    run = only("runs/regularised-*")
    assert load(run / "export/saved_model/export.json")["class_names"] == ["lime", "plum"]
    assert result(run)["eval/examples"] == 4  # A fifth of the images.
    assert (8, 8, 3, 48) in shapes(run)


def cluster(printed):
    (mirrored,), (local,) = attempts(only("runs/simclr-*")), attempts("runs/two")
    assert [(attempt["replicas"], attempt["workers"]) for attempt in (mirrored, local)] == [(2, 1), (2, 2)]
    assert result("runs/two") == pytest.approx(result(only("runs/simclr-*")), abs=1e-4)


def configs(printed):
    slower = only("runs/slower-*")
    assert (settings(slower)["task.simclr.temperature"], rows(slower)[-1]["step"]) == ("0.2", 10)
    assert settings(slower)["Experiment.learning_rate"] == "0.01"
    assert rows(only("runs/simclr-*"))[-1]["learning_rate"] == pytest.approx(0.02)


def dask(printed):
    logs = [Path(f"runs/seeds/seed={seed}/logs/command.log").read_text() for seed in range(3)]
    assert logs == ["0\n", "1\n", "2\n"]


def data(printed):
    """Its blocks only define data sets."""
    assert printed == ["", ""]


def export(printed):
    files = {"saved_model", "model.keras", "model.onnx", "model_int8.tflite"}
    assert files <= {path.name for path in Path("runs/digits/export").iterdir()}
    assert load("runs/digits/export/saved_model/export.json")["step"] == 2
    predictions = csv_rows("predictions.csv")
    assert len(predictions) == 2
    assert f"[b'{predictions[0]['class']}' b'{predictions[1]['class']}']" in printed[1]
    assert sum(float(predictions[0][f"probability_{digit}"]) for digit in range(10)) == pytest.approx(1, abs=1e-4)


def fine_tuning(printed):
    parent, child = tensors("runs/pretrained"), tensors(only("runs/simclr_linear_eval-*"))
    frozen = [name for name in child if name.startswith("model:") and "block" in name]
    assert frozen
    for name in frozen:
        (same,) = (
            own
            for own in parent
            if own.startswith("model:") and own.endswith("/".join(name.split("/")[-2:]).removeprefix("model:"))
        )
        np.testing.assert_array_equal(child[name], parent[same])
    assert child["model:classifier/kernel"].any()  # It begins at zero.


def gpus(printed):
    assert "Check passed" in printed[0] and "Experiment.global_batch_norm = False" in printed[0]


def images(printed):
    assert [path.suffix for path in Path("runs/checks").iterdir()] == [".png"]


def keras(printed):
    run = only("runs/after-*")
    assert any(128 in shape for shape in shapes(run))
    assert result(run)["eval/accuracy"] > 0.8


def medical(printed):
    scans()
    assert len(list(Path("Samples").glob("*/*.hdf5"))) == 256
    assert len({path.name.partition("_")[0] for path in Path("Samples").glob("*/*.hdf5")}) == 64
    tissue = result(only("runs/tissue-*"))
    assert "eval/mask_accuracy" in tissue
    assert tissue["eval/loss"] == pytest.approx(tissue["eval/mask_loss"] + 0.5 * tissue["eval/stained_loss"], rel=1e-4)


def methods(printed):
    assert result(only("runs/simclr-*"))["eval/knn_accuracy"] == shown("eval/knn_accuracy", printed[0])


def mt3(printed):
    run = only("runs/mt3-*")
    own, overridden = result(run), result(only("runs/mt3-*/evals/*"))
    assert "eval/accuracy_after_2" in overridden.keys() - own.keys()
    assert overridden["eval/accuracy_after_0"] == own["eval/accuracy_after_0"]
    assert len(attempts(run)) == 1


def notebooks(printed):
    by_seed = [having("Experiment.seed", seed) for seed in "01"]
    assert re.findall(r"^[\d.]+$", printed[0], re.MULTILINE) == [str(result(run)[ACCURACY]) for run in by_seed]
    assert [len(attempts(run)) for run in by_seed] == [1, 1]


def own_task(printed):
    assert "Check passed" in printed[0]
    full = having("Experiment.eager", "False")
    assert rows(full)[-1]["step"] == 300 and result(full)["eval/accuracy"] > 0.9
    assert rows(having("Experiment.eager", "True"))[-1]["step"] == 3


def restoration(printed):
    assert {"eval/psnr", "test/psnr"} <= result("runs/clouds").keys()
    assert load("runs/clouds/best/best.json")["value"] == min(row["eval/loss"] for row in rows("runs/clouds"))
    assert "on 120 examples" in printed[0]


def runs(printed):
    assert len(attempts("runs/simclr")) == 1
    assert evaluated("runs/simclr") == [2]
    assert load("runs/watchful/best/best.json")["value"] == result("runs/watchful")[ACCURACY]
    assert "Experiment.actions" in printed[3]
    assert load("runs/simclr/marks.json") == {"tags": ["baseline"], "notes": ["Sent to the workshop."]}
    assert "#baseline Note: Sent to the workshop." in printed[3]
    copy = only("drive/backup/*")
    assert load(copy / "run.json") == load(Path("runs", copy.name, "run.json"))


def scans():
    cases = sorted(Path("Phantoms/imagesTs").iterdir())
    for scan in cases:
        mask = nibabel.load(Path("masks", scan.name))
        assert mask.shape == nibabel.load(scan).shape
        assert set(np.unique(mask.dataobj)) <= {0, 1, 5}
    outcomes = csv_rows("outcomes.csv")
    assert len(outcomes) == len(cases) > 0
    assert {row["size_class"] for row in outcomes} <= {"small", "large"}


def predictions(printed):
    scores = result("runs/screening")
    assert scores["eval/sensitivity"] >= 0.9 and scores["eval/fitted_temperature"] > 0 and "test/auc" in scores
    assert Path("runs/screening/predictions/test.parquet").exists()


def scores(printed):
    assert (result("runs/overlap")["eval/examples"], result("runs/overlap")["eval/left_out"]) == (297, 100)
    assert len(csv_rows(only("runs/overlap/details/*/eval/left_out.csv"))) == 100


def simclr(printed):
    assert not any("classifier" in name for name in tensors(only("runs/leaves-*")))  # The folder has no classes.
    assert printed[2].startswith("(2, 4) ")


def tables(printed):
    predicted = [float(row["prediction"]) for row in csv_rows("rents.csv")]
    assert len(predicted) == 500
    assert result("runs/rent")["eval/mae"] == shown("eval/mae", printed[1])
    assert 200 < float(re.search(r"\[([\d.]+)\]", printed[2])[1]) < 1540  # The range of the rents.


def trackers(printed):
    assert only("runs/tracked/.expkit/wandb/offline-*/*.wandb").stat().st_size
    assert "may not have" not in printed[0]


def studies(printed):
    pretrained, linear, baseline = (trials(f"runs/study/{stage}") for stage in ("pretrain", "linear", "classify"))
    assert [settings(run)["task.simclr.temperature"] for run in pretrained] == ["0.1", "0.5"]
    assert [attempts(run)[0]["parent"]["run_id"] for run in linear] == [
        load(run / "run.json")["id"] for run in pretrained
    ]
    assert {settings(run)["Experiment.learning_rate"] for run in linear} == {"0.01"}  # The status has changed nothing.
    reported = {row["run"]: float(row[ACCURACY]) for row in csv_rows("runs/study/report.csv")}
    everything = [*pretrained, *linear, *baseline]
    assert reported == pytest.approx({f"{run.parent.name}/{run.name}": result(run)[ACCURACY] for run in everything})
    best = max(linear, key=lambda run: result(run)[ACCURACY])
    assert sorted(exported("runs/study")) == sorted([*baseline, best])
    searches_and_folds()


def sharing(printed):
    (printed,) = printed
    assert printed.count("identical: ") == 2 and "2 of 2 cell(s) hold" in printed
    assert not Path("checked/rerun").exists()


def searches_and_folds():
    assert sorted(load(run / "run.json")["status"] for run in trials("runs/search")) == [
        "completed",
        "paused",
        "paused",
    ]

    held_out = csv_rows(only("runs/folds/out_of_fold/*/out_of_fold.csv"))
    assert sorted(int(row["index"]) for row in held_out) == list(range(1102))
    assert {row["fold"] for row in held_out} == {"0", "1"}
    blank = np.zeros([3, 8, 8, 1], np.uint8)
    mean = np.mean([expkit.load(run).predict(image=blank)["probabilities"] for run in trials("runs/folds")], axis=0)
    written = [[float(row[f"probability_{digit}"]) for digit in range(10)] for row in csv_rows("new.csv")]
    np.testing.assert_allclose(written, mean, atol=1e-5)
