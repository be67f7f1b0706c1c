"""Several worker processes on loopback."""

import signal
import time

import numpy as np
import psutil
import pytest
import tensorflow as tf

import expkit
from expkit.engines.processes import share_gpus
from expkit.engines.workers import _free_addresses
from expkit.runtime.topology import Topology
from expkit.runtime.workers import Workers
from tests.processes import Process
from tests.runs_on_disk import TWO_REPLICAS, assert_same_run, load, rows, steps, tensors, toy
from tests.shrunk import NO_JITTER

pytestmark = pytest.mark.bare

slow = pytest.mark.slow

LOCAL = "--gin_file=local_workers.gin"
SLOW = ("Experiment.train_steps=40", "Experiment.eval_every=10", "Experiment.actions=[@action.pause]")
PATIENT = ("Experiment.strategy=@strategy.multi_worker", "strategy.multi_worker.timeout_seconds=6")


def environments():
    addresses = _free_addresses(2)
    return [{"TF_CONFIG": Topology(addresses, index, "").tf_config()} for index in range(2)]


@pytest.fixture
def pair(start):
    return lambda *command: [start(*command, environment=environment) for environment in environments()]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    Process(*toy(*SLOW), LOCAL, cwd=folder).wait(0)
    return folder / "run"


@pytest.mark.parametrize("config", ["simclr.gin", "classify.gin"])
@slow
def test_one_replica_two_replicas_and_two_workers_agree(cli, workdir, config):
    bindings = [
        "model.convnet.widths=[8]",
        "model.convnet.strides=[2]",
        "Experiment.optimizer=@optimizer.sgd",
        "Experiment.schedule=@schedule.constant",
        "Experiment.train_steps=4",
        "Experiment.batch_size=16",
        "Experiment.eval_batch_size=98",
        "Experiment.global_clip_norm=0.5",
    ]
    if config == "simclr.gin":  # In the batches of its own split, one ReLU's input is 0 up to rounding.
        bindings += [
            NO_JITTER,
            "train/dataset.digits.split='train'",
            "Experiment.eval_data={'test': @test/dataset.digits}",
        ]
    expkit.run(config, bindings, "train_then_eval", "one")
    expkit.run(config, bindings + TWO_REPLICAS, "train_then_eval", "replicas")
    flags = [f"--gin_bindings={binding}" for binding in bindings]
    cli(f"--gin_file={config}", LOCAL, "--run_dir=workers", *flags)
    assert load("workers/run.json")["attempts"][0]["workers"] == 2
    for run in ("replicas", "workers"):
        assert rows(run)[-1] == pytest.approx(rows("one")[-1], abs=1e-5)
        assert load(f"{run}/result.json") == pytest.approx(load("one/result.json"), abs=1e-5)
        for name, value in tensors("one").items():
            np.testing.assert_allclose(tensors(run)[name], value, atol=1e-5, err_msg=name)


@slow
@pytest.mark.bare("description")
def test_after_a_kill_and_a_signal_the_run_ends_as_an_uninterrupted_one(pair, workdir, whole):
    chief, other = pair(*toy(*SLOW))
    chief.until("step 8/")
    other.kill()
    assert chief.wait(timeout=60).code not in (0, 75)

    chief, other = pair(*toy(*SLOW))
    chief.until("step 16/")
    other.send(signal.SIGTERM)
    assert [worker.wait().code for worker in (chief, other)] == [75, 75]
    record = load(workdir / "run/run.json")
    assert (record["status"], record["step"]) == ("preempted", steps(workdir / "run")[-1])
    assert record["step"] >= 16

    assert [worker.wait().code for worker in pair(*toy(*SLOW))] == [0, 0]
    assert_same_run(workdir / "run", whole)
    assert len(list(workdir.glob("run/tensorboard/train/events*"))) == 3


@slow
def test_actions_steer_every_worker(pair, workdir):
    watch = ["metric='accuracy'", "direction='max'", "min_delta=2"]
    bindings = [
        f"action.{name}.{setting}"
        for name, patience in (("early_stopping", 3), ("reduce_on_plateau", 1))
        for setting in (*watch, f"patience={patience}")
    ]
    actions = "Experiment.actions=[@action.early_stopping, @action.reduce_on_plateau]"
    for worker in pair(*toy(actions, "Experiment.eval_every=2", *bindings)):
        worker.wait(0)
    assert [row["learning_rate"] for row in rows("run")] == pytest.approx([0.02, 0.02, 0.002, 0.0002])


@slow
def test_a_stuck_or_absent_peer_cannot_hang_the_job(start, pair, workdir):
    """The three jobs run side by side, since each of them mostly waits."""
    stuck = "import time; from expkit.training.stepper import Stepper; Stepper.run = lambda *_: time.sleep(600)"
    lonely = start(*toy(*PATIENT, run_dir="lonely"), environment=environments()[0])
    first, second = environments()
    start(*toy(*PATIENT), environment=second, setup=stuck)
    with_stuck_worker = start(*toy(*PATIENT), environment=first)
    (workdir / "gate").write_text("2")  # This chief is stuck between two steps.
    _, with_stuck_chief = pair(*toy(*PATIENT, "Experiment.actions=[@action.gate]", run_dir="gated"))

    message = with_stuck_worker.wait(1, timeout=120).stderr.partition("\nError: ")[2]
    assert "stopped answering" in message and "timeout_seconds = 6" in message
    assert "timeout_seconds = 6" in with_stuck_chief.wait(1, timeout=120).stderr
    assert rows("gated")[-1]["step"] == 2
    assert "unless all join within 6 s" in lonely.wait(1).stderr


@pytest.fixture
def aborts(monkeypatch):
    """The reasons for which collective ops would have been aborted."""
    monkeypatch.setattr("expkit.runtime.internals.abort_collectives", (reasons := []).append)
    return reasons


def keep_busy(timeout, until):
    strategy = tf.distribute.OneDeviceStrategy("CPU")
    strategy.timeout_seconds = timeout
    with Workers(strategy).timed():
        while not until():
            pass


@slow
def test_a_step_may_compute_for_longer_than_the_timeout(aborts):
    end = time.monotonic() + 1.2
    keep_busy(timeout=0.5, until=lambda: time.monotonic() > end)
    assert aborts == []


@slow
def test_a_wait_that_keeps_a_core_busy_ends_too(aborts, monkeypatch):
    monkeypatch.setattr("expkit.runtime.workers._MOST_BUSY_SECONDS", 0.3)
    end = time.monotonic() + 60
    keep_busy(timeout=0.1, until=lambda: aborts or time.monotonic() > end)
    assert len(aborts) == 1 and "timeout_seconds = 0.1" in aborts[0]


@slow
def test_threads_do_not_pile_up_with_the_steps_and_ctrl_c_saves_and_leaves_no_worker(start, workdir):
    (workdir / "gate").write_text("4")
    launcher = start(*toy("Experiment.train_steps=100", "Experiment.actions=[@action.gate]"), LOCAL).until("step 4/")
    chief, workers = psutil.Process(load("run/run.json")["attempts"][0]["pid"]), psutil.Process(launcher.pid).children()
    early = chief.num_threads()
    (workdir / "later").write_text("90")
    (workdir / "later").replace(workdir / "gate")
    launcher.until("step 90/")
    assert chief.num_threads() < early + 50

    launcher.send(signal.SIGINT)
    launcher.wait(75)
    assert load("run/run.json")["status"] == "preempted"
    assert len(workers) == 2 and not any(worker.is_running() for worker in workers)


@pytest.mark.parametrize(
    ("visible", "shares", "expected"), [("0,1,2,5", 2, ["0,1", "2,5"]), ("3,4", 3, ["3", "4", "3"]), ("", 1, [None])]
)
def test_gpus_are_dealt_out(monkeypatch, visible, shares, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [environment.get("CUDA_VISIBLE_DEVICES") for environment in share_gpus(shares)] == expected


@slow
def test_local_workers_never_share_a_gpu(cli, workdir):
    refused = cli(*toy(), LOCAL, environment={"CUDA_VISIBLE_DEVICES": "0"}, code=2)
    assert "NCCL refuses two workers on one" in refused.stderr
    assert not (workdir / "run").exists()


@slow
def test_local_workers_listen_on_loopback_alone(start, workdir):
    (workdir / "gate").write_text("2")
    job = start(*toy("Experiment.train_steps=4", "Experiment.actions=[@action.gate]"), LOCAL)
    job.until((workdir / "run/metrics.jsonl").exists)
    sockets = [own for child in psutil.Process(job.pid).children(recursive=True) for own in child.net_connections()]
    (workdir / "gate").write_text("1000")
    job.wait(0)
    assert [own.laddr.ip for own in sockets if own.status == psutil.CONN_LISTEN] == ["127.0.0.1"] * 2
