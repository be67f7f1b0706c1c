"""Imported once by the fork server, so that each test process starts with TensorFlow loaded."""

import gc
import importlib
import os
import runpy
import signal
import sys

from expkit.commands import cli
from expkit.runtime import startup

startup.import_components()
# What a run imports only when it needs it. Other tests start cold.
for name in ("modes.preload", "commands.study", "report", "prediction", "data.tfds.builders"):
    importlib.import_module(f"expkit.{name}")
for name in ("figure", "style", "backends.backend_agg"):
    importlib.import_module(f"matplotlib.{name}")

from tests import bare, shortcuts  # noqa: E402

bare.install()  # The tests' own process imports this module too.
shortcuts.switch(on=True)
gc.freeze()
gc.set_threshold(20_000)  # Tracing makes objects by the million, and few of them are garbage.


def main(arguments, cwd, stdout, stderr, environment, setup, takes_shortcuts):
    shortcuts.switch(takes_shortcuts)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may have been started under nohup.
    os.chdir(cwd)
    os.environ.update(environment)
    for descriptor, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    if setup:
        runpy.run_path(setup)
    sys.argv = ["expkit", *arguments]
    cli.main()
