"""An interrupted run ends with the same bits as an uninterrupted one."""

import os
import pty
import select
import signal

import pytest

from tests.processes import Process
from tests.runs_on_disk import TWO_REPLICAS, assert_same_run, bits, load, rows, steps, toy

SLOW = ("Experiment.train_steps=60", "Experiment.eval_every=10", "Experiment.actions=[@action.pause]")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    Process(*toy(*SLOW), cwd=folder).wait(0)
    return folder / "run"


@pytest.mark.slow
def test_killed_twice_mid_epoch_and_resumed(start, cli, workdir, whole):
    for step in (12, 34):
        start(*toy(*SLOW)).until(f"step {step}/60").kill()
    assert "Resuming from step" in cli(*toy(*SLOW)).stderr
    assert_same_run(workdir / "run", whole)
    record = load(workdir / "run/run.json")
    assert [attempt["status"] for attempt in record["attempts"]] == ["killed", "killed", "completed"]
    assert (record["status"], record["step"], record["format_version"]) == ("completed", 60, 2)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_saves_and_exits_75(start, cli, workdir, whole, stop):
    process = start(*toy(*SLOW, "Experiment.checkpoint_every=1000")).until("step 8/60")
    process.send(stop)
    assert "Traceback" not in process.wait(75).stderr
    record = load(workdir / "run/run.json")
    assert record["status"] == "preempted"
    assert steps(workdir / "run") == [record["step"]]
    assert 8 <= record["step"] < 60
    cli(*toy(*SLOW))
    assert_same_run(workdir / "run", whole)


@pytest.mark.slow
def test_a_signal_during_evaluation_saves_and_the_resume_evaluates(start, cli, workdir, whole):
    setup = """
        import os, signal
        from expkit.evaluation.evaluator import Evaluator
        run = Evaluator.run
        def interrupted(self, most=None):
            if most is None:
                os.kill(os.getpid(), signal.SIGTERM)
            return run(self, most)
        Evaluator.run = interrupted
    """
    cli(*toy(*SLOW, "Experiment.checkpoint_every=1000"), setup=setup, code=75)
    assert steps(workdir / "run") == [10]
    assert rows(workdir / "run")[-1]["step"] == 8
    cli(*toy(*SLOW))
    assert_same_run(workdir / "run", whole)


@pytest.mark.slow
def test_closing_the_terminal_saves(start, workdir):
    terminal, other_end = pty.openpty()
    setup = f"""
        import os, sys
        os.setsid()
        own = os.open({os.ttyname(other_end)!r}, os.O_RDWR)  # It becomes the controlling terminal.
        sys.stdout, sys.stderr = (open(os.dup2(own, number), "w") for number in (1, 2))
    """
    process, shown = start(*toy(*SLOW, "Experiment.checkpoint_every=1000"), setup=setup), b""
    while b"step 10 " not in shown:
        assert process.code is None, shown
        shown += os.read(terminal, 65536) if select.select([terminal], [], [], 0.1)[0] else b""
    os.close(other_end), os.close(terminal)
    process.wait(75)
    record = load(workdir / "run/run.json")
    assert (record["message"], steps(workdir / "run")) == ("Stopped by SIGHUP", [record["step"]])


@pytest.mark.slow
def test_under_nohup_a_hangup_is_ignored(start):
    process = start(*toy(*SLOW), setup="import signal; signal.signal(signal.SIGHUP, signal.SIG_IGN)").until("step 8/60")
    process.send(signal.SIGHUP)
    process.wait(0)


def test_a_second_ctrl_c_leaves_while_tensorflow_is_busy(start):
    setup = """
        import sys, tensorflow as tf
        from expkit.training.stepper import Stepper
        def never_returns(*_):
            print("busy", file=sys.stderr, flush=True)
            tf.queue.FIFOQueue(1, tf.int32).dequeue()
        Stepper.run = never_returns
    """
    process = start(*toy(), setup=setup).until("busy")
    process.send(signal.SIGINT)
    process.until("Press Ctrl-C again").send(signal.SIGINT)
    process.wait(130, timeout=20)


@pytest.mark.slow
def test_cadence_evaluation_and_histograms_never_change_the_weights(cli, workdir, whole):
    operating = ["log_every=7", "eval_every=3", "checkpoint_every=11", "histograms=True", "eval_batch_size=5"]
    cli(*toy("Experiment.train_steps=60", *(f"Experiment.{binding}" for binding in operating)))
    assert bits(workdir / "run") == bits(whole)
    losses = {row["step"]: row["train/total_loss"] for row in rows(whole)}
    shared = [row for row in rows(workdir / "run") if row["step"] in losses]
    assert len(shared) > 5
    assert all(row["train/total_loss"] == losses[row["step"]] for row in shared)


@pytest.mark.slow
def test_the_operative_config_alone_repeats_the_run(cli, workdir, whole):
    (workdir / "copy.gin").write_text((whole / "operative_config.gin").read_text())
    cli("--gin_file=copy.gin", "--mode=train", "--run_dir=run")
    assert_same_run(workdir / "run", whole)


@pytest.mark.slow
def test_another_seed_gives_another_run(cli, workdir, whole):
    cli(*toy("Experiment.train_steps=60", "Experiment.seed=1"))
    assert rows(workdir / "run")[0]["train/input"] != rows(whole)[0]["train/input"]


@pytest.mark.slow
def test_two_replicas_resume_exactly(start, cli, workdir):
    mirrored = (*SLOW, *TWO_REPLICAS)
    cli(*toy(*mirrored, run_dir="whole"))
    start(*toy(*mirrored)).until("step 22/60").kill()
    cli(*toy(*mirrored))
    assert_same_run(workdir / "run", workdir / "whole")


@pytest.mark.slow
def test_a_finished_run_trains_nothing_and_prints_its_result(cli, workdir):
    first = cli(*toy(mode="train_then_eval"))
    before = {path: path.stat().st_mtime_ns for path in (workdir / "run").glob("[!.]*")}
    again = cli("--run_dir=run", "--mode=train_then_eval")
    assert "nothing to train" in again.stderr
    assert "eval/accuracy" in again.stdout
    assert again.stdout == first.stdout
    assert {path: path.stat().st_mtime_ns for path in before} == before
