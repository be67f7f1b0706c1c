"""Runs expkit's command line in real processes, forked from one that has imported TensorFlow."""

import multiprocessing
import multiprocessing.forkserver
import os
import tempfile
import textwrap
import time
from pathlib import Path

from tests import bare, shortcuts, warm

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.warm"])
# A process has one fork server, and a sweep that a test runs in this process may be the first to need it.
_set_preload = multiprocessing.forkserver.set_forkserver_preload
multiprocessing.forkserver.set_forkserver_preload = lambda names: _set_preload([*names, "tests.warm"])


class Process:
    """One command line. `setup` is Python that runs in the process first, to plant a fault.

    It takes the shortcuts of tests/shortcuts.py if the test does, unless `real_defaults` decides that.
    """

    def __init__(self, *arguments, cwd, environment=None, setup=None, real_defaults=None):
        self._folder = tempfile.TemporaryDirectory(prefix="expkit-test-")
        self._out, self._err, script = (Path(self._folder.name, name) for name in ("out", "err", "setup.py"))
        self._out.touch()
        self._err.touch()
        script.write_text(textwrap.dedent(setup or ""))
        environment = {bare.SPARED: os.environ[bare.SPARED], **(environment or {})}
        self._process = _context.Process(
            target=warm.main,
            args=(list(map(str, arguments)), cwd, self._out, self._err, environment, setup and str(script)),
            kwargs={"takes_shortcuts": shortcuts.are_taken if real_defaults is None else not real_defaults},
        )
        self._process.start()
        self.pid = self._process.pid

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    @property
    def code(self):
        return self._process.exitcode

    def wait(self, expected=None, timeout=240):
        self._process.join(timeout)
        assert self.code is not None, f"Still running:\n{self.stderr}"
        assert expected in (None, self.code), f"Exit code {self.code}:\n{self.stderr}"
        return self

    def send(self, signal):
        os.kill(self.pid, signal)

    def until(self, condition, timeout=120):
        """Waits, while the process lives, for a function to hold or for text to appear on stderr."""
        holds = condition if callable(condition) else lambda: condition in self.stderr
        deadline = time.monotonic() + timeout
        while True:
            ended = self.code is not None
            if holds():
                return self
            assert not ended and time.monotonic() < deadline, f"Exit code {self.code}, still waiting:\n{self.stderr}"
            time.sleep(0.01)

    def kill(self):
        self._process.kill()
        self._process.join()
