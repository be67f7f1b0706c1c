import errno
import fcntl
import os

import pytest

import expkit
from tests.runs_on_disk import TOY


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
@pytest.mark.slow
def test_a_file_system_without_flock_is_refused(workdir, monkeypatch, code):
    def flock(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(expkit.UsageError, match=r"does not support flock.*Lustre"):
        expkit.run(TOY, run_dir="run")
    monkeypatch.undo()
    expkit.run(TOY, "Experiment.train_steps = 1", "train", workdir / "run")  # No marker is in the way.
