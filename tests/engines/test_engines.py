"""The local engine, with real processes and jobs that do next to nothing."""

import dataclasses
import os
import time

import pytest

from expkit import RunError
from expkit.engines import local
from expkit.jobs.job import Job
from expkit.runs.directory import RunDirectory
from expkit.runs.options import Options
from expkit.runtime import handover, memory_limit, signals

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
        while name in ("hands over", "waits"):
            (self.directory.path / "started").touch()
            signals.check()
            time.sleep(0.01)
        return {str(key): key for key in range(50_000)}  # More than a pipe holds.


def submit(engine, name):
    return engine.submit(Small(RunDirectory(name), Options()), {})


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
