"""Dask on hosts that share no disk, reached through a real sshd. See lab.py."""

import signal

import pytest

from tests.engines import lab
from tests.engines.lab import Lab, until
from tests.runs_on_disk import assert_same_run, load

STUDY = ("--gin_file=compare.gin", "--run_dir=runs/it")
MIRRORED = (*STUDY, f"--gin_bindings=*:Experiment.mirror='{lab.MIRROR}'")


@pytest.fixture
def hosts(tmp_path):
    if reason := lab.why_impossible():
        pytest.skip(reason)
    with Lab(tmp_path / "lab") as made:
        yield made
        print(*(log.read_text() for log in sorted(made.root.glob("*.log"))), sep="\n")


def table(text):
    return text.partition("\nFiles\n")[0].partition("\n\n")[2]


@pytest.mark.slow
@pytest.mark.real_defaults
def test_a_study_outlives_a_worker_the_scheduler_the_command_and_a_cut(hosts, start, workdir):
    lab.write_project(workdir / "alone")
    alone = start(*STUDY, cwd=workdir / "alone")
    folder = hosts.project / "runs/it"

    def calls(name):
        return [(host, pid) for host in hosts.hosts for pid in host.calls(name)]

    def held_at(name, count):
        """Waits for so many calls in all, unless the command ends first."""
        until(lambda: len(calls(name)) >= count or command.poll() is not None)
        assert command.poll() is None, command.log.read_text()

    def hold(name, is_held=True):
        for host in hosts.hosts:
            (host.folder / f"hold-{name}").touch() if is_held else (host.folder / f"hold-{name}").unlink()

    hold("prepare"), hold("train")
    command = hosts.start(*MIRRORED)
    held_at("prepare", 1)
    lab.send(calls("prepare")[0][0].processes("expkit.engines.dask.node"))
    held_at("prepare", 2)
    lab.send(hosts.scheduler())
    held_at("prepare", 3)
    command.kill(), command.wait()
    until(lambda: not hosts.leftovers())

    hold("prepare", False)
    command = hosts.start(*MIRRORED)
    until(lambda: all(host.calls("train") for host in hosts.hosts) or command.poll() is not None)
    prepared, (cut, other) = len(calls("prepare")), hosts.hosts
    frozen = cut.processes("expkit.engines.dask")
    lab.send(frozen, signal.SIGSTOP)  # So that it is sure to try its writes only after its return.
    hosts.connect(cut, False)
    (other.folder / "hold-train").unlink()
    until(lambda: command.poll() is not None)
    assert command.returncode == 0, command.log.read_text()
    hosts.connect(cut)
    (cut.folder / "hold-train").unlink()
    lab.send(frozen, signal.SIGCONT)
    until(lambda: not hosts.leftovers())
    assert "has taken over the mirror" in "".join(log.read_text() for log in cut.folder.rglob("console.log"))

    assert len(calls("prepare")) == prepared
    assert table(command.log.read_text()) == table("\n" + alone.wait(0).stdout) != ""
    first_steps = []
    for run in (workdir / "alone/runs/it/train").glob("LEARNING_RATE=*"):
        assert_same_run(folder / "train" / run.name, run)
        attempts = load(folder / "train" / run.name / "run.json")["attempts"]
        assert {own["host"] for own in attempts} <= {"alpha", "beta"}
        first_steps.append(attempts[-1]["first_step"])
    assert len(first_steps) == 2 and max(first_steps) >= 5  # It has gone on from a checkpoint of the other host.
    assert load(folder / "compare/base/result.json")["bytes"] > 0
