"""Functions as stages: what runs after an edit, what a stage takes from another, and what a job may not do."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import expkit
from expkit import report
from expkit.jobs import plain
from expkit.runs.directory import RunDirectory
from expkit.runs.sweep import SweepRecord
from tests.jobs.project import ran, write
from tests.runs_on_disk import load
from tests.studies import fakes
from tests.studies.project import replace

pytestmark = pytest.mark.bare

ALL = ["clean", *["fit"] * 5, "draw"]


def current(stage, study="runs/draw"):
    folder = RunDirectory(Path(study, stage))
    return [folder.path / entry.name for entry in SweepRecord.read(folder).current()]


def figure():
    return (current("draw")[0] / "output/figure.txt").read_text()


def one(body, *bindings, signature="", **options):
    Path("one_job.py").write_text(
        f"import os, subprocess, expkit\nfrom pathlib import Path\n\n@expkit.register('job')\n"
        f"def single(output, /{signature}):\n    {body}\n"
    )
    Path("one.gin").write_text("import one_job\nJob.function = @job.single\n")
    return expkit.run("one.gin", bindings, **{"run_dir": "run", **options})


@pytest.fixture
def paper(here):
    write()
    results = expkit.run("draw.gin")
    assert ran() == ALL
    return results


@pytest.mark.bare("pictures")
def test_the_winner_is_run_over_seeds_and_the_figure_sees_all_its_runs(paper):
    assert [path.name for path in current("final")] == ["GUESS=2,seed=0", "GUESS=2,seed=1"]
    assert paper["final/GUESS=2,seed=1/loss"] == pytest.approx(0.01) and figure() == "LOSS[0.0, 0.01]"
    groups = [group for group in report.read(Path("runs/draw")).groups if group.runs[0].stage == "final"]
    assert [(group.value("GUESS"), group.spread("eval/loss").seeds) for group in groups] == [("2", 2)]
    assert expkit.run("draw.gin") == paper and ran() == []


@pytest.mark.parametrize(
    ("file", "old", "new", "reason", "rerun"),
    [
        ("paper_util.py", "number * 1", "1 * number", "code of paper_util (scaled)", ["clean"]),
        ("paper_util.py", "number * 1", "number * 3", "code of paper_util (scaled)", ALL),
        ("paper_steps.py", "str(len(numbers))", "'other'", "code of paper_steps (clean)", ["clean"]),
        ("raw.txt", "1 2 3", "1  2  3", "content of job.clean.raw", ["clean"]),
        ("paper_util.py", "upper", "lower", "code of paper_util (caption)", ["draw"]),
        ("title.txt", "loss", "error", "content of title.txt", ["draw"]),
        ("final.gin", "seeds = 2", "seeds = 3", "it is new", ["fit", "draw"]),
        ("paper_util.py", "return 1", "return 2", "7 done", []),
    ],
)
@pytest.mark.bare("pictures")
@pytest.mark.slow
def test_an_edit_reruns_what_it_reaches_and_undoing_it_nothing(paper, capsys, file, old, new, reason, rerun):
    before = figure()
    Path(file).write_text((text := Path(file).read_text()).replace(old, new))
    capsys.readouterr()
    expkit.run("draw.gin", mode="status")
    assert reason in capsys.readouterr().out and ran() == []
    expkit.run("draw.gin")
    assert ran() == rerun
    Path(file).write_text(text)
    assert expkit.run("draw.gin") == paper and ran() == [] and figure() == before


@pytest.mark.slow
def test_nothing_runs_after_a_move_or_after_cleaning_up_the_first_version_of_a_parent(paper, workdir, monkeypatch):
    replace("paper_util.py", "number * 1", "1 * number")
    expkit.run("draw.gin")
    assert expkit.run("draw.gin", mode="clean", yes=True)["runs"] == 1 and ran() == ["clean"]
    shutil.copytree(workdir, copy := workdir.with_name(f"{workdir.name}-copy"), symlinks=True)
    monkeypatch.chdir(copy)
    expkit.run("draw.gin")
    assert ran() == []


@pytest.mark.slow
def test_a_lost_or_changed_output_is_made_again_and_nothing_below_it(paper):
    (current("clean")[0] / "output/numbers.json").write_text("[9]")
    assert expkit.run("draw.gin") == paper and ran() == ["clean"]
    assert load(current("clean")[0] / "set_aside/1-earlier-job/output/numbers.json") == [9]


@pytest.mark.slow
def test_an_accepted_edit_runs_nothing_in_either_version_and_is_on_record(paper, capsys):
    replace("paper_steps.py", 'ran("fit")', 'ran("" + "fit")')
    replace("paper_util.py", "number * 1", "1 * number")
    assert expkit.run("draw.gin", mode="accept") == {"runs": 6}
    assert expkit.run("draw.gin") == paper and ran() == []
    assert "An edit of the code of paper_steps was accepted" in capsys.readouterr().out
    assert len(list((current("clean")[0] / "code").iterdir())) == 2
    expkit.run("draw.gin", "final:sweep.seeds = 3")
    assert ran() == ["fit", "draw"]
    assert [group.seeds for group in report.read(Path("runs/draw/final")).groups] == [3]
    write()
    assert expkit.run("draw.gin") == paper and ran() == []
    replace("paper_util.py", "number * 1", "number + 0")
    replace("clean.gin", "raw.txt", "title.txt")
    assert expkit.run("draw.gin", mode="accept") == {"runs": 0}


@pytest.mark.slow
def test_an_ablation_replaces_a_best_value_only_on_purpose(paper):
    write(ablation="include 'final.gin'\nsweep.cases = [{'name': 'plain', 'GUESS': 0}, {'job.fit.shift': 1}]")
    results = expkit.run("ablation.gin", "sweep.seeds = 1", run_dir="runs/draw")
    assert sorted(value for key, value in results.items() if key.startswith("abl") and key.endswith("/loss")) == [1, 2]
    Path("final.gin").write_text(f"{Path('final.gin').read_text()}GUESS = 0\n")
    with pytest.raises(expkit.UsageError, match=r"final.gin:4: GUESS would replace the best value"):
        expkit.run("draw.gin")


def test_a_failure_blocks_only_its_descendants(here):
    write()
    Path("bad.txt").write_text("one")
    replace(
        "paper_steps.py", '    ran("clean")', '    if "one" in raw.read_text(): raise expkit.RunError("No number.")'
    )
    with pytest.raises(expkit.RunError, match=r"(?s)a part of the stage fit could not start.*No number"):
        expkit.run("fit.gin", "clean:sweep.grid = {'job.clean.raw': ['bad.txt', 'raw.txt']}")
    assert ran() == ["fit"] and len(list(Path("runs/fit/clean").glob("*/output"))) == 1


def test_training_follows_a_job_only_if_its_output_changes(world, monkeypatch):
    write()
    fakes.write(train="train/dataset.number.path = %TABLE\nstudy.after = {'TABLE': ('clean.gin', 'count.txt')}")
    replace("train.gin", "study.", "task.adding.parent = None\nstudy.")
    # The fake reads its data from fixed files, so it must also record the one that it is given.
    monkeypatch.setattr(fakes.origin, "is_parent", lambda entry: "place" in entry)
    for text, is_trained in [("1 2 3", True), ("4 5 6", False), ("4 5", True), ("1 2 3", False)]:
        Path("raw.txt").write_text(text)
        expkit.run("train.gin")
        assert bool(world.trained()) == is_trained, text


@pytest.mark.bare("pictures")
@pytest.mark.slow
def test_a_queue_runs_the_whole_paper_from_one_submission(world):
    write()
    assert expkit.run(["draw.gin", "slurm.gin"]) == {} and ran() == []
    assert world.drain() is None and ran() == ALL and figure() == "LOSS[0.0, 0.01]"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"draw": "study.after = {'X': 'clean.gin'}\nY = %X"}, "draw.gin has nothing to run"),
        (
            {"draw": "import tests.toy\nExperiment.task = @task.toy\nsweep.seeds = 2"},
            "Experiment.train_data is required",
        ),
        ({"clean": "import paper_steps\nJob.function = @job.clean"}, "job.clean.raw is required"),
        ({"clean": "Job.command = ['no-such-program']"}, "there is no program 'no-such-program'"),
        ({"clean": "Job.command = ['true', '{LR}']"}, r"clean.gin:1: the macro %LR is not defined"),
        ({"clean": "Job.command = ['true']\nsweep.seeds = 2"}, r"lacks \{seed\}"),
        ({"search": "include 'fit.gin'\nsweep.grid = {'GUESS': [1]}\nsweep.metric = 'test_loss'"}, "test split"),
        ({"search": "include 'fit.gin'\nsweep.grid = {'GUESS': [1]}"}, "study.best_of needs sweep.metric"),
        ({"draw": "Job.command = ['true']\nExperiment.seed = 1"}, "cannot set `Experiment` too"),
    ],
)
def test_what_cannot_run_is_refused_before_anything_starts(here, files, message):
    write(**files)
    with pytest.raises(expkit.UsageError, match=message):
        expkit.run("draw.gin")
    assert ran() == [] and not list(Path().glob("runs/**/run.json"))


def test_a_single_job_runs_once_and_again_after_an_edit(workdir, capsys):
    body = "(output / 'a').write_text(str(os.urandom(8))); return {'n': %d, 'by': {'class': 0.5}}"
    assert one(body % 1) == {"global_step": 1, "n": 1, "by/class": 0.5}
    first = Path("run/output/a").read_text()
    assert expkit.run(run_dir="run")["n"] == 1 and Path("run/output/a").read_text() == first
    assert one(body % 2, mode="status")["to do"] == 1 and "code of one_job (single)" in capsys.readouterr().out
    assert one(body % 2)["n"] == 2 and Path("run/set_aside/1-earlier-job/output/a").read_text() == first
    with pytest.raises(expkit.RunError, match="no number as 'n'"):
        one("return {'n': 'high'}")
    assert not Path("run/output").exists()


def test_a_job_comes_back_from_its_mirror(workdir):
    body = "(output / 'a').write_text(str(os.urandom(8)))"
    one(body, "Job.mirror = 'drive'")
    first = Path("run/output/a").read_text()
    shutil.rmtree("run")
    one(body, "Job.mirror = 'drive'")
    assert Path("run/output/a").read_text() == first


@pytest.mark.parametrize(
    ("body", "is_prevented"),
    [
        ("(raw / 'a.txt').write_text('x')", True),
        ("(raw / 'new.txt').write_text('x')", True),
        ("(raw / 'a.txt').unlink()", True),
        ("Path('b.txt').write_text(Path('b.txt').read_text() + 'x')", True),
        ("subprocess.run(['sh', '-c', 'echo x >> raw/a.txt'])", False),
        ("Path('b.txt').read_text(); subprocess.run(['sh', '-c', 'echo x >> b.txt'])", False),
    ],
)
def test_a_job_that_writes_to_its_inputs_fails(workdir, body, is_prevented):
    Path("raw").mkdir()
    files = [Path("raw/a.txt"), Path("b.txt")]
    for file in files:
        file.write_text("mine")
    with pytest.raises(expkit.RunError, match="may not change its inputs"):
        one(body, signature=", raw: Path = Path('raw')")
    assert not Path("run/output").exists() and load("run/run.json")["status"] == "failed"
    assert all(file.read_text() == "mine" for file in files) == is_prevented


@pytest.mark.slow
def test_a_module_that_is_imported_by_a_computed_name_is_an_input(workdir):
    body = "import importlib; return {'n': importlib.import_module('plugin' + '_of_a_job').N}"
    for number in (1, 22):
        Path("plugin_of_a_job.py").write_text(f"N = {number}")
        sys.modules.pop("plugin_of_a_job", None)
        assert one(body)["n"] == number


def test_a_kill_between_the_record_and_the_rename_does_not_run_the_job_again(workdir, monkeypatch):
    def killed(self):
        raise fakes.Killed

    body = "print('x', file=open('ran.log', 'a')); (output / 'a').write_text('b')"
    with monkeypatch.context() as patch, pytest.raises(fakes.Killed):
        patch.setattr(plain._Attempt, "_publish", killed)
        one(body)
    assert not Path("run/output").exists()
    one(body)
    assert ran() == ["x"] and Path("run/output/a").read_text() == "b"


@pytest.mark.slow
def test_a_study_of_jobs_never_imports_tensorflow(workdir):
    write()
    # Whichever process tried would fail.
    Path("tensorflow.py").write_text("raise SystemExit('TensorFlow was imported.')")
    command = [sys.executable, "-c", "from expkit.commands.cli import main; main()", "--gin_file=draw.gin", "--jobs=2"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and ran() == ALL, done.stderr
    assert (
        "final: GUESS = 2, the best of search." in Path("runs/draw/table.md").read_text()
        and figure() == "LOSS[0.0, 0.01]"
    )
