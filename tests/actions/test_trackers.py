"""MLflow against its real server on loopback, and W&B offline."""

import base64
import contextlib
import http.server
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import types
import urllib.request
from pathlib import Path

import pytest

import expkit
from expkit.actions import trackers
from expkit.runs import continuing, history
from expkit.runs.results import Results
from expkit.tracking import __main__ as uploader
from expkit.tracking import snapshot, to_mlflow
from tests.report import written
from tests.runs_on_disk import TOY, load, rows, steps, toy
from tests.shrunk import BRIEF, ONE_LAYER, UNTRACED

pytestmark = pytest.mark.bare

# Neither library may report to its maker.
QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(autouse=True)
def quiet(monkeypatch, tmp_path):
    folders = {f"WANDB_{kind}_DIR": str(tmp_path / "wandb-home") for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in (QUIET | folders).items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, url = tmp_path_factory.mktemp("mlflow"), f"http://127.0.0.1:{(port := free_port())}"
    options = ["--host=127.0.0.1", f"--port={port}", "--workers=1", "--backend-store-uri=sqlite:///mlflow.db"]
    environment = os.environ | QUIET | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (folder / "log").open("w") as log:
        command = [sys.executable, "-m", "mlflow", "server", *options]
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        for _ in range(600):
            assert process.poll() is None, (folder / "log").read_text()
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    break
            time.sleep(0.2)
        yield url
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def ask(url, path, **body):
    request = urllib.request.Request(
        f"{url}/api/2.0/mlflow/{path}",
        json.dumps(body).encode() if body else None,
        {"Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request, timeout=60) as answer:
        return json.load(answer)


def tracked(url, experiment, view="ACTIVE_ONLY"):
    found = ask(url, f"experiments/get-by-name?experiment_name={experiment}")["experiment"]["experiment_id"]
    runs = ask(url, "runs/search", experiment_ids=[found], order_by=["attributes.start_time"], run_view_type=view)[
        "runs"
    ]
    return [
        run["info"] | {kind: {own["key"]: own["value"] for own in items} for kind, items in run["data"].items()}
        for run in runs
    ]


def mlflow(url):
    return [f"action.mlflow.uri={url!r}", "action.mlflow.patience=120"]


@pytest.mark.slow
def test_a_killed_run_goes_on_in_mlflow_without_duplicates(start, cli, workdir, server):
    command = toy("Experiment.actions=[@action.gate, @action.mlflow]", *mlflow(server), mode="train_then_eval")
    (workdir / "gate").write_text("8")
    first = start(*command, environment=QUIET).until(lambda: steps("run")[-1:] == [5] and rows("run")[-1]["step"] == 8)
    first.send(signal.SIGKILL)
    first.wait()

    def losses():
        (run,) = tracked(server, "expkit")
        return run, ask(server, f"metrics/get-history?run_id={run['run_id']}&metric_key=train/total_loss")["metrics"]

    deadline = time.monotonic() + 240  # Its uploader outlives it, at a low priority.
    while "KILLED" not in json.dumps(ask(server, "runs/search", experiment_ids=["1"])):
        assert time.monotonic() < deadline
        time.sleep(0.5)
    assert [point["step"] for point in losses()[1]] == [2, 4, 6, 8]
    (workdir / "gate").write_text("99")
    assert "may not have" not in cli(*command, environment=QUIET).stderr
    run, points = losses()
    assert [(p["step"], p["value"]) for p in points] == [(row["step"], row["train/total_loss"]) for row in rows("run")]
    assert (run["status"], run["params"]["Experiment.learning_rate"]) == ("FINISHED", "0.02")
    assert run["metrics"]["eval/accuracy"] == load("run/result.json")["eval/accuracy"]

    cli(*command, "--checkpoint=10", "--allow_changes", "--gin_bindings=LEARNING_RATE=0.01", environment=QUIET)
    assert [run["tags"]["expkit.superseded"] for run in tracked(server, "expkit", "ALL")] == ["true", "false"]
    assert len(tracked(server, "expkit")) == 1


@pytest.mark.slow
@pytest.mark.bare("pictures")
def test_trials_group_under_their_study_with_their_pictures(cli, workdir, server):
    (workdir / "paper.gin").write_text("study.parts = ['stage.gin']")
    (workdir / "stage.gin").write_text(
        "\n".join(
            [
                "include 'classify.gin'",
                "sweep.seeds = 2",
                "Experiment.actions = [@action.mlflow]",
                *BRIEF,
                *ONE_LAYER,
                UNTRACED,
                *mlflow(server),
            ]
        )
    )
    cli("--gin_file=paper.gin", "--jobs=2", environment=QUIET)
    runs = tracked(server, "paper")
    assert sorted(run["run_name"] for run in runs) == ["stage/seed=0", "stage/seed=1"]
    files = ask(server, f"artifacts/list?run_id={runs[0]['run_id']}&path=details/step-2/eval")["files"]
    assert "details/step-2/eval/confusion_matrix.png" in [file["path"] for file in files]
    assert "eval/recall/0" in runs[0]["metrics"]


@pytest.mark.slow
def test_a_tracker_that_is_down_or_silent_only_warns_and_can_catch_up(workdir, server, capsys):
    def train(url, *more):
        return expkit.run(
            TOY,
            ["Experiment.actions=[@action.mlflow]", "action.mlflow.experiment='late'", *mlflow(url), *more],
            run_dir="run",
        )

    # The first uploader holds its lock and then fails while the later commands run, which must not affect them.
    with socket.create_server(("127.0.0.1", 0)) as silent:
        result = train(f"http://127.0.0.1:{silent.getsockname()[1]}", "action.mlflow.patience=0.1")
        assert "may not have all of this run: the upload goes on" in capsys.readouterr().err
        assert train(f"http://127.0.0.1:{(closed := free_port())}") == result
        assert f"port={closed}" in capsys.readouterr().err
    train(server)
    assert "may not have" not in capsys.readouterr().err
    assert [run["metrics"]["eval/accuracy"] for run in tracked(server, "late")] == [result["eval/accuracy"]]


@pytest.mark.slow
def test_mlflow_lists_only_the_current_score_whatever_was_changed_or_deleted(tmp_path, server):
    run = written.run(tmp_path / "run", 0.5, 0.6)

    def scores(experiment="current"):
        to_mlflow.Mlflow(run, server, "current").send(snapshot.take(run))
        return [own["metrics"].get(written.ACCURACY) for own in tracked(server, experiment)]

    assert scores() == scores() == [0.6] and len(tracked(server, "current", "ALL")) == 1
    Results(run).write(20, {written.ACCURACY: 0.4}, {})  # Nothing is set aside, as after a recovery from a mirror.
    assert scores() == [0.4]
    continuing.restart(run)
    written.run(run.path, 0.3, metric=written.ACCURACY, settings={"a" * 249 + "/b": "1", "a" * 249 + "/c": "2"})
    assert scores() == [0.3]
    (own,) = tracked(server, "current")
    assert sorted(value for key, value in own["params"].items() if key.startswith("aaa")) == ["1", "2"]
    ask(server, "runs/delete", run_id=own["run_id"])
    assert scores() == [0.3]
    ask(server, "experiments/delete", experiment_id=own["experiment_id"])
    assert scores("current-2") == [0.3]


def test_only_values_that_the_run_no_longer_has_contradict_it(tmp_path):
    run, loss = written.run(tmp_path / "run", 0.5, float("nan"), 0.7, status="running"), "train/total_loss"
    tracked = snapshot.take(run).points
    history.drop_from(run, 30)
    with run.locked():
        resumed = snapshot.take(run)
    assert not resumed.contradicts(tracked)
    assert resumed.contradicts({(loss, 10): 9.0}) and resumed.contradicts({("gone/loss", 10): 1.0})
    assert snapshot.take(run).contradicts(tracked)  # It was killed before it got there again.


@pytest.mark.slow
@pytest.mark.bare("export", "description", "pictures")
def test_a_password_reaches_the_server_and_no_command_line_or_file(tmp_path, caplog):
    logins, commands = set(), []

    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            logins.add(self.headers["Authorization"])
            self.send_error(500)

    run = written.run(tmp_path / "run", 0.5)
    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as mock, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        start, started = subprocess.Popen, []

        def noted(command, **options):
            commands.append(" ".join(command))
            started.append(start(command, **options))
            return started[-1]

        patch.setattr(subprocess, "Popen", noted)
        with trackers.Mlflow(f"http://me:canary%40word@127.0.0.1:{mock.server_port}", patience=120).during(run):
            pass
        started[0].wait()
        mock.shutdown()
    assert logins == {"Basic " + base64.b64encode(b"me:canary@word").decode()}
    assert "500" in (run.logs / "mlflow.log").read_text()
    texts = [*commands, caplog.text, *(path.read_text() for path in run.path.rglob("*") if path.is_file())]
    assert not [text for text in texts if "canary" in text]


@pytest.mark.parametrize("mishap", ["lock", "error"])
def test_the_last_upload_is_repeated_if_it_fails_or_a_killed_trainers_lock_lingers(tmp_path, monkeypatch, mishap):
    run, sent, trainer = written.run(tmp_path / "run", 0.5, status="running"), [], contextlib.ExitStack()

    def send(snapshot):
        trainer.close()
        sent.append(snapshot.status)
        if mishap == "error" and len(sent) == 1:
            raise ConnectionResetError

    monkeypatch.setitem(uploader._TRACKERS, "fake", lambda folder: types.SimpleNamespace(send=send, close=list))
    monkeypatch.setattr(uploader, "_PAUSES_BEFORE_LAST_TRIES", (0, 0, 0))
    monkeypatch.setattr("os.nice", lambda increment: 0)
    if mishap == "lock":
        trainer.enter_context(run.locked())
    with Path(os.devnull).open() as closed_pipe:
        monkeypatch.setattr("sys.stdin", closed_pipe)
        monkeypatch.setenv("EXPKIT_SECRET_TRACKER", "{}")
        uploader.main("fake", "fake", str(run))
    assert sent == ["running" if mishap == "lock" else "killed", "killed"]
    assert not run.tracker_fault("fake").exists()


def wandb_records(file):
    from wandb.proto.wandb_internal_pb2 import Record

    # LevelDB's log format: blocks of 32 KiB, in which each fragment has a checksum, a length and a kind.
    content, place, parts = file.read_bytes(), 7, b""
    while place + 7 <= len(content):
        if (left := -place % 32768) < 7:
            place += left
        length, kind = int.from_bytes(content[place + 4 : place + 6], "little"), content[place + 6]
        parts, place = parts + content[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


@pytest.mark.slow
@pytest.mark.bare("pictures")
def test_a_resumed_run_goes_on_in_wandb_without_duplicates(workdir):
    settings = [
        *BRIEF,
        *ONE_LAYER,
        UNTRACED,
        "Experiment.train_steps=6",
        "Experiment.log_every=1",
        "Experiment.checkpoint_every=2",
        "import tests.toy",
        "action.wandb.patience=120",
    ]
    with pytest.raises(expkit.RunError, match="power is off"):
        expkit.run(
            "classify.gin",
            [*settings, "Experiment.actions=[@action.wandb, @action.crash]", "action.crash.step=2"],
            run_dir="run",
        )
    for _ in range(300):  # A command that fails does not wait for its uploader.
        if list(workdir.glob("run/.expkit/wandb-*.json")):
            break
        time.sleep(0.2)
    result = expkit.run("classify.gin", [*settings, "Experiment.actions=[@action.wandb]"], run_dir="run")
    files = sorted(workdir.glob("run/.expkit/wandb/offline-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    assert len(files) == 2 and len({record.run.run_id for record in records if record.HasField("run")}) == 1
    history = [
        {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item}
        for record in records
    ]
    losses = [(row["global_step"], row["train/total_loss"]) for row in history if "train/total_loss" in row]
    assert losses == [(row["step"], row["train/total_loss"]) for row in rows("run")]
    assert [row["eval/loss"] for row in history if "eval/loss" in row] == [result["eval/loss"]]
    assert list(workdir.glob("run/.expkit/wandb/offline-*/files/media/images/eval/confusion_matrix*.png"))
    config = next(record.run.config for record in records if record.HasField("run"))
    assert {item.key: item.value_json for item in config.update}["Experiment/batch_size"] == "4"


@pytest.mark.slow
def test_a_check_sends_nothing(workdir, monkeypatch):
    monkeypatch.setattr("expkit.actions.trackers._Tracker.during", None)
    assert expkit.run(TOY, ["Experiment.actions=[@action.wandb]", UNTRACED], "check")
    with pytest.raises(expkit.UsageError, match="MLFLOW_TRACKING_URI"):
        expkit.run(TOY, "Experiment.actions=[@action.mlflow]", "check")
