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

pytestmark = pytest.mark.slow

SLOW = ("Experiment.train_steps=40", "Experiment.eval_every=10", "Experiment.actions=[@action.pause]")
PATIENT = ("Experiment.strategy=@strategy.multi_worker", "strategy.multi_worker.timeout_seconds=10")


def environments():
    addresses = _free_addresses(2)
    return [{"TF_CONFIG": Topology(addresses, index, "").tf_config()} for index in range(2)]


@pytest.fixture
def pair(start):
    return lambda *command: [start(*command, environment=environment) for environment in environments()]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    Process(*toy(*SLOW), "--gin_file=local_workers.gin", cwd=folder).wait(0)
    return folder / "run"


@pytest.mark.parametrize("config", ["simclr.gin", "classify.gin"])
def test_one_replica_two_replicas_and_two_workers_agree(cli, workdir, config):
    bindings = [
        "model.convnet.widths=[8, 8]",
        "model.convnet.strides=[1, 2]",
        "Experiment.optimizer=@optimizer.sgd",
        "Experiment.schedule=@schedule.constant",
        "Experiment.train_steps=4",
        "Experiment.batch_size=16",
        "Experiment.eval_batch_size=98",
        "Experiment.global_clip_norm=0.5",
    ]
    if config == "simclr.gin":  # In the batches of its own split, one ReLU's input is 0 up to rounding.
        bindings += ["train/dataset.digits.split='train'", "Experiment.eval_data={'test': @test/dataset.digits}"]
    expkit.run(config, bindings, "train_then_eval", "one")
    expkit.run(config, bindings + TWO_REPLICAS, "train_then_eval", "replicas")
    flags = [f"--gin_bindings={binding}" for binding in bindings]
    cli(f"--gin_file={config}", "--gin_file=local_workers.gin", "--run_dir=workers", *flags)
    assert load("workers/run.json")["attempts"][0]["workers"] == 2
    for run in ("replicas", "workers"):
        assert rows(run)[-1] == pytest.approx(rows("one")[-1], abs=1e-5)
        assert load(f"{run}/result.json") == pytest.approx(load("one/result.json"), abs=1e-5)
        for name, value in tensors("one").items():
            np.testing.assert_allclose(tensors(run)[name], value, atol=1e-5, err_msg=name)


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


def test_a_stuck_or_absent_peer_cannot_hang_the_job(start, workdir):
    stuck = "import time; from expkit.training.stepper import Stepper; Stepper.run = lambda *_: time.sleep(600)"
    lonely = start(*toy(*PATIENT, run_dir="other"), environment=environments()[0])
    first, second = environments()
    start(*toy(*PATIENT), environment=second, setup=stuck)
    message = start(*toy(*PATIENT), environment=first).wait(1, timeout=120).stderr.partition("\nError: ")[2]
    assert "stopped answering" in message and "timeout_seconds = 10" in message
    assert "unless all join within 10 s" in lonely.wait(1).stderr


def test_a_chief_that_is_stuck_between_steps_cannot_hang_the_others(pair, workdir):
    (workdir / "gate").write_text("2")
    _, other = pair(*toy(*PATIENT, "Experiment.actions=[@action.gate]"))
    assert "timeout_seconds = 10" in other.wait(1, timeout=120).stderr


def test_a_step_may_compute_for_longer_than_the_timeout(start, workdir):
    slow = """
        import time
        from expkit.training.stepper import Stepper

        def slowly(stepper, step, *rest, run=Stepper.run):
            end = time.monotonic() + (0 if step else 12)
            while time.monotonic() < end:
                pass
            return run(stepper, step, *rest)

        Stepper.run = slowly
    """
    workers = [start(*toy(*PATIENT), environment=environment, setup=slow) for environment in environments()]
    assert [worker.wait().code for worker in workers] == [0, 0]


def test_a_wait_that_keeps_a_core_busy_ends_too(monkeypatch):
    reasons, strategy = [], tf.distribute.OneDeviceStrategy("CPU")
    strategy.timeout_seconds = 0.1
    monkeypatch.setattr("expkit.runtime.internals.abort_collectives", reasons.append)
    monkeypatch.setattr("expkit.runtime.workers._MOST_BUSY_SECONDS", 0.3)
    end = time.monotonic() + 60
    with Workers(strategy).timed():
        while not reasons and time.monotonic() < end:
            pass
    assert len(reasons) == 1 and "timeout_seconds = 0.1" in reasons[0]


def test_threads_do_not_pile_up_with_the_steps(pair, workdir):
    (workdir / "gate").write_text("4")
    chief, _ = pair(*toy("Experiment.train_steps=100", "Experiment.actions=[@action.gate]"))
    early = psutil.Process(chief.until("step 4/").pid).num_threads()
    (workdir / "later").write_text("90")
    (workdir / "later").replace(workdir / "gate")
    assert psutil.Process(chief.until("step 90/").pid).num_threads() < early + 50


def test_ctrl_c_saves_and_leaves_no_worker(start, workdir):
    launcher = start(*toy(*SLOW), "--gin_file=local_workers.gin").until("step 4/")
    launcher.send(signal.SIGINT)
    launcher.wait(75)
    assert load("run/run.json")["status"] == "preempted"


@pytest.mark.parametrize(
    ("visible", "shares", "expected"), [("0,1,2,5", 2, ["0,1", "2,5"]), ("3,4", 3, ["3", "4", "3"]), ("", 1, [None])]
)
def test_gpus_are_dealt_out(monkeypatch, visible, shares, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [environment.get("CUDA_VISIBLE_DEVICES") for environment in share_gpus(shares)] == expected


def test_local_workers_never_share_a_gpu(cli, workdir):
    refused = cli(*toy(), "--gin_file=local_workers.gin", environment={"CUDA_VISIBLE_DEVICES": "0"}, code=2)
    assert "NCCL refuses two workers on one" in refused.stderr
    assert not (workdir / "run").exists()
