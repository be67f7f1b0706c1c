import errno
import fcntl
import os
import socket
import subprocess
import sys

import pytest

from expkit.errors import UsageError
from expkit.runs.directory import RunDirectory
from expkit.storage import locks


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_flock_is_refused(tmp_path, monkeypatch, code):
    def flock(*arguments):
        raise OSError(code, os.strerror(code))

    run = RunDirectory(tmp_path / "run")
    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(UsageError, match=r"does not support flock.*Lustre"), run.locked():
        pass
    monkeypatch.undo()
    with run.locked():  # No marker is in the way.
        assert run.has_trainer()


def test_asking_whether_a_lock_is_held_writes_nothing(tmp_path):
    path = tmp_path / "run/trainer.lock"
    assert not locks.is_held(path) and not any(tmp_path.iterdir())
    with locks.lock(path):
        path.chmod(0o444)
        assert locks.is_held(path)
    assert not locks.is_held(path)


FORKS = """
import os, pathlib, sys
from expkit.storage import locks

with locks.inherited(pathlib.Path(sys.argv[1]), print):
    if os.fork():
        print("forked", flush=True)
    sys.stdin.read()
    os._exit(0)
"""


@pytest.mark.slow
def test_an_inherited_lock_outlives_a_killed_parent_until_its_child_ends(tmp_path):
    path = tmp_path / "children.lock"
    with subprocess.Popen([sys.executable, "-c", FORKS, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"forked\n"
        parent.kill()
        parent.wait()
        assert locks.is_held(path)
        with locks.inherited(path, on_wait=lambda _: parent.stdin.close()):  # That ends the child.
            assert parent.stdin.closed and locks.is_held(path)
    assert not locks.is_held(path)


def test_a_shared_file_cannot_be_taken_until_its_last_holder_closes_it(tmp_path):
    for descriptor in [locks.open_shared(tmp_path / "a/file") for _ in range(2)]:
        with pytest.raises(locks.Busy), locks.unless_shared(tmp_path / "a/file"):
            pass
        os.close(descriptor)
    with locks.unless_shared(tmp_path / "a/file"):
        assert locks.is_held(tmp_path / "a/file")


def test_a_file_that_is_deleted_before_its_lock_is_granted_is_made_again(tmp_path, monkeypatch):
    def delete_first(*arguments):
        monkeypatch.undo()
        (tmp_path / "file").unlink()
        fcntl.flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", delete_first)
    with os.fdopen(locks.open_shared(tmp_path / "file"), "wb") as file:
        file.write(b"kept")
    assert (tmp_path / "file").read_bytes() == b"kept"


def test_a_wait_names_the_holder(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(locks, "_SILENT_SECONDS", 0.01)
    with locks.lock(tmp_path / "one"), pytest.raises(locks.Busy):
        locks.lock(tmp_path / "one").acquire(timeout=0.02)
    assert f"Waiting for process {os.getpid()} on {socket.gethostname()}," in caplog.text
