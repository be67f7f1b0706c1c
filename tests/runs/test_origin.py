"""No number is shown beside settings, data or code that did not produce it."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import expkit
from benchmarks.histories import machine
from tests import bare
from tests.data import pictures
from tests.runs.line import START, edit, expected, files, refusal, run, stopped_at
from tests.runs_on_disk import csv_rows, evaluated, load, rows, steps
from tests.shrunk import BRIEF, CONVNET

pytestmark = pytest.mark.bare


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return tmp_path_factory.mktemp("line") / "project", tmp_path_factory.mktemp("finished") / "project"


@pytest.fixture
def finished(made, monkeypatch):
    """A finished run of `START` in the working directory. It is trained once, and always restored to the same path."""
    folder, original = made
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(original, folder) if original.exists() else folder.mkdir()
    monkeypatch.chdir(folder)
    if not original.exists():
        START.write()
        with bare.whole():
            assert run()["eval/error"] == expected(START)
        shutil.copytree(folder, original)
    return folder / "run"


def report(folder="run"):
    expkit.run(mode="report", run_dir=folder)
    return csv_rows(f"{folder}/report.csv")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rate": 0.2}, "Experiment.learning_rate: 0.1 -> 0.2"),
        ({"rate": 0.2, "eval_file": "b"}, "Experiment.learning_rate: 0.1 -> 0.2"),
        ({"steps": 4}, "Experiment.train_steps: 6 -> 4"),
        ({"train_data": 2}, "training data: 8 examples, fingerprint"),
        ({"weight": 1.5}, "code of line_constants "),
    ],
)
def test_a_finished_run_refuses_what_would_have_changed_its_weights(finished, changes, named):
    before = files(finished)
    edit(START, **changes)
    for allowed in (False, True):
        message = refusal(allow_changes=allowed)
        assert named in message
        assert "--restart" in message
    assert files(finished) == before


@pytest.mark.slow
def test_restart_sets_the_whole_run_aside_where_it_still_opens(finished):
    new = edit(START, rate=0.2, weight=1.5)
    assert run(restart=True)["eval/error"] == expected(new)
    assert len(load("run/run.json")["attempts"]) == 1
    assert expkit.run(mode="eval", run_dir="run/set_aside/1-restart")["eval/error"] == expected(START)
    assert [row["notes"] for row in report()] == [""]


@pytest.mark.slow
def test_a_restart_that_is_refused_or_killed_loses_nothing(finished, monkeypatch):
    before = files(finished)
    assert "no metric 'typo'" in refusal(
        "Experiment.actions = [@action.keep_best]",
        "keep_best.metric = 'typo'",
        "keep_best.direction = 'max'",
        restart=True,
    )
    assert "training mode" in refusal(mode="eval", restart=True)
    assert files(finished) == before

    rename, moved = Path.rename, []
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", lambda *paths: moved.append(rename(*paths)) if len(moved) < 3 else interrupt())
        run(restart=True)
    assert run()["eval/error"] == expected(START)
    assert {path.name: content for path, content in files("run/set_aside/1-restart").items()} == {
        path.name: content for path, content in before.items()
    }


def interrupt():
    raise KeyboardInterrupt


def test_comments_docstrings_and_a_move_change_nothing(finished, capsys, tmp_path, monkeypatch):
    task = Path("line_task.py")
    edit(START, comment=1)
    task.write_text(task.read_text().replace("class Line(expkit.Task):", 'class Line(expkit.Task):\n    """New."""'))
    monkeypatch.chdir(shutil.move(finished.parent, tmp_path))
    capsys.readouterr()
    assert run()["eval/error"] == expected(START)
    printed = capsys.readouterr()
    assert "nothing to train" in printed.err
    assert not re.search("Evaluated|Warning|Not verified", printed.out + printed.err)


@pytest.mark.parametrize("changes", [{"offset": 0.5}, {"eval_file": "b"}, {"eval_data": 3}])
@pytest.mark.slow
def test_another_evaluation_is_made_again_and_the_earlier_result_is_kept_apart(finished, changes):
    new = edit(START, **changes)
    assert (
        run()["eval/error"] == expected(new) != load("run/set_aside/1-earlier-evaluation/result_6.json")["eval/error"]
    )
    assert load("run/set_aside/1-earlier-evaluation/result_6.json")["eval/error"] == expected(START)
    assert load("run/result.json")["eval/error"] == float(report()[0]["eval/error"]) == expected(new)
    assert not any("eval/error" in row for row in rows("run"))
    assert rows("run/set_aside/1-earlier-evaluation")[-1]["eval/error"] == expected(START)


def test_adding_an_evaluation_set_keeps_the_curves_of_the_others(finished):
    sets = "Experiment.eval_data = {'eval': @eval/dataset.line_points, 'test': @test/dataset.line_points}"
    result = run(sets, "test/dataset.line_points.path = 'b.npz'")
    assert result["test/error"] == expected(START, scored=edit(START, eval_file="b"))
    assert rows("run")[0]["eval/error"] == expected(START, 1)


@pytest.mark.parametrize("checkpoint", [None, "latest"])
def test_evaluating_on_changed_data_never_mixes_or_overwrites(finished, checkpoint):
    run(mode="eval")
    new = edit(START, eval_data=3)
    assert run(mode="eval", checkpoint=checkpoint)["eval/error"] == expected(new)
    assert evaluated("run") == ([6] if checkpoint else [2, 4, 6])
    assert all(load(f"run/result_{step}.json")["eval/error"] == expected(new, step) for step in evaluated("run"))
    assert evaluated("run/set_aside/1-earlier-evaluation") == [2, 4, 6]


def test_a_training_override_does_not_get_a_result_of_its_own(finished, capsys):
    assert run("LEARNING_RATE = 0.5", mode="eval", checkpoint=4)["eval/error"] == expected(START, 4)
    assert "Only training reads these" in capsys.readouterr().err
    assert not (finished / "evals").exists()


@pytest.mark.slow
def test_a_result_from_another_run_is_neither_printed_nor_reported(finished):
    edit(START, rate=0.2)
    run(run_dir="other")
    for name in ("result_6.json", "origins/result_6.json"):
        shutil.copy(f"other/{name}", f"run/{name}")
    assert "is from other weights or data" in report()[0]["notes"]
    START.write()
    assert run()["eval/error"] == expected(START)


def test_data_that_is_gone_leaves_the_result_printed_and_not_verified(finished, capsys):
    for name in ("train.npz", "a.npz"):
        Path(name).unlink()
    assert run()["eval/error"] == expected(START)
    assert "Not verified: The training data cannot be read" in capsys.readouterr().out


@pytest.mark.slow
def test_an_image_folder_is_compared_byte_by_byte(workdir, monkeypatch):
    monkeypatch.setattr("expkit.data.images.image_files._SAMPLED_FILES", 1)
    monkeypatch.setattr("expkit.storage.file_index._SETTLED_NS", -(10**9))
    pictures.classes(workdir / "photos/train", cat=4, dog=4)
    pictures.write(workdir / "photos", *(f"val/{name}/{number}.png" for name in ("cat", "dog") for number in range(2)))

    def again(**options):
        return expkit.run("classify_folder.gin", ["DATA_DIR = 'photos'", *BRIEF, *CONVNET], run_dir="run", **options)

    first = again()
    for path in workdir.glob("photos/*/*/*"):
        os.utime(path, (0, 0))
    assert again() == first
    shutil.copy("photos/train/cat/3.png", "photos/val/dog/1.png")
    assert again()["eval/loss"] != first["eval/loss"]
    assert Path("photos/train/dog/2.png").stat().st_size == Path("photos/train/cat/3.png").stat().st_size
    shutil.copy("photos/train/cat/3.png", "photos/train/dog/2.png")
    with pytest.raises(expkit.UsageError, match="training data, content: "):
        again()
    pictures.write(workdir / "photos/train", "fox/0.png")
    with pytest.raises(expkit.UsageError, match=r"training data: 8 examples.* -> 9 examples"):
        again(allow_changes=True)


@pytest.mark.parametrize("binding", ["LEARNING_RATE = 0.5", "optimizer.sgd.nesterov = True", "Experiment.seed = 1"])
@pytest.mark.bare("export")
def test_an_export_refuses_what_only_affects_training(finished, binding):
    before = files(finished)
    assert "affect only training" in refusal(binding, mode="export")
    assert files(finished) == before


@pytest.mark.bare("export")
def test_an_override_that_changes_the_export_is_named_beside_the_config_that_trained_it(finished):
    def served():
        model = tf.saved_model.load("run/export/saved_model")
        return model.serve(x=tf.ones([1, 2]))["y"].numpy()

    plain = served()
    run("task.line.gain = 3", mode="export")
    np.testing.assert_allclose(served(), 3 * plain)
    stamp = Path("run/export/saved_model/operative_config.gin").read_text()
    assert "#   task.line.gain: 1.0 -> 3.0\n" in stamp
    assert "task.line.gain = 1.0\n" in stamp


@pytest.mark.slow
@pytest.mark.bare("export")
def test_changes_on_the_way_are_marked_and_each_checkpoint_keeps_its_own_config(workdir, capsys):
    START.write()
    stopped_at(4)
    edit(START, rate=0.2, train_data=2, weight=1.5)
    assert "--allow_changes to resume" in refusal()
    run("task.line.gain = 2", allow_changes=True)
    assert "code of line_constants has been edited" in capsys.readouterr().err
    notes = report()[0]["notes"]
    for key in ("Experiment.learning_rate", "training data", "code of line_constants"):
        assert re.search(f"{key} was .*? until step 4", notes)

    expkit.run(mode="export", run_dir="run", checkpoint=4)
    assert "LEARNING_RATE = 0.1\n" in Path("run/export/saved_model/operative_config.gin").read_text()
    assert [expkit.load("run", step).task.gain for step in (4, 6)] == [1, 2]


def test_what_a_finished_run_keeps_can_still_be_changed(finished, capsys):
    edit(START, keep=1, keep_best=True)
    run("Experiment.histograms = True")
    assert re.search("have no effect .*: Experiment.histograms.\n", capsys.readouterr().err)
    best = min((2, 4, 6), key=lambda step: expected(START, step).expected)
    assert best != 6
    assert (load("run/best/best.json")["step"], steps("run")) == (best, [6])
    record = load("run/run.json")
    assert len(record["attempts"]) == 1
    assert "Experiment.keep_checkpoints" in [change["key"] for change in record["amendments"][0]["changes"]]
    assert "Experiment.histograms = True" in Path("run/config.gin").read_text()


@pytest.mark.slow
def test_extending_a_cosine_run_names_both_learning_rates_and_the_alternatives(workdir, capsys):
    START.write()
    cosine = "Experiment.schedule = @schedule.warmup_cosine"
    run(cosine)
    edit(START, steps=12)
    last, following = 0.1 * (1 + np.cos(np.pi * 5 / 6)) / 2, 0.05
    sentence = f"at step 6 the learning rate jumps from {last:.3g} to {following:.3g}."
    assert sentence in refusal(cosine)
    capsys.readouterr()
    run(cosine, allow_changes=True)
    assert re.search(f"{sentence}.*--restart.*--checkpoint.*schedule.constant", capsys.readouterr().err)


@pytest.mark.slow
def test_extending_at_a_constant_learning_rate_draws_no_such_warning(finished, capsys):
    longer = edit(START, steps=8)
    assert run(allow_changes=True)["eval/error"] == expected(longer)
    assert "jumps" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_that_stopped_early_has_no_steps_left_unless_it_would_go_on(workdir):
    edit(START, steps=30)
    stops = ["Experiment.actions = [@action.early_stopping]", "early_stopping.metric = 'error'"]
    stops += ["early_stopping.direction = 'min'", "early_stopping.patience = 1"]
    last = run(*stops)["global_step"]
    assert last < 29
    assert "No step is left" in refusal(*stops, "LEARNING_RATE = 0.2", allow_changes=True)
    assert run(*stops, "early_stopping.patience = 2", allow_changes=True)["global_step"] == last + 1

    # Every score on the new set is worse than the best on the old one, and must not count against patience.
    edit(START, steps=30, offset=-50.0)
    assert run(*stops, allow_changes=True)["global_step"] > last + 1


@pytest.mark.slow
def test_replicas_can_be_chosen_when_a_checkpoint_is_evaluated(finished, cli):
    replicas = ["--gin_bindings=Experiment.strategy=@strategy.mirrored", "--gin_bindings=mirrored.cpu_replicas=3"]
    cli(f"--run_dir={finished}", "--mode=eval", "--checkpoint=4", *replicas)
    assert load(finished / "result_4.json")["eval/error"] == expected(START, 4)


@pytest.mark.slow
def test_random_histories():
    machine.explore(histories=5, commands=8, seed=0)
