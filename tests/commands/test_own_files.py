"""A command moves or replaces only what expkit wrote, and only once nothing can refuse it."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import expkit
from expkit.runs import contents
from expkit.runs.directory import RunDirectory
from tests.runs_on_disk import TOY, load, steps
from tests.studies.fakes import weight_after, weight_of, world, write
from tests.studies.project import replace

__all__ = ["world"]

FROM_FILE = """
import expkit
from pathlib import Path
from tests.toy import Toy, blobs

@expkit.register("dataset")
def listed(path: Path):
    return blobs(seed=int(path.read_text()))

@expkit.register("task")
class of_step_2(Toy):
    def initialize(self, model):
        model.set_weights(expkit.load("runs/it", 2).model.get_weights())
"""
SHORT = ["Experiment.train_steps = 6", "Experiment.checkpoint_every = 2", "Experiment.eager = True", "import listed"]
LISTED = [*SHORT, "Experiment.eval_data = {'eval': @dataset.listed}", "dataset.listed.path = 'seed.txt'"]
CHILD = "task.adding.parent = %PARENT\nstudy.after = {'PARENT': 'first.gin'}"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("own_files"))
        Path("listed.py").write_text(FROM_FILE)
        Path("seed.txt").write_text("1")
        best = ["Experiment.actions = [@action.keep_best]", "action.keep_best.metric = 'loss'"]
        expkit.run(TOY, [*LISTED, *best, "Experiment.eval_every = 2"], run_dir="runs/it")
    return folder


@pytest.fixture
def run(built, monkeypatch, tmp_path):
    """The run stays where its config expects it, and is put back afterwards."""
    shutil.copytree(built, tmp_path / "before")
    monkeypatch.chdir(built)
    yield Path("runs/it")
    for path in built.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    shutil.copytree(tmp_path / "before", built, dirs_exist_ok=True)


@pytest.mark.slow
def test_predict_replaces_only_its_own_unedited_output(run):
    def predict(output):
        return expkit.run(mode="predict", run_dir=run, input="new.npy", output=output)["examples"]

    np.save("new.npy", np.zeros((3, 4), "float32"))
    Path("mine.csv").write_text("u,y\n1,a\n")
    Path("link.csv").symlink_to("mine.csv")
    assert predict("out.csv") == predict("out.csv") == 3
    Path("out.csv").write_text(edited := Path("out.csv").read_text() + "my remark\n")
    for name in ("mine.csv", "link.csv", "out.csv"):
        with pytest.raises(expkit.UsageError, match=f"would replace {name}"):
            predict(name)
    assert (Path("mine.csv").read_text(), Path("out.csv").read_text()) == ("u,y\n1,a\n", edited)


@pytest.mark.slow
def test_export_keeps_what_was_added_to_it(run):
    added = [run / "export/saved_model/assets.extra/warmup", run / "export/model.onnx"]
    for path in added:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    expkit.run(mode="export", run_dir=run, checkpoint=2)
    with pytest.raises(expkit.UsageError, match=r"model.onnx, which expkit did not write"):
        expkit.run(mode="export", run_dir=run, format="onnx")
    assert load(run / "export/saved_model/export.json")["step"] == 2
    assert sorted(contents.divided(RunDirectory(run))[1]) == sorted(path.absolute() for path in added)
    assert [path.read_text() for path in added] == ["mine"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"mode": "eval", "checkpoint": "latest"}, {"mode": "eval"}, {}])
def test_a_refused_evaluation_leaves_the_results_in_place(run, options):
    before = load(run / "result.json"), (run / "metrics.jsonl").read_text()
    Path("seed.txt").write_text("0")  # The training data.
    with pytest.raises(expkit.UsageError, match="seen"):
        expkit.run(run_dir=run, **options)
    assert (load(run / "result.json"), (run / "metrics.jsonl").read_text()) == before
    assert not (run / "set_aside").exists()


@pytest.mark.slow
@pytest.mark.parametrize("child", ["runs/child", "far/away/child"])
def test_clean_keeps_the_checkpoint_that_a_child_names_for_as_long_as_the_child_exists(run, child):
    expkit.run(TOY, [*SHORT, "Experiment.task = @task.of_step_2"], "train", child)
    assert steps(run) == [2, 4, 6]
    expkit.run(mode="clean", run_dir=run, yes=True)
    assert steps(run) == [2, 6]
    if child.startswith("far"):
        Path("far").rename("unmounted")
        assert not expkit.run(mode="clean", run_dir=run, yes=True)["checkpoints"]
        Path("unmounted").rename("far")
    shutil.rmtree(child)
    expkit.run(mode="clean", run_dir=run, yes=True)
    assert steps(run) == [6]


def test_clean_leaves_the_users_files_of_a_superseded_run_and_its_name_stays_taken(world):
    write(grid="sweep.grid = {'RATE': [1, 2]}")
    expkit.run("grid.gin", run_dir="runs/it")
    mine = [Path("runs/it/RATE=1", name) for name in ("notes.txt", "checkpoints/ckpt-1/why.md", "logs/my plot.png")]
    for path in [*mine, Path("runs/it/RATE=2/checkpoints/ckpt-1/why.md")]:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    replace("grid.gin", "[1, 2]", "[2]")
    expkit.run("grid.gin", run_dir="runs/it")
    counts = expkit.run(mode="clean", run_dir="runs/it", yes=True)
    assert (counts["runs"], counts["checkpoints"]) == (1, 0)
    assert sorted(path for path in Path("runs/it/RATE=1").rglob("[!.]*.*") if path.is_file()) == sorted(mine)
    assert not expkit.run(mode="clean", run_dir="runs/it")["runs"]
    write(gain=2.0, grid="sweep.grid = {'RATE': [1]}")
    world.trained()
    expkit.run("grid.gin", run_dir="runs/it")
    assert world.trained()[0].startswith("it/RATE=1-")


def test_clean_keeps_a_superseded_run_that_a_child_outside_its_study_has_loaded(world):
    write(grid="sweep.grid = {'RATE': [1, 2]}", other="sweep.seeds = 1\ntask.adding.parent = 'runs/it/RATE=1'")
    expkit.run("grid.gin", run_dir="runs/it")
    expkit.run("other.gin", run_dir="runs/other")
    expkit.run("grid.gin", "sweep.grid = {'RATE': [3]}", run_dir="runs/it")
    assert expkit.run(mode="clean", run_dir="runs/it", yes=True)["runs"] == 1
    assert weight_of("runs/it/RATE=1") == weight_after(1) and not Path("runs/it/RATE=2").exists()


@pytest.mark.parametrize("lost", ["checkpoints", "checkpoints/ckpt-2"])
@pytest.mark.slow
def test_a_parent_without_its_checkpoints_is_named_and_trains_again_only_for_a_child(world, capsys, lost):
    write(first="sweep.grid = {'RATE': [1, 2]}", second=CHILD)
    before = expkit.run("second.gin", run_dir="runs/it")
    world.trained()
    shutil.rmtree(Path("runs/it/first/RATE=1", lost))
    assert expkit.run("second.gin", run_dir="runs/it") == before and world.trained() == []
    assert "first/RATE=1: Its last checkpoint was deleted" in capsys.readouterr().out
    assert expkit.run("second.gin", mode="status", run_dir="runs/it")["done"] == 4
    assert "Its last checkpoint was deleted" in capsys.readouterr().out
    if lost != "checkpoints":  # The fake cannot go on from an earlier checkpoint, as a real run does.
        shutil.rmtree("runs/it/first/RATE=1/checkpoints")

    Path("second.gin").write_text(f"{Path('second.gin').read_text()}sweep.grid = {{'RATE': [1, 3]}}\n")
    expkit.run("second.gin", run_dir="runs/it")
    trained = world.trained()
    assert [name for name in trained if name.startswith("first")] == ["first/RATE=1"] and len(trained) == 3
    assert weight_of(next(Path("runs/it/second").glob("*RATE=1,*RATE=3*"))) == weight_after(3, weight_after(1))


@pytest.mark.slow
def test_an_earlier_checkpoint_never_stands_in_for_a_deleted_last_one(run):
    before = load(run / "result.json")
    shutil.rmtree(run / "checkpoints/ckpt-6")
    with pytest.raises(expkit.UsageError, match=r"its last checkpoint was deleted. It still has: 2, 4"):
        expkit.load(run)
    assert expkit.run(run_dir=run) == before and steps(run)[-1] == 6
