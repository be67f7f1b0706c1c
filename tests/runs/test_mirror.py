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
from tests.runs.line import START, edit, expected, refusal, run, stopped_at
from tests.runs_on_disk import TOY, assert_same_run, bits, load, rows, steps, toy

pytestmark = pytest.mark.bare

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
@pytest.mark.bare("export", "description")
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


@pytest.mark.slow
def test_a_directory_that_missed_an_attempt_gives_way_to_the_mirror(workdir, whole):
    for machine in "ab":
        shutil.copytree(whole, workdir / machine / "run")
    record = (workdir / "b/run/run.json").read_text()
    (workdir / "b/run/run.json").write_text(record.replace('"attempts": [', '"attempts": [{},'))
    Mirror(workdir / "copy", RunDirectory("b/run")).push()
    Mirror(workdir / "copy", RunDirectory("a/run")).pull()
    assert len(load("a/run/run.json")["attempts"]) == 2
    assert bits("a/run") == bits("a/run/set_aside/1-older-than-mirror") == bits(whole)


DRIVE = "Experiment.mirror = 'drive'"


@pytest.mark.slow
def test_another_runs_mirror_is_never_overwritten(workdir):
    START.write()
    run(DRIVE)
    shutil.rmtree("run")
    run()
    assert "another run of the same name" in refusal(DRIVE)


@pytest.mark.slow
def test_two_runs_of_one_name_each_get_their_own_copy_back(workdir):
    projects = {"a/run": START, "b/run": edit(START, rate=0.2)}
    for _ in range(2):
        for folder, project in projects.items():
            project.write()
            assert run(DRIVE, run_dir=folder)["eval/error"] == expected(project)
            assert len(load(f"{folder}/run.json")["attempts"]) == 1
            shutil.rmtree(folder)
    assert len(list(workdir.glob("drive/*"))) == 2
    run(DRIVE, run_dir="another disk/run")  # Its original is gone, and it has the same settings.
    assert len(list(workdir.glob("drive/*"))) == 2


@pytest.mark.slow
def test_two_projects_that_differ_only_in_their_data_each_get_their_own_copy_back(workdir, monkeypatch):
    for folder, data in [("first", 0), ("second", 2), ("new/1", 0), ("new/2", 2)]:
        (workdir / folder).mkdir(parents=True)
        monkeypatch.chdir(workdir / folder)
        project = edit(START, train_data=data)
        assert run(f"Experiment.mirror = '{workdir}/drive'")["eval/error"] == expected(project)
        shutil.rmtree("run")
    assert [len(load(path)["attempts"]) for path in workdir.glob("drive/*/run.json")] == [1, 1]


@pytest.mark.slow
def test_a_refused_command_fetches_nothing(workdir, monkeypatch):
    START.write()
    stopped_at(4, DRIVE)
    shutil.rmtree("run")
    assert "no metric" in refusal(
        DRIVE, "Experiment.actions = [@keep_best]", "keep_best.metric = 'x'", "keep_best.direction = 'max'"
    )
    monkeypatch.setattr(Mirror, "download", None)
    for changes in ({"rate": 0.2}, {"train_data": 2}):
        edit(START, **changes)
        assert "--allow_changes" in refusal(DRIVE)
    assert not (workdir / "run").exists()


@pytest.mark.parametrize("loss", ["an older copy", "no checkpoints", "emptied files", "a flipped byte", "old files"])
@pytest.mark.slow
def test_a_stale_or_emptied_directory_never_costs_the_mirror_its_checkpoint(workdir, monkeypatch, loss):
    project = edit(START, keep=1, keep_best=True)
    push = Mirror.push

    def pushed_and_copied(mirror):
        push(mirror)
        if steps("run") == [2] and not (workdir / "older").exists():
            shutil.copytree("run", "older", ignore=shutil.ignore_patterns(".*", "best", "former_best"))

    monkeypatch.setattr(Mirror, "push", pushed_and_copied)
    run(DRIVE)
    weights, best, logged = bits("run"), load("run/best/best.json"), rows("run")
    (data,) = workdir.glob("run/checkpoints/*/variables.data*")
    if loss == "an older copy":
        shutil.rmtree("run")
        shutil.move("older", "run")
    elif loss == "no checkpoints":
        shutil.rmtree("run/checkpoints")
    elif loss == "emptied files":
        for path in (path for path in workdir.glob("run/**/*") if path.is_file()):
            path.write_bytes(b"")
    elif loss == "a flipped byte":
        data.write_bytes(bytes([data.read_bytes()[0] ^ 1]) + data.read_bytes()[1:])
    else:
        (workdir / "run/metrics.jsonl").unlink()
        shutil.rmtree("run/code")
    assert run(DRIVE)["eval/error"] == expected(project)
    for folder in ("run", "drive/run"):
        assert (bits(folder), load(f"{folder}/best/best.json"), rows(folder)) == (weights, best, logged)
        assert len(load(f"{folder}/run.json")["attempts"]) == 1
        assert list(workdir.glob(f"{folder}/code/*/line_task.py"))


@pytest.mark.slow
def test_a_restart_keeps_the_earlier_copy_and_does_not_fetch_it_again(workdir):
    START.write()
    run(DRIVE)
    shutil.copytree("run", "on another machine")
    shutil.rmtree("run")
    new = edit(START, rate=0.2)
    assert run(DRIVE, restart=True)["eval/error"] == expected(new)
    assert [load(path)["eval/error"] for path in workdir.glob("drive/run/set_aside/*/result.json")] == [expected(START)]
    shutil.rmtree("run")
    shutil.move("on another machine", "run")
    assert run(DRIVE)["eval/error"] == expected(new)


@pytest.mark.slow
def test_a_copied_run_that_trains_otherwise_leaves_the_originals_mirror_alone(workdir):
    START.write()
    stopped_at(4, DRIVE)
    shutil.copytree("run", "fork/run")
    run(DRIVE, "LEARNING_RATE = 0.2", run_dir="fork/run", allow_changes=True)
    assert steps("drive/run") == [2, 4]
    assert run(DRIVE)["eval/error"] == expected(START)


@pytest.mark.slow
def test_a_mirror_that_cannot_be_written_fails_before_the_first_step(workdir):
    (workdir / "file").touch()
    with pytest.raises(expkit.RunError, match=r"mirror .* could not be written"):
        expkit.run(TOY, "Experiment.mirror='file'", "train", "run")
    assert steps("run") == []


def test_a_url_as_run_dir_points_to_mirroring(cli):
    assert "Experiment.mirror='s3://bucket/run'" in cli(*toy(run_dir="s3://bucket/run"), code=2).stderr
