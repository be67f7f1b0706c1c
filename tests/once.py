"""Makes what several tests need once for the whole suite, whichever of its processes asks first."""

import os
import shutil
from pathlib import Path

import filelock

from tests import bare

FOLDER = "EXPKIT_TEST_SHARED"  # The variable that names it. Child processes inherit it.


def made(name, make):
    """Returns the folder `name`, which `make(folder)` has filled. Tests must not write to it."""
    folder = Path(os.environ[FOLDER], name)
    with filelock.FileLock(f"{folder}.lock"):
        if not (done := Path(f"{folder}.done")).exists():
            shutil.rmtree(folder, ignore_errors=True)  # Another test has failed to make it.
            folder.mkdir()
            with bare.whole():
                make(folder)
            done.touch()
    return folder


def copied(name, make, target):
    """Adds the contents of `made(name, make)` to the folder `target`."""
    return shutil.copytree(made(name, make), target, dirs_exist_ok=True)
