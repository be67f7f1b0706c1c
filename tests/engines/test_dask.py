"""The Dask engine on loopback, with jobs that need no TensorFlow, and its decisions without any cluster."""

import asyncio
import os
import ssl
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import expkit
from expkit import UsageError
from expkit.engines.dask import software
from expkit.engines.dask.settings import Dask
from expkit.engines.dask.shares import Capacity
from expkit.engines.engine import Handle
from expkit.jobs.plain import PlainJob
from expkit.runs.directory import RunDirectory
from expkit.runs.options import Options
from expkit.runs.progress import Progress
from expkit.studies import scheduler
from tests.engines.lab import is_alive, until
from tests.runs_on_disk import flags, holding, load

pytestmark = pytest.mark.bare

STEPS = """
import json, os, time
import expkit

@expkit.register("job")
def note(output, /, number=0, password=""):
    with open("calls.log", "a") as file:
        file.write(f"{number}\\n")
    while os.path.exists(f"hold-{number}"):
        time.sleep(0.02)
    assert password[::-1] in ("", "8yranac1x")
    if number == 4:
        raise ValueError("Four is too many.")
    (output / "env.json").write_text(json.dumps([os.environ[n] for n in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")]))
    return {"loss": number}
"""


def given(capacity, **asked):
    """Returns the GPUs and threads of as many such jobs as fit together."""
    taken = []
    while share := capacity.share(Dask(**asked), taken):
        taken.append(share)
    return [(own["CUDA_VISIBLE_DEVICES"], int(own["OMP_NUM_THREADS"])) for own in (s.environment() for s in taken)]


@pytest.mark.parametrize(
    ("gpus", "asked", "expected"),
    [
        ("", {}, [("-1", 12)]),
        ("", {"cores": 5}, [("-1", 5)] * 2),
        ("", {"gpus": 0.5}, []),
        ("abc", {}, [("a", 4), ("b", 4), ("c", 4)]),
        ("abc", {"gpus": 2}, [("a,b", 8)]),
        ("abc", {"gpus": 4}, []),
        ("ab", {"gpus": 1 / 3}, [("a", 2)] * 3 + [("b", 2)] * 3),
        ("a", {"gpus": 0.1}, [("a", 1)] * 10),
        ("ab", {"gpus": 0.6}, [("a", 3), ("b", 3)]),
        ("ab", {"gpus": 0}, [("-1", 6)] * 2),
        ("ab", {"cores": 13}, []),
        ("ab", {"gpus": 0.25, "memory_gb": 30}, [("a", 1)] * 2),
    ],
)
def test_a_host_is_divided_as_the_jobs_ask(gpus, asked, expected):
    assert given(Capacity("host", 12, tuple(gpus), 64), **asked) == expected


def test_two_workers_on_one_machine_do_not_give_out_the_same_gpu():
    worker = Capacity("host", 4, ("0", "1"), 64)
    assert worker.share(Dask(), beside=[worker.share(Dask())]).gpus == {"1": 1}


def test_other_software_is_named():
    needed = software.needed_by([])
    assert {"python", "expkit", "numpy", "distributed"} <= needed.keys()
    assert software.differences(needed) == ""
    other = software.differences(needed | {"numpy": "1.0", "absent": "2", "expkit": "0.1"})
    assert other == f"no absent, expkit {needed['expkit']} instead of 0.1, numpy {needed['numpy']} instead of 1.0"


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        ([], "Name the machines"),
        (["dask.hosts=['-oProxyCommand=x']"], "not a name that ssh takes"),
        (["dask.hosts=['localhost', 'localhost']"], "twice"),
        (["dask.hosts=['localhost']", "dask.address='127.0.0.1:1'"], "only one"),
        (["dask.address='inproc://x'"], "must be like"),
        (["dask.hosts=['localhost']", "dask.gpus=1.5"], "whole number"),
        (["dask.hosts=['localhost']", "slurm.time=5"], "Choose one"),
    ],
)
def test_wrong_settings_are_refused(project, bindings, message):
    with pytest.raises(UsageError, match=message):
        expkit.run(["note.gin", "dask.gin"], bindings)


def test_the_live_table_has_each_jobs_host_step_and_score(workdir):
    def handle(name, *state):
        return Handle(PlainJob(RunDirectory(name), Options()), None, *state)

    running = [
        handle("a", "gpu[1]", Progress(40, 100, {"train/total_loss": 2.0, "eval/accuracy": 0.5})),
        handle("b", "gpu2", Progress(4, 100, {"train/total_loss": 2.0})),
        handle("c", "gpu2"),
        handle("d", ""),
    ]
    table = scheduler._Watching(None, RunDirectory("."), running, lambda run: "eval/accuracy")._table(2)
    assert [[str(cell) for cell in row] for row in zip(*(column.cells for column in table.columns), strict=True)] == [
        ["a", "gpu[1]", "40/100", "eval/accuracy 0.5"],
        ["b", "gpu2", "4/100", "train/total_loss 2"],
        ["c", "gpu2", "starting", ""],
    ]
    assert table.caption == "3 running, 0 ended, 3 waiting"


@pytest.fixture
def project(workdir):
    (workdir / "steps.py").write_text(STEPS)
    (workdir / "note.gin").write_text("import steps\nJob.function = @job.note\n")


def calls():
    return Path("calls.log").read_text().split() if Path("calls.log").exists() else []


@pytest.fixture
def dask(workdir):
    """Starts a part of a user's own cluster."""
    started = []

    def start(role, *arguments, **environment):
        command = [sys.executable, "-m", f"distributed.cli.dask_{role}", "--scheduler-file=cluster.json", *arguments]
        command += ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--no-dashboard"]
        started.append(subprocess.Popen(command, env=os.environ | environment, stderr=subprocess.DEVNULL))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.slow
@pytest.mark.bare("export", "description", "pictures")
def test_a_sweep_on_the_users_cluster_outlives_its_scheduler_and_takes_a_later_worker(project, dask, start, workdir):
    first = dask("scheduler", "--port=0")
    worker = dask("worker", "--no-nanny", "--nthreads=1", CUDA_VISIBLE_DEVICES="5")
    (workdir / "hold-2").touch(), (workdir / "hold-3").touch()
    until((workdir / "cluster.json").exists)
    bindings = ["dask.scheduler_file='cluster.json'", "dask.gpus=0.5", "job.note.password='x1canary8'"]
    grid = "sweep.grid={'job.note.number': [1, 2, 3, 4]}"
    command = start("--gin_file=note.gin", "--gin_file=dask.gin", "--run_dir=it", *flags(*bindings, grid))
    command.until(lambda: len(calls()) == 3)  # Two share the GPU, and the worker's only thread.

    first.kill(), worker.kill(), (workdir / "cluster.json").unlink()
    dask("scheduler", "--port=0")
    dask("worker", "--no-nanny", "--nthreads=4", CUDA_VISIBLE_DEVICES="7")
    command.until(lambda: len(calls()) == 5)
    (workdir / "hold-2").unlink(), (workdir / "hold-3").unlink()
    assert "number=4: ValueError: Four is too many." in command.wait(1).stderr
    assert sorted(calls()) == list("122334")
    assert [load(f"it/number={number}/output/env.json") for number in "123"] == [["5", "1"], ["7", "2"], ["7", "2"]]
    assert holding("canary", "it") == []

    refused = start("--gin_file=note.gin", *flags(*bindings, "dask.gpus=2")).wait(2).stderr
    assert "with dask.gpus = 2" in refused and "has 4 core(s), 1 GPU(s)" in refused


@pytest.mark.slow
def test_a_cluster_that_expkit_starts_admits_no_stranger_and_ends_with_its_command(project, start, workdir):
    import distributed

    (workdir / "hold-0").touch()
    command = start("--gin_file=note.gin", "--run_dir=it", *flags("dask.hosts=['localhost']")).until(calls)
    family = psutil.Process(command.pid).children(recursive=True)
    listening = [own.laddr for process in family for own in process.net_connections() if own.status == "LISTEN"]
    assert {address.ip for address in listening} == {"127.0.0.1"}
    (port,) = {own.raddr.port for own in psutil.Process(command.pid).net_connections()} & {a.port for a in listening}
    own_key = distributed.Security.temporary()
    trusting = own_key.get_connection_args("client")["ssl_context"]
    trusting.verify_mode = ssl.CERT_NONE  # So that it is the scheduler that refuses.
    for address, options in [(f"tcp://127.0.0.1:{port}", {}), (f"tls://127.0.0.1:{port}", {"ssl_context": trusting})]:
        with pytest.raises(OSError):
            asyncio.run(distributed.comm.connect(address, timeout=0.5, **options))

    command.kill()
    until(lambda: not any(map(is_alive, family)))
    assert load("it/run.json")["status"] == "preempted"
