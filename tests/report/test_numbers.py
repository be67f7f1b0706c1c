"""What is averaged, what is ranked, and what is kept out of both."""

import math

import numpy as np
import pytest

from expkit import report
from expkit.report import curves
from expkit.report.run import Curve
from expkit.runs.origin import Training
from expkit.runs.record import Record
from expkit.runs.results import Results
from tests.report.written import ACCURACY, run, setting, sweep

DONE = "completed"


def test_a_sweep_shows_final_and_best_values_means_and_the_best_trial(tmp_path, compare):
    trials = [(0.1, 0, DONE, 0.99, 0.5), (0.1, 1, DONE, 0.1, 0.9), (2, 0, DONE, 0.1, 0.7), (2, 1, DONE, 0.1, 0.8)]
    sweep(tmp_path, trials)
    text, rows = compare()
    assert "RATE=0.1,seed=0 completed 20 0.1 0 0.5 0.99 at 10" in text
    assert "batch_size" not in text and "learning_rate" not in text
    assert "Best trial: 0.9 RATE=0.1,seed=1" in text
    assert "Best mean: 0.75 ± 0.071 RATE=2" in text
    assert "higher is better, according to the sweep" in text
    row = rows["RATE=0.1,seed=0"]
    assert [row[kind + ACCURACY] for kind in ("", "best ", "best step ", "seeds ")] == ["0.5", "0.99", "10", "2"]
    assert float(row[f"deviation {ACCURACY}"]) == pytest.approx(np.std([0.5, 0.9], ddof=1))


@pytest.mark.parametrize(
    ("trial", "status"),
    [
        (("pruned", 0.99), "pruned"),
        (("failed", 0.99), "failed"),
        (("preempted", 0.99), "preempted"),
        (("running", 0.99), "killed"),
        ((DONE, 0.99, None), DONE),
        ((None,), "not started"),
        (("failed",), "failed"),
    ],
)
def test_what_is_not_final_is_neither_averaged_nor_ranked(tmp_path, compare, trial, status):
    sweep(tmp_path, [(0.1, 0, DONE, 0.5), (0.1, 1, DONE, 0.7), (0.1, 2, *trial)])
    text, rows = compare()
    assert f"0.6 ± 0.14 (2 of 3 seeds{', 1 failed' if status == 'failed' else ''})" in text
    assert "Best trial: 0.7 " in text and "Only 2 of 3 runs" in text
    assert ("(0.99)" in text) == (0.99 in trial)
    row = rows["RATE=0.1,seed=2"]
    assert (row["status"], row[ACCURACY], row[f"mean {ACCURACY}"]) == (status, "", "")
    assert f"RATE=0.1,seed=2/{ACCURACY}" not in report.write(tmp_path)


def test_a_diverged_seed_spoils_its_mean_and_never_wins(tmp_path, compare):
    trials = [(1, 0, DONE, 0.2, math.nan), (1, 1, DONE, 0.2, 0.1), (2, 0, DONE, 0.4, 0.4), (2, 1, DONE, 0.4, 0.4)]
    sweep(tmp_path, trials, "accuracy", "min")  # The sweep's word beats the name.
    text, rows = compare()
    assert rows["RATE=1,seed=1"][f"mean {ACCURACY}"] == "nan"
    assert "Best trial: 0.1 " in text and "Best mean: 0.4 ± 0 RATE=2" in text


def test_only_seeds_of_the_same_training_are_averaged(tmp_path, compare):
    run(tmp_path / "a", 0.5)
    run(tmp_path / "b", 0.7, seed=1, git={"commit": "f00"})
    run(tmp_path / "b_again", 0.7, seed=1)
    run(tmp_path / "added", 0.1, seed=2, settings={"model.x.depth": "3"})
    run(tmp_path / "tuned", 0.1, seed=3, parent={"run_id": "1", "run_dir": "gone", "step": 5})
    record = Record.read(changed := run(tmp_path / "changed", 0.1, 0.1, seed=4))
    change = {"step": 10, "key": "Experiment.learning_rate", "old": "9", "new": "0.1"}
    record.origin = Training(record.id, record.settings, [change]).as_json()
    record.begin_attempt(10, {})
    record.step = 20
    record.end_attempt(DONE)
    record.write(changed)
    text, rows = compare()
    assert (rows["a"][f"mean {ACCURACY}"], rows["a"][f"seeds {ACCURACY}"]) == ("0.6", "2")
    assert "It repeats b" in text and "another git commit" in text and "learning_rate was 9 until step 10" in text


def test_a_default_that_an_older_run_lacks_is_no_difference(tmp_path, compare):
    run(tmp_path / "old", 0.5)
    run(tmp_path / "new", 0.7, seed=1, settings={"Experiment.novelty": setting("None", default=True)})
    text, _ = compare()
    assert "novelty" not in text and "0.6 ± 0.14" in text


KEEP_LOWEST = {"a/action.keep_best.metric": "'odd'", "a/action.keep_best.direction": "'min'"}


@pytest.mark.parametrize(
    ("metric", "settings", "verdict"),
    [
        ("eval/loss", {}, "Best run: 1 low\n Final eval/loss; lower is better, judging by its name."),
        ("eval/label_top_1_accuracy", {}, "Best run: 2 high"),
        ("eval/accuracy_drop", {}, "No best run"),
        ("eval/negative_loss", {}, "No best run"),
        ("eval/odd", KEEP_LOWEST, "Best run: 1 low\n Final eval/odd; lower is better, according to keep_best."),
    ],
)
def test_a_direction_is_never_guessed(tmp_path, compare, metric, settings, verdict):
    run(tmp_path / "low", 1, metric=metric, settings=settings)
    run(tmp_path / "high", 2, rate=1, metric=metric, settings=settings)
    text, rows = compare()
    assert verdict in text
    assert (f"best {metric}" in rows["low"]) == verdict.startswith("Best")


def test_runs_scored_on_other_data_are_not_ranked(tmp_path, compare):
    for split in ("test", "train"):
        run(tmp_path / split, 0.5, settings={"eval/dataset.digits.split": setting(repr(split), "evaluation")})
    assert "No best run\n The runs are scored differently (eval/dataset.digits.split)" in compare()[0]


def test_each_sweep_of_a_folder_has_its_own_best(tmp_path, compare):
    sweep(tmp_path / "up", [(1, 0, DONE, 0.1), (2, 0, DONE, 0.2)], "odd", "max")
    sweep(tmp_path / "deep/down", [(1, 1, DONE, 0.3), (2, 1, DONE, 0.4)], "odd", "min")
    (tmp_path / "latest").symlink_to("up")
    (tmp_path / "deep/back").symlink_to("..")
    text, rows = compare()
    assert len(rows) == 4 and "disagree on the direction of eval/odd" in text
    assert "Best trial of up: 0.2 " in text and "Best trial of deep/down: 0.3 " in text


def test_a_watchers_results_count_and_breakdowns_stay_in_the_csv(tmp_path, compare):
    folder = run(tmp_path / "one", None, None)
    for step, score in ((10, 0.9), (20, 0.8)):
        Results(folder).write(step, {ACCURACY: score, "eval/recall/cat": 0.25}, {})
    text, rows = compare(folder.path)
    assert "one completed 20 0.8 0.9 at 10" in text and "cat" not in text
    assert rows["one"]["eval/recall/cat"] == "0.25"
    assert report.write(folder.path)[f"one/{ACCURACY}"] == 0.8


def test_an_evaluation_with_overrides_is_a_metric_of_its_own(tmp_path, compare):
    for seed, (loss, accuracy) in enumerate([(1, 0.2), (2, 0.4)]):
        folder = run(tmp_path / str(seed), loss, seed=seed, metric="eval/loss")
        Results(folder, "split=test-1a").write(10, {ACCURACY: accuracy, "eval/loss": 7}, {})
    text, rows = compare()
    assert "Best run: 1 0\n Final eval/loss" in text and rows["0"]["eval/loss"] == "1.0"
    assert float(rows["0"][f"mean split=test-1a:{ACCURACY}"]) == pytest.approx(0.3)


def test_thinning_keeps_the_ends_and_the_extremes():
    values = np.random.default_rng(0).random(100_003)
    values[[777, 5000, 5001]] = 9, -9, math.nan
    thin = curves.thinned(Curve(np.arange(len(values)), values), 50)
    assert len(thin.steps) <= 50 and {0, 777, 5000, 100_002} <= set(thin.steps)
    np.testing.assert_array_equal(thin.values, values[thin.steps])
