"""The local engine, with real processes and jobs that do next to nothing."""

import contextlib
import dataclasses
import functools
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from expkit import RunError
from expkit.engines import local, processes, slurm_job
from expkit.jobs.job import Job
from expkit.runs.directory import RunDirectory
from expkit.runs.options import Options
from expkit.runtime import handover, memory_limit, signals
from expkit.storage import atomic

pytestmark = pytest.mark.slow


@dataclasses.dataclass(frozen=True)
class Small(Job):
    root = data_of = check = None

    def run(self):
        name = self.directory.path.name
        if name == "fails":
            raise RunError("It is broken,\nand badly.")
        if name == "is killed":
            os.kill(os.getpid(), 9)
        if name == "hands over":
            handover.announce()
        if name == "hangs":
            processes.finish(processes.Child(functools.partial(hang, self.directory.path / "pids"), {}))
        while name in ("hands over", "waits"):
            (self.directory.path / "started").touch()
            signals.check()
            time.sleep(0.01)
        return {str(key): key for key in range(50_000)}  # More than a pipe holds.


def hang(file):
    """As a worker that has a child of its own."""
    atomic.write_json(file, [os.getppid(), os.getpid(), subprocess.Popen(["sleep", "100"]).pid])
    time.sleep(100)


def hung_processes():
    while not Path("hangs/pids").exists():
        time.sleep(0.01)
    return [psutil.Process(pid) for pid in atomic.read_json(Path("hangs/pids"))]


def assert_gone(family):
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            for _ in range(1000):
                if process.status() == psutil.STATUS_ZOMBIE:
                    break
                time.sleep(0.01)
            else:
                pytest.fail(f"{process} lives on")


def submit(engine, name, **settings):
    return engine.submit(Small(RunDirectory(name), Options(), **settings), {})


def test_each_job_ends_with_its_result_or_its_cause(workdir):
    engine, ended = local.LocalEngine(3), {}
    for name in ("works", "fails", "is killed"):
        submit(engine, name)
    assert not engine.has_room()
    while len(ended) < 3:
        ended |= {own.handle.job.directory.path.name: own for own in engine.poll()}
    assert {name: (own.code, len(own.result), own.failure.partition(" (see")[0]) for name, own in ended.items()} == {
        "works": (0, 50_000, ""),
        "fails": (1, 0, "It is broken,\nand badly."),
        "is killed": (-9, 0, "it was killed by signal 9"),
    }


@pytest.mark.parametrize(
    ("name", "memory", "has_room"), [("hands over", 2**50, True), ("hands over", 2**20, False), ("waits", 2**50, False)]
)
def test_a_job_that_hands_over_frees_its_slot_if_memory_allows(workdir, monkeypatch, name, memory, has_room):
    monkeypatch.setattr(memory_limit, "available_bytes", lambda: memory)
    monkeypatch.setattr(local, "_POLL_SECONDS", 0.01)
    handle = submit(engine := local.LocalEngine(1), name)
    while not (workdir / name / "started").exists():
        assert not engine.poll()
    assert (engine.poll(), engine.has_room()) == ([], has_room)
    engine.cancel([handle])
    assert "Stopped by SIGTERM" in (workdir / name / "logs/console.log").read_text()


def test_a_second_interrupt_ends_a_hung_job_with_its_family(workdir):
    with signals.deferred():
        handle = submit(engine := local.LocalEngine(1), "hangs")
        family = hung_processes()
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        engine.cancel([handle])
    assert_gone(family)


@pytest.mark.parametrize("name", ["hangs", "waits"])
def test_a_timeout_ends_a_job(workdir, monkeypatch, name):
    monkeypatch.setattr(processes, "_LEAST_GRACE_SECONDS", 0.3)
    submit(engine := local.LocalEngine(1), name, timeout=0.2)
    family = hung_processes() if name == "hangs" else []
    while not (ended := engine.poll()):
        pass
    assert ended[0].failure.startswith("it timed out after sweep.timeout = 0.2 s")
    assert_gone(family)


def test_the_starts_of_a_slurm_job_share_its_timeout(workdir, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    job = Small(RunDirectory("waits"), Options(), timeout=1000)
    atomic.write_json(job.directory.seconds_used, 999.9)
    with pytest.raises(RunError, match="timed out"):
        slurm_job.run_in_time(job, {})
    assert job.directory.timed_out.exists()


def test_a_hung_job_does_not_outlive_its_killed_command(workdir, monkeypatch):
    def command():
        submit(local.LocalEngine(1), "hangs")
        hung_processes()
        os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(processes, "_GRACE_SECONDS", 1.0)
    monkeypatch.setattr(processes.startup, "runtime_started", lambda: False)  # A fork keeps the patch; it runs no op.
    processes.Child(command, {})
    assert_gone(hung_processes())
