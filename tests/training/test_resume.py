"""An interrupted run ends with the same bits as an uninterrupted one."""

import os
import pty
import select
import shutil
import signal
from pathlib import Path

import pytest

from expkit.storage import atomic
from tests.processes import Process
from tests.runs_on_disk import assert_same_run, bits, flags, load, rows, steps, toy
from tests.training.short_runs import EAGER, line

pytestmark = pytest.mark.bare

LONG = ("Experiment.train_steps=60", "Experiment.eval_every=10")
SLOW = (*LONG, "Experiment.actions=[@action.pause]")
UNSAVED = (*LONG, "Experiment.checkpoint_every=1000")


def held_at(step):
    """Returns the binding that has a run wait after logging `step`, until a signal comes."""
    Path("gate").write_text(str(step))
    return "Experiment.actions=[@action.gate]"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """An uninterrupted run, and what its command printed."""
    folder = tmp_path_factory.mktemp("whole")
    return folder / "run", Process(*toy(*LONG, mode="train_then_eval"), cwd=folder).wait(0).stdout


@pytest.fixture
def whole(finished):
    return finished[0]


SIGNAL_DURING_EVALUATION = """
    import os, signal
    from expkit.evaluation.evaluator import Evaluator
    run = Evaluator.run
    def interrupted(self, most=None, **options):
        if most is None:
            os.kill(os.getpid(), signal.SIGTERM)
        return run(self, most, **options)
    Evaluator.run = interrupted
"""


@pytest.mark.slow
def test_signals_save_and_exit_75_and_kills_lose_nothing(start, cli, workdir, whole):
    run = workdir / "run"
    cli(*toy(*UNSAVED), setup=SIGNAL_DURING_EVALUATION, code=75)
    assert (steps(run), rows(run)[-1]["step"]) == ([10], 8)

    for stop, step in ((signal.SIGUSR1, 14), (signal.SIGINT, 22)):
        saved = steps(run)
        process = start(*toy(*UNSAVED, held_at(step))).until(f"step {step}/60")
        process.send(stop)
        assert "Traceback" not in process.wait(75).stderr
        record = load(run / "run.json")
        assert steps(run) == [*saved, record["step"]]
        assert step <= record["step"] <= step + 2

    for step in (34, 48):  # In the middle of an epoch, and between two checkpoints.
        start(*toy(*LONG, held_at(step))).until(f"step {step}/60").kill()
    assert "Resuming from step" in cli(*toy(*LONG)).stderr
    assert_same_run(run, whole)
    record = load(run / "run.json")
    assert [attempt["status"] for attempt in record["attempts"]] == [*["preempted"] * 3, *["killed"] * 2, "completed"]
    assert (record["status"], record["step"], record["format_version"]) == ("completed", 60, 2)


@pytest.mark.slow
def test_closing_the_terminal_saves(start, workdir):
    terminal, other_end = pty.openpty()
    setup = f"""
        import os, sys
        os.setsid()
        own = os.open({os.ttyname(other_end)!r}, os.O_RDWR)  # It becomes the controlling terminal.
        sys.stdout, sys.stderr = (open(os.dup2(own, number), "w") for number in (1, 2))
    """
    process, shown = start(*line(*SLOW, "Experiment.checkpoint_every=1000"), setup=setup), b""
    while b"step 10 " not in shown:
        assert process.code is None, shown
        shown += os.read(terminal, 65536) if select.select([terminal], [], [], 0.1)[0] else b""
    os.close(other_end), os.close(terminal)
    process.wait(75)
    record = load(workdir / "run/run.json")
    assert (record["message"], steps(workdir / "run")) == ("Stopped by SIGHUP", [record["step"]])


@pytest.mark.slow
def test_under_nohup_a_hangup_is_ignored(start, workdir):
    process = start(*line(EAGER, held_at(8)), setup="import signal; signal.signal(signal.SIGHUP, signal.SIG_IGN)")
    process.until("step 8/20").send(signal.SIGHUP)
    atomic.write_text(workdir / "gate", "21")
    process.wait(0)


@pytest.mark.slow
def test_a_second_ctrl_c_leaves_while_tensorflow_is_busy(start):
    setup = """
        import sys, tensorflow as tf
        from expkit.training.stepper import Stepper
        def never_returns(*_):
            print("busy", file=sys.stderr, flush=True)
            tf.queue.FIFOQueue(1, tf.int32).dequeue()
        Stepper.run = never_returns
    """
    process = start(*line(EAGER), setup=setup).until("busy")
    process.send(signal.SIGINT)
    process.until("Press Ctrl-C again").send(signal.SIGINT)
    process.wait(130, timeout=20)


@pytest.mark.slow
def test_the_operative_config_alone_repeats_the_run_whatever_the_cadence_and_histograms(cli, workdir, whole):
    operating = ["log_every=7", "eval_every=3", "checkpoint_every=11", "histograms=True", "eval_batch_size=5"]
    shutil.copy(whole / "operative_config.gin", "copy.gin")
    cli("--gin_file=copy.gin", "--mode=train", "--run_dir=run", *flags(*(f"Experiment.{one}" for one in operating)))
    assert bits(workdir / "run") == bits(whole)
    losses = {row["step"]: row["train/total_loss"] for row in rows(whole)}
    shared = [row for row in rows(workdir / "run") if row["step"] in losses]
    assert len(shared) > 5
    assert all(row["train/total_loss"] == losses[row["step"]] for row in shared)


@pytest.mark.slow
def test_another_seed_gives_another_run(cli, workdir, whole):
    cli(*toy(EAGER, "Experiment.train_steps=2", "Experiment.seed=1"))
    assert rows(workdir / "run")[0]["train/input"] != rows(whole)[0]["train/input"]


@pytest.mark.slow
def test_a_finished_run_trains_nothing_and_prints_its_result(cli, finished):
    run, printed = finished
    before = {path: path.stat().st_mtime_ns for path in run.glob("[!.]*")}
    again = cli("--run_dir=run", "--mode=train_then_eval", cwd=run.parent)
    assert "nothing to train" in again.stderr
    assert "eval/accuracy" in again.stdout
    assert again.stdout == printed
    assert {path: path.stat().st_mtime_ns for path in before} == before
