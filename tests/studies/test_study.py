"""Studies through the command line, with real processes."""

import shutil
import signal
from pathlib import Path

import psutil
import pytest

import expkit
from tests.runs.line import START, edit
from tests.runs_on_disk import assert_same_run, csv_rows, load, steps
from tests.studies import project
from tests.studies.project import attempts, exact_error, expected, replace

pytestmark = pytest.mark.slow

PAPER = ("--gin_file=paper.gin", "--jobs=2")
LOW, HIGH = "LEARNING_RATE=0.01", "LEARNING_RATE=0.02"
RUNS = [f"final/{HIGH}", f"first/{LOW}", f"first/{HIGH}", f"second/{LOW}", f"second/{HIGH}"]


@pytest.fixture(autouse=True)
def files(workdir):
    project.write()


def reported():
    return {row["run"]: float(row["eval/error"]) for row in csv_rows("runs/paper/report.csv")}


def started_by(cli, *flags):
    before = attempts()
    cli(*PAPER, *flags)
    return sorted(name.partition("-")[0] for name, count in attempts().items() if before.get(name) != count)


def assert_right():
    assert exact_error(0.02) > exact_error(0.015) > exact_error(0.01)
    values = [expected(0.02, 0.1), expected(0.01), expected(0.02), expected(0.01, 0.03), expected(0.02, 0.03)]
    assert reported() == dict(zip(RUNS, values, strict=True))


def test_an_edit_reruns_only_what_it_reaches_and_undoing_it_reruns_nothing(cli, workdir):
    assert started_by(cli) == RUNS
    assert_right()
    parent = workdir / "runs/paper/first" / LOW
    cli(
        "--gin_file=child.gin",
        f"--gin_bindings=PARENT='{parent}'",
        "--gin_bindings=LEARNING_RATE=0.03",
        "--run_dir=alone",
    )
    assert_same_run("alone", f"runs/paper/second/{LOW}")
    assert not list(workdir.glob("runs/paper/*/*/export"))
    cli(f"--run_dir={parent}", "--mode=export")
    assert load(parent / "export/saved_model/export.json")["step"] == 6

    replace("second.gin", "0.03", "0.04")
    assert "to do    Experiment.learning_rate: 0.03 -> 0.04" in cli(*PAPER, "--mode=status").stdout
    assert started_by(cli) == RUNS[3:]
    assert [value for name, value in reported().items() if "second" in name] == [
        expected(0.01, 0.04),
        expected(0.02, 0.04),
    ]
    replace("second.gin", "0.04", "0.03")
    assert started_by(cli) == []
    assert_right()

    assert started_by(cli, "--gin_bindings=first:sweep.grid={'LEARNING_RATE': [0.015, 0.02]}") == [
        "first/LEARNING_RATE=0.015",
        "second/LEARNING_RATE=0.015",
    ]
    assert len(reported()) == 5
    replace("tuning.py", "self.parent = parent", "self.parent = Path(parent)")
    assert started_by(cli) == [RUNS[0], *RUNS[3:]]
    replace("tuning.py", "self.parent = Path(parent)", "self.parent = parent  # A comment.")
    assert started_by(cli) == []

    edit(START, eval_data=3)
    assert started_by(cli, "--gin_bindings=study.parts=['second.gin']") == []
    assert reported()[RUNS[1]] != expected(0.01)
    edit(START, train_data=2)
    assert "training data: " in cli(*PAPER, "--mode=status").stdout
    assert started_by(cli, "--gin_bindings=study.parts=['second.gin']") == RUNS[1:]
    START.write()
    assert started_by(cli) == []
    assert_right()

    before = attempts()
    assert "11 superseded run(s) and 10 spare checkpoint(s)" in cli(*PAPER, "--mode=clean").stdout
    assert attempts() == before
    cli("--run_dir=runs/paper", "--mode=clean", "--yes")
    assert (list(attempts()), steps(f"runs/paper/{RUNS[0]}")) == (RUNS, [6])
    assert "5 done." in cli("--run_dir=runs/paper", "--mode=status").stdout

    shutil.move("runs/paper", "moved")
    assert "5 runs: 0 to run" in cli(*PAPER, "--run_dir=moved").stderr


def test_a_new_seed_runs_alone_is_inherited_and_is_averaged(cli, workdir):
    replace("first.gin", "[0.01, 0.02]", "[0.02]")
    cli(*PAPER)
    assert started_by(cli, "--gin_bindings=first:sweep.seeds=2") == [
        f"{s}/{HIGH},seed=1" for s in ("final", "first", "second")
    ]
    assert load(f"runs/paper/second/{HIGH},seed=1/run.json")["settings"]["Experiment.seed"]["value"] == "1"
    assert [(row["seeds eval/error"], row["notes"]) for row in csv_rows("runs/paper/report.csv")] == [("2", "")] * 6


def test_a_child_follows_its_own_parent_and_a_failure_blocks_only_descendants(start, cli, workdir):
    Path(f"hold-{HIGH}").touch()
    study = start(*PAPER).until(f"Finished second/{LOW}")
    assert "Another trainer" in cli(*PAPER, code=2).stderr
    status = cli(*PAPER, "--mode=status").stdout
    assert "2 done, 1 running, 2 waiting." in status
    Path(f"fail-{HIGH}").touch()
    Path(f"hold-{HIGH}").unlink()
    assert "1 run(s) failed, so 1 run(s) and the stage final could not start" in study.wait(1).stderr
    assert "failed   ValueError: Told to fail." in cli("--run_dir=runs/paper", "--mode=status").stdout
    Path(f"fail-{HIGH}").unlink()
    assert started_by(cli) == [RUNS[0], RUNS[2], RUNS[4]]
    assert_right()


@pytest.mark.parametrize("with_children", [False, True])
def test_after_a_kill_the_same_command_finishes_with_the_same_results(start, cli, with_children):
    Path(f"hold-{HIGH}").touch()
    study = start(*PAPER).until(f"Started second/{LOW}")
    children = psutil.Process(study.pid).children()
    study.kill()
    for child in children if with_children else ():
        child.send_signal(signal.SIGKILL)
    again = start(*PAPER).until(" to run, ")
    assert not [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]
    Path(f"hold-{HIGH}").unlink()
    again.wait(0)
    assert list(attempts()) == RUNS
    assert attempts()[f"first/{LOW}"] == 1
    assert_right()


def test_a_run_whose_data_changed_after_planning_is_no_parent(cli, workdir):
    setup = """
        from expkit.studies.planner import Planner
        from tests.runs.line import START, edit
        begin = Planner.begin
        Planner.begin = lambda self: (begin(self), edit(START, train_data=2))
    """
    assert "The data changed while the study ran" in cli(*PAPER, setup=setup, code=1).stderr
    assert list(attempts()) == RUNS[1:3]
    START.write()
    cli(*PAPER)
    assert sorted(reported().values()) == sorted(
        (expected(*rates) for rates in [(0.02, 0.1), (0.01,), (0.02,), (0.01, 0.03), (0.02, 0.03)]),
        key=lambda e: e.expected,
    )


def test_a_search_is_a_stage_like_any_other(cli, workdir):
    replace(
        "first.gin",
        "sweep.grid = {'LEARNING_RATE': [0.01, 0.02]}",
        "sweep.search = {'LEARNING_RATE': ('log', 0.01, 0.02)}",
    )
    flags = ["--gin_bindings=study.parts=['final.gin']", "--gin_bindings=first:sweep.trials=2"]
    assert len(started_by(cli, *flags)) == 3
    rates = [float(entry["settings"]["LEARNING_RATE"]) for entry in load("runs/paper/first/sweep.json")["trials"]]
    assert [value for name, value in reported().items() if "final" in name] == [
        expected(max(rates, key=exact_error), 0.1)
    ]
    assert len(started_by(cli, *flags, "--gin_bindings=first:Experiment.train_steps=2")) == 3
    assert started_by(cli, *flags) == []
    assert len(reported()) == 3


def test_a_search_that_repeats_a_point_runs_it_once_and_comes_back_from_its_mirror(cli):
    replace("first.gin", "sweep.grid = {'LEARNING_RATE': [0.01, 0.02]}", "sweep.search = {'LEARNING_RATE': [0.01]}")
    flags = ["study.parts=['final.gin']", "first:sweep.trials=3", "*:Experiment.mirror='drive'"]
    flags = [f"--gin_bindings={binding}" for binding in flags]
    assert len(started_by(cli, *flags)) == 2
    shutil.rmtree("runs")
    assert "Started" not in cli(*PAPER, *flags).stderr
    assert list(reported().values()) == [expected(0.01), expected(0.01, 0.1)]


def test_a_study_comes_back_from_its_mirror_and_restarts(cli, workdir):
    mirrored = ("--gin_file=final.gin", "--gin_bindings=*:Experiment.mirror='drive'", "--jobs=2")
    cli(*mirrored)
    before = attempts("runs/final")
    shutil.rmtree("runs")
    assert "Started" not in cli(*mirrored).stderr
    assert attempts("runs/final") == before
    assert cli(*mirrored, "--restart").stderr.count("Started") == 3
    assert attempts("runs/final") == before
    assert expkit.run(mode="status", run_dir="runs/final")["done"] == 3


def test_an_export_that_was_asked_for_is_not_left_with_older_weights(cli, workdir):
    replace("first.gin", "[0.01, 0.02]", "[0.01]")
    cli("--gin_file=final.gin", "--run_dir=study")
    run = f"--run_dir=study/first/{LOW}"
    cli(run, "--mode=export")
    cli(run, "--gin_bindings=Experiment.train_steps=7", "--allow_changes")
    assert load(f"study/first/{LOW}/export/saved_model/export.json")["step"] == 7
