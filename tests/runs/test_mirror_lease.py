"""A run that a command lends to other hosts. Each host is another folder here."""

import fsspec
import pytest
from moto.server import ThreadedMotoServer

from expkit import RunError
from expkit.runs.directory import RunDirectory
from expkit.runs.mirror import Mirror
from expkit.runs.mirror_claim import Claim
from expkit.runs.record import Record
from expkit.storage import atomic


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def location(request, workdir, monkeypatch):
    if request.param == "folder":
        yield workdir / "mirror"
        return
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    settings = {"endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}", "key": "test", "secret": "test"}
    monkeypatch.setitem(fsspec.config.conf, "s3", settings)
    fsspec.filesystem("s3").mkdir("lent")
    yield "s3://lent/runs"
    server.stop()


def work(location, host, lease, step):
    """Does what an attempt does, and returns its mirror."""
    (run := RunDirectory(f"{host}/run")).adopt()
    (mirror := Mirror(location, run, lease=lease)).follow()
    record = Record.read(run) if run.exists() else Record()
    record.begin_attempt(step, {"host": host})
    record.write(run)
    atomic.write_text(run.path / "step.txt", str(step))
    mirror.push()
    return mirror


@pytest.mark.slow
def test_a_write_that_is_held_up_after_its_check_is_refused(location, workdir, monkeypatch):
    (run := RunDirectory("home/run")).adopt()
    home, is_valid = Mirror(location, run), Claim.is_valid
    late = work(location, "cut", home.lend(), 10)

    def held_up(claim):
        answer = is_valid(claim)
        monkeypatch.setattr(Claim, "is_valid", is_valid)
        home.take_back()
        work(location, "other", home.lend(), 20)
        return answer

    atomic.write_text(workdir / "cut/run/step.txt", "11")
    monkeypatch.setattr(Claim, "is_valid", held_up)
    with pytest.raises(RunError, match="taken over"):
        late.push()
    home.take_back()
    assert (run.path / "step.txt").read_text() == "20"
    assert [own["host"] for own in Record.read(run).attempts] == ["cut", "other"]


def test_an_attempt_that_starts_late_cannot_displace_its_successor(workdir):
    (run := RunDirectory("home/run")).adopt()
    home = Mirror(location := workdir / "mirror", run)
    early = home.lend()
    home.take_back()
    successor = work(location, "other", home.lend(), 20)
    with pytest.raises(RunError, match="taken over"):
        work(location, "cut", early, 10)
    successor.push()


def test_a_hosts_own_run_and_the_users_notes_are_kept(workdir):
    (run := RunDirectory("home/run")).adopt()
    (theirs := Record()).begin_attempt(5, {})
    theirs.write(RunDirectory("host/run"))
    home = Mirror(workdir / "mirror", run)
    work(workdir / "mirror", "host", home.lend(), 10)
    (run.path / "notes.txt").write_text("Mine.")
    home.take_back()
    assert Record.read(RunDirectory("host/run/set_aside/1-older-than-mirror")).id == theirs.id != Record.read(run).id
    assert (run.path / "notes.txt").exists()
