"""A run whose own disk is gone carries on from its mirror."""

import shutil
import signal

import fsspec
import pytest
from moto.server import ThreadedMotoServer

import expkit
from expkit.runs.directory import RunDirectory
from expkit.runs.mirror import Mirror
from tests.processes import Process
from tests.runs_on_disk import TOY, assert_same_run, bits, load, steps, toy

SLOW = ("Experiment.train_steps=40", "Experiment.actions=[@action.pause]", "Experiment.keep_checkpoints=2")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    Process(*toy(*SLOW), cwd=folder).wait(0)
    return folder / "run"


@pytest.fixture
def s3():
    """A bucket on a real S3 server on loopback, and the environment that leads to it."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    files = fsspec.filesystem("s3", endpoint_url=url, key="test", secret="test", use_listings_cache=False)
    files.mkdir("bucket")
    yield files, {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
    server.stop()


@pytest.mark.slow
def test_a_run_resumes_from_s3(start, cli, workdir, whole, s3):
    files, environment = s3
    command = toy(*SLOW, "Experiment.mirror='s3://bucket/runs/'", mode="train_then_eval")
    process = start(*command, environment=environment).until("step 22/")
    process.send(signal.SIGTERM)
    process.wait(75)
    reached = steps(workdir / "run")[-1]
    shutil.rmtree(workdir / "run")

    assert f"Resuming from step {reached}" in cli(*command, environment=environment).stderr
    assert_same_run(workdir / "run", whole)
    copied = {name.removeprefix("bucket/runs/run/") for name in files.find("bucket")}
    assert {"run.json", "result.json", "metrics.jsonl", "export/saved_model/saved_model.pb"} <= copied
    assert {name.split("/")[1] for name in copied if name.startswith("checkpoints/")} == {"ckpt-35", "ckpt-40"}
    assert len([name for name in copied if name.startswith("tensorboard/train/")]) == 2


@pytest.mark.slow
def test_a_kill_in_mid_copy_leaves_a_mirror_that_resumes(cli, workdir, whole):
    setup = """
        import os, signal
        from expkit.runs.mirror import Mirror
        send = Mirror._send
        def dying(self, name, path):
            if name == "checkpoints/ckpt-15/variables.index":
                os.kill(os.getpid(), signal.SIGKILL)
            send(self, name, path)
        Mirror._send = dying
    """
    command = toy(*SLOW, "Experiment.mirror='a drive'")
    cli(*command, setup=setup, code=-9)
    shutil.rmtree(workdir / "run")
    assert "Resuming from step 10" in cli(*command).stderr
    assert_same_run(workdir / "run", whole)
    assert steps(workdir / "a drive/run") == [35, 40]


def test_a_directory_that_missed_an_attempt_gives_way_to_the_mirror(workdir, whole):
    for machine in "ab":
        shutil.copytree(whole, workdir / machine / "run")
    record = (workdir / "b/run/run.json").read_text()
    (workdir / "b/run/run.json").write_text(record.replace('"attempts": [', '"attempts": [{},'))
    Mirror(workdir / "copy", RunDirectory("b/run")).push()
    Mirror(workdir / "copy", RunDirectory("a/run")).pull()
    assert len(load("a/run/run.json")["attempts"]) == 2
    assert bits("a/run") == bits("a/run/set_aside/1-older-than-mirror") == bits(whole)


def test_another_runs_mirror_is_never_overwritten(workdir, whole):
    Mirror(workdir / "copy", RunDirectory(shutil.copytree(whole, workdir / "first/run"))).push()
    expkit.run(TOY, "Experiment.train_steps=1", "train", "run")
    with pytest.raises(expkit.UsageError, match="another run of the same name"):
        expkit.run(TOY, ["Experiment.train_steps=1", "Experiment.mirror='copy'"], "train", "run")


def test_a_mirror_that_cannot_be_written_fails_before_the_first_step(workdir):
    (workdir / "file").touch()
    with pytest.raises(expkit.RunError, match=r"mirror .* could not be written"):
        expkit.run(TOY, "Experiment.mirror='file'", "train", "run")
    assert steps("run") == []


def test_a_url_as_run_dir_points_to_mirroring(cli):
    assert "Experiment.mirror='s3://bucket/run'" in cli(*toy(run_dir="s3://bucket/run"), code=2).stderr
