"""What is run again after an edit, and what is not. A sweep and a study of one stage behave alike."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import expkit
from expkit.runs.directory import RunDirectory
from expkit.runs.options import Options
from expkit.studies import files, plan
from tests.runs import line
from tests.runs_on_disk import load
from tests.studies.fakes import Adding, weight_after, weight_of, write
from tests.studies.project import replace

GRID = "sweep.grid = {'RATE': [1, 2]}"
CHILD = "task.adding.parent = %PARENT\nstudy.after = {'PARENT': 'rates.gin'}"


class Command:
    """Runs rates.gin in runs/rates, as a sweep or as the only stage of a study."""

    def __init__(self, is_study):
        write(rates=GRID, paper="study.parts = ['rates.gin']")
        self.file, self.folder, self.prefix = (
            ("paper.gin", "runs", "rates:") if is_study else ("rates.gin", "runs/rates", "")
        )

    def __call__(self, *bindings, **options):
        return expkit.run(self.file, [self.prefix + own for own in bindings], run_dir=self.folder, **options)

    def losses(self, *bindings, **options):
        return [value for key, value in self(*bindings, **options).items() if key.endswith("eval/loss")]


@pytest.fixture(params=["sweep", pytest.param("study", marks=pytest.mark.slow)])
def command(request, world):
    return Command(request.param == "study")


def current(folder="runs/rates"):
    return [entry["name"] for entry in load(f"{folder}/sweep.json")["trials"] if not entry["is_superseded"]]


@pytest.mark.parametrize(
    ("edit", "reason", "losses"),
    [
        (lambda: write(gain=2.0), "code of method (the top level): ", [1, 3]),
        (lambda: write(data=0.5), "training data: ", [4, 3]),
        (lambda: replace("base.gin", "train_steps = 2", "train_steps = 3"), "Experiment.train_steps: 2 -> 3", [2, 1]),
    ],
)
def test_an_edit_supersedes_the_runs_and_undoing_it_finds_them_again(world, command, capsys, edit, reason, losses):
    assert command.losses() == [3, 1]
    first = world.trained()
    edit()
    assert command(mode="status")["to do"] == 2
    assert reason in capsys.readouterr().out
    assert command.losses() == losses
    assert len(world.trained()) == 2 and not set(current()) & {"RATE=1", "RATE=2"}
    write()
    assert (command.losses(), world.trained()) == ([3, 1], [])
    assert sorted(first) == [f"rates/{name}" for name in current()]


def test_a_comment_trains_nothing_and_new_evaluation_data_is_only_evaluated(world, command):
    command()
    world.trained()
    replace("method.py", "GAIN = 1.0", "GAIN = 1.0  # A comment.")
    Path("eval.txt").write_text("10")
    assert command(mode="status")["to do"] == 2
    assert (command.losses(), world.trained(), current()) == ([8, 6], [], ["RATE=1", "RATE=2"])


def test_a_new_value_or_axis_runs_only_the_new_points(world, command):
    command()
    world.trained()
    assert command.losses("sweep.grid = {'RATE': [2, 3]}") == [1, 1]
    assert (world.trained(), current()) == (["rates/RATE=3"], ["RATE=2", "RATE=3"])
    command("sweep.seeds = 2")
    assert sorted(world.trained()) == ["rates/RATE=1,seed=1", "rates/RATE=2,seed=1"]


def test_allow_changes_trains_the_same_runs_longer_and_they_stay_current(world, command, capsys):
    command()
    world.trained()
    assert command.losses("Experiment.train_steps = 3", allow_changes=True) == [2, 1]
    assert (len(world.steps), current()) == (2, ["RATE=1", "RATE=2"])
    assert "Mixed history" in capsys.readouterr().out
    world.trained()
    assert (command.losses("Experiment.train_steps = 3"), world.trained()) == ([2, 1], [])
    write(gain=2.0)  # No step is left, so the flag cannot apply.
    assert command.losses("Experiment.train_steps = 3", allow_changes=True) == [1, 7]


def test_a_run_that_was_trained_on_by_hand_is_not_taken_for_the_edited_trial(world, command):
    command()
    config = next(Path("runs/rates/RATE=1").glob("config.gin"))
    longer = ("Experiment.train_steps = 3",)
    Adding(RunDirectory("runs/rates/RATE=1"), Options(allow_changes=True), config, longer)()
    command(*longer)
    assert "RATE=1" not in current()


def test_restart_sets_everything_aside(world, command):
    command()
    world.trained()
    assert command.losses(restart=True) == [3, 1]
    assert (len(world.trained()), current()) == (2, ["RATE=1", "RATE=2"])
    assert load("runs/rates/set_aside/1-restart/RATE=1/result.json")["eval/loss"] == 3


def test_finished_runs_outlive_their_data_and_new_ones_need_it(world, command, capsys):
    command()
    Path("train.txt").unlink()
    assert command.losses() == [3, 1]
    assert command(mode="status")["done"] == 2
    assert capsys.readouterr().out.count("Not verified: The training data cannot be read") == 2
    with pytest.raises(expkit.UsageError, match=r"rates\.gin: The training data cannot be read"):
        command("sweep.seeds = 2")


def test_a_trial_that_never_started_leaves_its_name_to_the_edited_one(world, command):
    with plan.imported(files.read([command.file], []), Adding) as planner:
        planner.plan(Options(), RunDirectory(command.folder)).begin()
    write(gain=2.0)
    assert (command.losses(), current()) == ([1, 3], ["RATE=1", "RATE=2"])


def test_a_moved_project_stays_current(world, command, workdir, monkeypatch):
    command()
    world.trained()
    monkeypatch.chdir(shutil.copytree(workdir, workdir.with_name(f"{workdir.name}-copy")))
    assert (command.losses(), world.trained()) == ([3, 1], [])
    assert f"'{Path.cwd()}/train.txt'" in Path("runs/rates/RATE=1/config.gin").read_text()


@pytest.mark.slow
def test_everything_comes_back_from_the_mirror_and_an_edit_then_supersedes_it(world, command):
    mirror = "Experiment.mirror = 'drive'"
    command(mirror)
    world.trained()
    shutil.rmtree("runs")
    assert (command.losses(mirror, "sweep.grid = {'RATE': [1]}"), world.trained()) == ([3], [])
    assert weight_of("runs/rates/RATE=2") == 4
    shutil.rmtree("runs")
    write(gain=2.0)
    assert command.losses(mirror) == [1, 3]
    assert command.losses(mirror, restart=True) == [1, 3]
    assert len(world.steps) == 8


@pytest.mark.slow
def test_two_sweeps_of_one_name_share_a_mirror(world):
    def losses(folder, rates):
        bindings = [f"sweep.grid = {{'RATE': {rates}}}", f"Experiment.seed = {rates[0]}", "Experiment.mirror = 'drive'"]
        result = expkit.run("base.gin", bindings, run_dir=f"{folder}/sweep")
        return [value for key, value in result.items() if key.endswith("loss")]

    write()
    before = losses("a", [1, 3]), losses("b", [2, 3])
    world.trained()
    for folder in "ab":
        shutil.rmtree(folder)
    assert ((losses("a", [1, 3]), losses("b", [2, 3])), world.trained()) == (before, [])
    assert before[0][1] != before[1][1]


def test_a_sweep_goes_on_from_its_directory_alone_and_a_study_names_its_files(world, command):
    world.fails = lambda path: path.name == "RATE=2"
    with pytest.raises(expkit.RunError):
        command()
    world.fails = lambda path: False
    replace("rates.gin", "[1, 2]", "[7]")
    if command.prefix:
        with pytest.raises(expkit.UsageError, match=r"Add them: --gin_file=paper\.gin"):
            expkit.run(run_dir=command.folder)
    else:
        assert expkit.run(run_dir=command.folder)["RATE=2/eval/loss"] == 1


def test_clean_deletes_what_is_superseded_unless_the_files_lead_to_it_again(world, command):
    command()
    write(gain=2.0)
    command()
    write()
    assert command(mode="clean")["runs"] == 0
    assert expkit.run(mode="clean", run_dir=command.folder, yes=True) | {"bytes": 0} == {
        "runs": 2,
        "checkpoints": 2,
        "bytes": 0,
    }
    assert sorted(path.parent.name for path in Path("runs/rates").glob("*/run.json")) == current()


def test_an_edit_reaches_descendants_and_nothing_else(world, capsys):
    write(rates=GRID, child=CHILD)
    expkit.run("child.gin")
    world.trained()
    replace("child.gin", "study.", "RATE = 3\nstudy.")
    expkit.run("child.gin")
    assert [name.partition("/")[0] for name in world.trained()] == ["child"] * 2
    changed = ["rates:Experiment.train_steps = 1", "rates:sweep.grid = {'RATE': [1]}"]
    assert expkit.run("child.gin", changed, "status") | {"done": 0} == dict.fromkeys(("to do", "waiting"), 1) | {
        "done": 0,
        "running": 0,
        "failed": 0,
    }
    assert "its parent has changed" in capsys.readouterr().out


def test_the_children_of_a_parent_that_trains_longer_start_again(world):
    write(rates=GRID, child=CHILD)
    expkit.run("child.gin")
    longer = "rates:Experiment.train_steps = 3"
    expkit.run("child.gin", longer, allow_changes=True)
    found = [weight_of(f"runs/child/child/{name}") for name in current("runs/child/child")]
    assert found == [weight_after(1, weight_after(rate, steps=3)) for rate in (1, 2)]
    world.trained()
    expkit.run("child.gin", longer)
    assert world.trained() == []


@pytest.mark.parametrize(("factor", "trained"), [("1", 1), ("2", 2)])
def test_a_child_follows_a_deleted_parent_only_if_that_comes_back_with_other_weights(world, factor, trained):
    write(rates="", child=CHILD + "\ntask.adding.parent = %PARENT")
    expkit.run("child.gin")
    world.trained()
    shutil.rmtree("runs/child/rates/base")
    with pytest.MonkeyPatch.context() as patch:  # Something that no input records.
        run = Adding._train
        patch.setattr(Adding, "_train", lambda job, spec: (run(job, spec), _scale(job, float(factor))))
        expkit.run("child.gin")
    assert len(world.trained()) == trained
    (name,) = current("runs/child/child")
    assert weight_of(f"runs/child/child/{name}") == 2 * float(factor) + 2


def _scale(job, factor):
    if job.directory.path.parent.name == "rates":
        (job.directory.checkpoints / "ckpt-2/variables.json").write_text(f"{2 * factor}\n")


def test_planning_writes_nothing(world):
    write(rates=GRID, child=CHILD)
    with plan.imported(files.read(["child.gin"], []), Adding) as planner:
        nodes = planner.plan(Options(), planner.default_folder()).nodes
    assert [(node.name, len(node.parents), node.state) for node in nodes] == [
        (f"{stage}/RATE={rate}", parents, "to do")
        for parents, stage in enumerate(["rates", "child"])
        for rate in (1, 2)
    ]
    assert not Path("runs").exists()


@pytest.mark.slow
def test_the_planner_and_the_engines_load_no_tensorflow():
    code = "import sys, expkit.commands.study; assert not {'tensorflow', 'keras'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("folder", ["first", "second"])
@pytest.mark.slow
def test_another_projects_sweep_leaves_the_mirrors_copy_alone(world, workdir, monkeypatch, folder, restart):
    def losses(host, project, seed, **options):
        monkeypatch.setattr("socket.gethostname", lambda: host)
        (workdir / project).mkdir(parents=True)
        monkeypatch.chdir(workdir / project)
        write()
        bindings = ["sweep.grid = {'RATE': [1, 2]}", f"Experiment.seed = {seed}", f"Experiment.mirror = '{drive}'"]
        result = expkit.run("base.gin", bindings, run_dir="runs/sweep", **options)
        monkeypatch.chdir(workdir)
        shutil.rmtree(project)
        return [value for key, value in result.items() if key.endswith("loss")], len(world.trained())

    drive = workdir / "drive"
    own, _ = losses("a", "first", 1)
    before = line.files(drive)
    other, trained = losses("b", folder, 2, restart=restart)
    assert trained == 2 and before.items() <= line.files(drive).items()
    assert (losses("c", "new/first", 1), losses("d", folder, 2)) == ((own, 0), (other, 0))
    assert losses("e", "third", 1, restart=True) == (own, 2)
