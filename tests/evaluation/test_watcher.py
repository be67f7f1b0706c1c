"""Each checkpoint is evaluated exactly once, or its loss is recorded."""

import re
import shutil
import signal

import pytest

from tests.processes import Process
from tests.runs_on_disk import evaluated, load, rows, steps, toy
from tests.training.short_runs import EAGER, line

pytestmark = pytest.mark.bare

ALL = [5, 10, 15, 20]
WATCH = ("--run_dir=run", "--mode=eval")


def scored(*watchers):
    return [int(step) for watcher in watchers for step in re.findall(r"Evaluated step (\d+)", watcher.stderr)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    Process(*toy("Experiment.eval_every=5"), cwd=folder).wait(0)
    return folder / "run"


@pytest.fixture
def run(workdir, trained):
    return shutil.copytree(trained, workdir / "run")


@pytest.mark.slow
def test_a_late_watcher_scores_every_checkpoint_as_the_trainer_did(cli, run):
    assert not list(run.glob("result*"))
    assert scored(cli(*WATCH)) == ALL
    for row in rows(run):
        if "eval/loss" in row:
            scores = {name: value for name, value in row.items() if name.startswith("eval/")}
            assert load(run / f"result_{row['step']}.json") == {"global_step": row["step"], **scores}
    assert load(run / "result.json") == load(run / "result_20.json")
    assert scored(cli("--run_dir=run", "--mode=continuous_eval")) == []


@pytest.mark.slow
def test_an_early_and_slow_watcher_keeps_its_checkpoints(start, cli, workdir):
    watcher = start(*line(EAGER, mode="eval", run_dir=None)).until("No trainer is running")
    watcher.send(signal.SIGSTOP)
    cli(*line(EAGER, "Experiment.keep_checkpoints=1", run_dir=None))
    (run,) = workdir.glob("runs/*")
    assert steps(run) == ALL
    watcher.send(signal.SIGCONT)
    assert scored(watcher.wait(0)) == ALL
    assert steps(run) == [20]


@pytest.mark.slow
def test_beyond_the_cap_losses_are_recorded(start, cli, workdir):
    start(*WATCH).until("No trainer is running").kill()
    cli(*line(EAGER, "Experiment.keep_checkpoints=1", "Experiment.keep_for_watchers=1"))
    watcher = cli(*WATCH)
    assert scored(watcher) == [15, 20]
    assert "No result for step(s) 5, 10" in watcher.stderr
    assert list(load(workdir / "run/missed.json")) == ["5", "10"]


@pytest.mark.slow
def test_a_killed_watcher_and_its_two_successors_share_the_work(start, workdir):
    slow = ("Experiment.train_steps=100", "Experiment.keep_checkpoints=1", "Experiment.actions=[@action.pause]")
    first = start(*WATCH).until("No trainer is running")
    trainer = start(*line(EAGER, *slow, "action.pause.seconds=0.1"))
    first.until("Evaluated step 10").kill()
    before = {path: path.stat().st_mtime_ns for path in workdir.glob("run/result_*.json")}
    successors = [process.wait(0) for process in (start(*WATCH), start(*WATCH))]
    trainer.wait(0)
    assert evaluated(workdir / "run") == list(range(5, 101, 5))
    assert len(scored(*successors)) == 20 - len(before)
    assert {path: path.stat().st_mtime_ns for path in before} == before


@pytest.mark.slow
def test_the_watcher_outwaits_a_living_trainer_but_not_a_dead_one(start, workdir):
    slow = ("Experiment.actions=[@action.pause]", "action.pause.seconds=600", "Experiment.log_every=6")
    trainer = start(*line(EAGER, *slow)).until("step 6/")
    watcher = start(*WATCH, "--eval_timeout=0").until("Waiting for a checkpoint after step 5")
    trainer.kill()
    assert "was killed after step 5 of 20" in watcher.wait(1).stderr
    assert evaluated(workdir / "run") == [5]


@pytest.mark.slow
def test_the_watcher_ends_after_an_early_stop(cli, workdir):
    stop = ["metric='loss'", "direction='min'", "patience=1", "min_delta=99"]
    bindings = [f"action.early_stopping.{binding}" for binding in stop]
    cli(*line(EAGER, "Experiment.actions=[@action.early_stopping]", "Experiment.eval_every=4", *bindings))
    assert scored(cli(*WATCH, "--eval_timeout=0")) == [5, 8]


@pytest.mark.slow
def test_a_damaged_checkpoint_is_recorded_and_the_rest_are_scored(cli, run):
    (run / "checkpoints/ckpt-10/variables.index").write_bytes(b"")
    assert scored(cli(*WATCH)) == [5, 15, 20]
    assert "damaged" in load(run / "missed.json")["10"]


@pytest.mark.slow
def test_overrides_get_their_own_results_and_leave_the_record_alone(cli, run):
    cli(*WATCH, "--checkpoint=latest")
    before = {path: path.read_bytes() for path in run.glob("*.*") if path.is_file()}
    cli(*WATCH, "--checkpoint=20", "--gin_bindings=task.toy.eval_noise=3")
    (folder,) = (run / "evals").iterdir()
    assert folder.name.startswith("eval_noise=3.0-")
    assert "task.toy.eval_noise = 3" in (folder / "config.gin").read_text()
    assert load(folder / "result.json")["eval/loss"] > 1.2 * load(run / "result.json")["eval/loss"]
    assert {path: path.read_bytes() for path in run.glob("*.*") if path.is_file()} == before


def test_nothing_is_scored_without_a_checkpoint(cli, run, workdir):
    assert "It has: 5, 10, 15, 20" in cli(*WATCH, "--checkpoint=7", code=2).stderr
    assert "no best checkpoint" in cli(*WATCH, "--checkpoint=best", code=2).stderr
    stderr = cli("--run_dir=run/checkpoints/ckpt-5", "--mode=eval", code=2).stderr
    assert f"--run_dir={run} --checkpoint=5" in stderr
    assert "There is no run to evaluate" in cli("--run_dir=typo", "--mode=eval", "--eval_timeout=0", code=1).stderr
    assert not (workdir / "typo").exists()
    assert evaluated(run) == []


def test_a_mode_that_finds_no_run_lists_the_near_ones(cli, workdir, trained):
    shutil.copytree(trained, workdir / "runs/toy-older")
    stderr = cli(*toy("LEARNING_RATE=0.5", mode="eval", run_dir=None), "--checkpoint=latest", code=2).stderr
    assert "toy-older  (Experiment.learning_rate = 0.02)" in stderr
