"""What a release has stored opens in every later one. The runs under stored/ are never made again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import expkit
from benchmarks.histories.project import Project, error, weights_after
from expkit.statistics.predicted import STANDARD
from tests.runs import line
from tests.runs_on_disk import bits, csv_rows, load, rows, tensors

STORED = Path(__file__).with_name("stored")


def with_counts(result):
    """Returns a stored result as a new evaluation gives it."""
    return comparable(result) | {
        name.replace("/examples", "/left_out"): 0 for name in result if name.endswith("/examples")
    }


def comparable(result):
    """Leaves out the scores that every classifier has gained since, and a top-5 that could not fail."""
    is_new = {name: any(own in name for own in STANDARD) for name in result}
    return {name: value for name, value in result.items() if not (is_new[name] or ("top_5" in name and value == 1))}


@pytest.mark.slow
def test_a_sweep_of_format_1_is_found_evaluated_and_resumed(cli, workdir):
    shutil.copytree(STORED / "sweep", workdir, dirs_exist_ok=True)
    (run,) = workdir.glob("runs/stored-*/seed=3")
    result, weights, logs = load(run / "result.json"), tensors(run), rows(run)

    assert "0 to run, 1 finished" in cli("--gin_file=stored.gin").stderr
    assert "completed" in cli("--mode=report").stdout
    assert comparable(expkit.run(mode="eval", run_dir=run, checkpoint=4)) == pytest.approx(
        with_counts(result), abs=0.003
    )

    expkit.run(mode="train", run_dir=run, checkpoint=2)
    assert [pytest.approx(row, rel=1e-3) for row in rows(run)] == logs
    for name, value in tensors(run).items():
        np.testing.assert_allclose(value, weights[name], atol=1e-4, err_msg=name)


@pytest.fixture
def with_modules(workdir):
    """Runs whose configs and code import paths that no manual shows. The code gets CHANGELOG.md's upgrade step."""
    shutil.copytree(STORED / "with_modules", workdir, dirs_exist_ok=True)
    text = Path("own.py").read_text()
    for old, new in {
        "experiments.classification.images": ".vision",
        "experiments.classification.outputs": ".vision.classifier",
        "memory": "",
        "metrics": "",
        "training.actions": "",
    }.items():
        text = text.replace(f"from expkit.{old} ", f"from expkit{new} ")
    Path("own.py").write_text(text.replace("expkit.data.digits", "expkit.data"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["parent", "child"])
def test_a_run_that_names_released_modules_is_evaluated_and_resumed(with_modules, workdir, name):
    run = workdir / "runs" / name
    result, weights = load(run / "result.json"), tensors(run)

    assert expkit.run(mode="export", run_dir=run) == {"global_step": 4}
    expkit.run(run_dir=run, checkpoint=2, allow_changes=True)
    again = load(run / "result.json")
    # The child's config names the folder in which its parent was made, so what that saw cannot be worked out.
    assert (again.pop("eval/seen", 0) is None) == (name == "child")
    assert comparable(again) == pytest.approx(with_counts(result), abs=0.03)
    for variable, value in tensors(run).items():
        np.testing.assert_allclose(value, weights[variable], atol=1e-4, err_msg=variable)


@pytest.mark.slow
def test_a_released_keras_file_loads_and_agrees_with_its_checkpoint(cli, with_modules):
    script = """
        import keras, numpy as np, expkit, os
        trained = expkit.load("runs/parent")
        pixels = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 1), np.uint8)
        logits = keras.saving.load_model("runs/parent/export/model.keras")(pixels / 255)["logits"]
        np.testing.assert_allclose(logits, trained.predict(image=pixels)["logits"], atol=1e-4)
        os._exit(0)
    """
    cli(setup=script)


def unpack(name):
    """Each archive has a project with runs of it, made in a folder that no longer exists."""
    shutil.unpack_archive(STORED / f"{name}.tar.xz", filter="data")


LINE = Project()
DRIVE = "Experiment.mirror = 'drive'"


@pytest.mark.slow
def test_a_released_result_stays_valid_and_is_shown_as_not_verified(workdir, capsys):
    unpack("with_mirror")
    weights = bits("runs/changed")
    expkit.run(mode="report", run_dir="runs/changed")
    assert "Not verified" in capsys.readouterr().out
    assert line.run(run_dir="runs/changed")["eval/error"] == line.expected(LINE)
    assert "Not verified" in capsys.readouterr().out
    assert bits("runs/changed") == weights


@pytest.mark.slow
def test_a_rate_that_the_release_recorded_without_training_is_not_shown_as_the_runs(workdir):
    unpack("with_mirror")  # runs/changed was finished at 0.1, and then given 0.2 with --allow_changes.
    assert "No step is left" in line.refusal("LEARNING_RATE = 0.2", run_dir="runs/changed")
    line.run("LEARNING_RATE = 0.3", run_dir="runs/other")
    expkit.run(mode="report", run_dir="runs")
    found = {row["run"]: (row["Experiment.learning_rate"], row["verified"]) for row in csv_rows("runs/report.csv")}
    assert (found["changed"], found["other"]) == (("0.1", "no"), ("0.3", "yes"))


@pytest.mark.parametrize("is_lost", [False, True])
@pytest.mark.slow
def test_a_released_run_resumes_from_its_directory_or_its_mirror(workdir, is_lost):
    unpack("with_mirror")
    if is_lost:
        shutil.rmtree("runs")
    assert line.run(DRIVE, run_dir="runs/stopped")["eval/error"] == line.expected(LINE)
    assert [attempt["first_step"] for attempt in load("runs/stopped/run.json")["attempts"]] == [0, 4]
    assert bits("runs/stopped") == bits("drive/stopped")
    for name, value in tensors("runs/stopped").items():  # The release trained seed=0 without a pause.
        np.testing.assert_allclose(value, tensors("drive/seed=0")[name], rtol=1e-6)


@pytest.mark.slow
def test_the_trials_that_the_release_mirrored_come_back_untrained(cli, workdir):
    unpack("with_mirror")
    cli("--gin_file=seeds.gin", "--run_dir=runs/sweep", f"--gin_bindings={DRIVE}")
    for trial in ("runs/sweep/seed=0", "runs/sweep/seed=1"):
        assert len(load(f"{trial}/run.json")["attempts"]) == 1
        assert load(f"{trial}/result.json")["eval/error"] == line.expected(LINE)


def test_a_stored_run_with_origins_is_not_trained_again_and_needs_none_of_the_users_files(workdir, capsys):
    unpack("with_origins")
    weights = weights_after([LINE] * 4 + [Project(rate=0.2)] * 2)
    result = line.run("LEARNING_RATE = 0.2", run_dir="runs/changed")
    assert result["eval/error"] == pytest.approx(error(weights, LINE.evaluation, 1), rel=1e-4)
    assert "Not verified: An earlier version of expkit did not record the files" in capsys.readouterr().out
    assert len(load("runs/changed/run.json")["attempts"]) == 2
    assert not Path("runs/changed/set_aside").exists()
    for path in workdir.glob("*.*"):
        path.unlink()
    np.testing.assert_allclose(expkit.load("runs/changed").predict(x=np.eye(2, dtype="float32"))["y"], weights, 1e-5)


@pytest.fixture
def format_1(workdir):
    """Runs of every kind that release 0.2.0 wrote. Returns the checkpoint files as they were."""
    unpack("format_1")
    return checkpoint_files()


def checkpoint_files():
    return {path: path.read_bytes() for path in Path("runs").rglob("ckpt-*/*")}


PARENT = "PRETRAINED = 'runs/parent'"
SINGLE = {"parent": ("digits.gin", []), "child": ("child.gin", [PARENT]), "rows": ("rows.gin", [])}
SINGLE["photos"] = ("photos.gin", [])


@pytest.mark.slow
def test_every_run_of_format_1_is_reported_and_has_a_status_without_being_rewritten(format_1, capsys):
    records = {path: path.read_bytes() for path in Path("runs").rglob("*.json")}
    expkit.run(mode="report", run_dir="runs")
    found = csv_rows("runs/report.csv")
    assert sorted(row["status"] for row in found) == ["completed"] * 12 + ["preempted"]
    assert {row["verified"] for row in found} == {"no"}
    assert "Not verified" in Path("runs/table.md").read_text()
    for name, done in {"study": 4, "search": 2, "folds": 2, "child": 1}.items():
        capsys.readouterr()
        assert expkit.run(mode="status", run_dir=f"runs/{name}")["done"] == done
        assert capsys.readouterr().out.count("Not verified") == done
    assert records == {path: path.read_bytes() for path in records}


@pytest.mark.slow
@pytest.mark.parametrize("name", SINGLE)
def test_a_single_run_of_format_1_opens_whole(format_1, capsys, name):
    run, stored = f"runs/{name}", load(f"runs/{name}/result.json")
    assert expkit.run(*SINGLE[name], run_dir=run) == stored
    assert "Not verified" in capsys.readouterr().out
    assert comparable(expkit.run(mode="eval", run_dir=run, checkpoint=4)) == pytest.approx(
        with_counts(stored), abs=1e-4
    )
    assert "Not verified" in capsys.readouterr().out
    assert expkit.run(mode="export", run_dir=run, checkpoint=2) == {"global_step": 2}
    examples = "rows.csv" if name == "rows" else "photos/dark"
    assert expkit.run(mode="predict", run_dir=run, input=examples, output="out.csv")["examples"] == len(
        csv_rows("out.csv")
    )
    assert expkit.load(run).step == 4
    assert checkpoint_files() == format_1


@pytest.mark.slow
def test_a_run_of_format_1_serves_as_a_parent_and_its_stored_child_needs_none(format_1, capsys):
    stored = load("runs/child/result.json")
    assert comparable(expkit.run("child.gin", PARENT, run_dir="runs/new")) == pytest.approx(
        with_counts(stored), abs=1e-4
    )
    assert "Not verified" not in capsys.readouterr().out
    with pytest.raises(expkit.UsageError, match=r"model\.from_run\.run_dir: "):
        expkit.run("child.gin", "PRETRAINED = 'runs/new'", run_dir="runs/child")
    shutil.rmtree("runs/parent")
    assert expkit.run("child.gin", PARENT, run_dir="runs/child") == stored


@pytest.mark.slow
@pytest.mark.parametrize(("name", "runs"), [("study", 4), ("search", 2), ("folds", 2)])
def test_a_study_search_or_cross_validation_of_format_1_is_not_trained_again(format_1, cli, name, runs):
    assert "Not verified" in cli(f"--gin_file={name}.gin", f"--run_dir=runs/{name}").stdout
    assert [len(load(path)["attempts"]) for path in Path("runs", name).rglob("run.json")] == [1] * runs
    assert checkpoint_files() == format_1


@pytest.mark.slow
def test_an_unfinished_run_of_format_1_resumes_and_records_that_its_code_changed(format_1, cli):
    command = "--gin_file=unfinished.gin", "--run_dir=runs/unfinished"
    assert "Mixed history: code of expkit was 0.2.0 (format 1) until step 4." in cli(*command).stdout
    result = load("runs/unfinished/result.json")
    assert (result["global_step"], result["eval/examples"], result["eval/left_out"]) == (8, 12, 0)
    assert [attempt["first_step"] for attempt in load("runs/unfinished/run.json")["attempts"]] == [0, 4]
    assert "nothing to train" in cli(*command).stderr


def test_a_run_of_the_first_image_reader_says_that_its_pixels_were_others(format_1, capsys):
    record = load("runs/photos/run.json")
    assert record.pop("reader") == 2
    Path("runs/photos/run.json").write_text(json.dumps(record))
    expkit.run(mode="status", run_dir="runs/photos")
    assert "other pixels" in " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
def test_a_new_child_leaves_out_what_a_parent_of_format_1_saw(format_1):
    splits = ["train/dataset.digits.split = 'train[100:140]'", "eval/dataset.digits.split = 'train[30:60]'"]
    result = expkit.run("child.gin", [PARENT, *splits], run_dir="runs/new")
    assert (result["eval/examples"], result["eval/left_out"]) == (20, 10)


@pytest.mark.slow
def test_a_study_of_format_1_keeps_its_split_for_old_and_new_runs(cli, workdir):
    unpack("format_1_data")  # Its table has two rows for each patient, whom the release took for an input.
    before = checkpoint_files()
    cli("--gin_file=study.gin", "--run_dir=runs/study")
    assert checkpoint_files() == before
    Path("rates.gin").write_text(Path("rates.gin").read_text().replace("[0.01]", "[0.01, 0.1]"))
    cli("--gin_file=study.gin", "--run_dir=runs/study")
    old, new = (expkit.load(f"runs/study/rates/LEARNING_RATE={rate}").data for rate in (0.01, 0.1))
    assert old.fingerprint == new.fingerprint and len(list(Path("runs/study").rglob("run.json"))) == 2
    result = load("runs/study/rates/LEARNING_RATE=0.1/result.json")
    assert result["eval/left_out"] > 0 and result["eval/left_out"] + result["eval/examples"] == 12


@pytest.mark.slow
def test_a_sweep_of_format_1_on_tfds_is_current_and_is_not_ranked_by_its_test_split(cli, workdir):
    unpack("format_1_data")
    assert "Only a test split could rank them" in " ".join(
        cli("--mode=report", "--run_dir=runs/records").stdout.split()
    )
    before = checkpoint_files(), {path: path.read_bytes() for path in Path("runs").rglob("result*.json")}
    assert "0 to run, 2 finished" in cli("--gin_file=records.gin", "--run_dir=runs/records").stderr
    assert (checkpoint_files(), {path: path.read_bytes() for path in Path("runs").rglob("result*.json")}) == before


@pytest.mark.slow
def test_a_study_of_format_2_opens_whole(cli, workdir):
    """Release 0.3.0 wrote it: a job, a search with a pruned trial, and the winner over two seeds, all tagged."""
    unpack("format_2")
    before = checkpoint_files()
    shown = cli("--gin_file=final.gin").stdout + cli("--run_dir=runs/final", "--mode=status").stdout
    assert "1 pruned" in shown and "#kept Note: A note." in shown and "Not verified" not in shown
    # The search's winner paused at a rung, and so has two.
    assert sorted(len(load(path)["attempts"]) for path in Path("runs").rglob("run.json")) == [1, 1, 1, 1, 2]
    assert checkpoint_files() == before

    (run,) = workdir.glob("runs/final/final/*seed=1")
    stored, predicted = load(run / "result.json"), expkit.predictions(run, "test")
    assert (predicted["class"] == predicted["label"]).mean() == pytest.approx(stored["test/accuracy"])
    assert expkit.run(mode="eval", run_dir=run, checkpoint=6) == pytest.approx(stored, abs=1e-4)
    (pruned,) = workdir.glob("runs/final/search/001-*")
    moved = "TABLE = 'runs/final/prepare/base/output/clean.csv'"
    assert expkit.run(bindings=moved, run_dir=pruned)["global_step"] == 6
