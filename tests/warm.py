"""Imported once by the fork server, so that each test process starts with TensorFlow loaded."""

import os
import runpy
import sys

from expkit import cli, startup

startup.import_components()
import expkit.modes  # noqa: E402, F401


def main(arguments, cwd, stdout, stderr, environment, setup):
    os.chdir(cwd)
    os.environ.update(environment)
    for descriptor, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    if setup:
        runpy.run_path(setup)
    sys.argv = ["expkit", *arguments]
    cli.main()
