"""What a command says when it cannot write."""

import errno
import logging
import os
import sqlite3

import pytest
import tensorflow as tf

from expkit import RunError
from expkit.jobs.job import isolated
from expkit.runs.directory import RunDirectory
from expkit.runtime import console


@pytest.mark.parametrize(
    "make",
    [
        lambda path: OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
        lambda path: OSError(errno.EDQUOT, os.strerror(errno.EDQUOT), str(path / "file")),
        lambda path: tf.errors.ResourceExhaustedError(None, None, f"{path}/file; No space left on device\n\t[Op]"),
        lambda path: sqlite3.OperationalError("database or disk is full"),
    ],
)
def test_each_report_of_a_full_disk_becomes_one_line(workdir, make):
    with pytest.raises(RunError, match=r"\ANo space is left on the disk /.*to carry on\.\Z"):  # noqa: SIM117
        with isolated(RunDirectory(workdir)):
            raise make(workdir)


def test_a_log_on_a_full_disk_is_silent(tmp_path, capsys):
    (tmp_path / "train.log").symlink_to("/dev/full")
    with console.logging_to_console():
        console.log_to_file(tmp_path / "train.log")
        logging.getLogger("expkit").info("A step.")
    assert capsys.readouterr().err == "A step.\n"
