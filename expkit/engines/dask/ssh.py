"""Starts a scheduler here and a worker on each of `dask.hosts`, and starts again whichever of them ends.

Dask's own `SSHCluster` would put the TLS key on each host's command line, and never starts a lost worker again. Here
Dask's connections pass through ssh's port forwarding, so they work wherever ssh does, and no port faces the network.
"""

import collections
import contextlib
import json
import math
import os
import random
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import IO, Any

from expkit.engines.dask import node, software
from expkit.engines.dask.settings import Dask
from expkit.errors import UsageError

_HERE = "localhost"
_BEAT_SECONDS = 0.5
_MOST_PAUSE_SECONDS = 10.0
_REMOTE_PORTS = range(10_000, 32_000)  # Below those that the kernel hands out.


class SshCluster:
    """Its processes run until `close`, or until this one dies.

    Args:
        on_end: Is told the host and the last words of each worker that has ended twice in a row.

    Attributes:
        names: The host of each worker's address.
    """

    def __init__(self, settings: Dask, on_end: Callable[[str, str], object]) -> None:
        import distributed

        if set(settings.hosts) != {_HERE} and not shutil.which("ssh"):
            raise UsageError("dask.hosts needs the program ssh, which this machine lacks.")
        self._settings, self._on_end, self._port = settings, on_end, _free_port()
        self.security, self.address = distributed.Security.temporary(), node.address(self._port)
        self.names: dict[str, str] = {}
        self._is_closed = threading.Event()
        self._threads = [threading.Thread(target=self._keep_scheduler, daemon=True)]
        self._threads += [threading.Thread(target=self._keep_worker, args=[h], daemon=True) for h in settings.hosts]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._is_closed.set()
        for thread in self._threads:
            thread.join()

    def _keep_scheduler(self) -> None:
        while not self._is_closed.is_set():
            self._run(["sh", "-c", _command(sys.executable)], port=self._port)
            self._is_closed.wait(_BEAT_SECONDS)

    def _keep_worker(self, host: str) -> None:
        failures = 0
        while self._await_scheduler():
            began, last_words = time.monotonic(), self._run_worker(host)
            failures = 1 if time.monotonic() - began > self._settings.timeout + _MOST_PAUSE_SECONDS else failures + 1
            if failures > 1 and not self._is_closed.is_set():  # The first may only have met a port that was taken.
                self._on_end(host, last_words)
            self._is_closed.wait(min(failures * _BEAT_SECONDS, _MOST_PAUSE_SECONDS))

    def _await_scheduler(self) -> bool:
        """Returns False if the cluster is closed first. A worker would not wait, since ssh accepts any connection."""
        while not self._is_closed.is_set():
            with contextlib.suppress(OSError), socket.create_connection((node.LOOPBACK, self._port)):
                return True
            self._is_closed.wait(0.1)
        return False

    def _run_worker(self, host: str) -> str:
        port, settings = _free_port(), self._settings
        contact = node.address(port)
        self.names[contact] = host
        if host == _HERE:
            return self._run(["sh", "-c", _command(sys.executable)], port=port, contact=contact, scheduler=self.address)
        own, scheduler = random.SystemRandom().sample(_REMOTE_PORTS, 2)  # If one is taken, it starts again.
        options = {
            "BatchMode": "yes",
            "ExitOnForwardFailure": "yes",
            "ConnectTimeout": min(10, math.ceil(settings.timeout)),
            "ServerAliveInterval": math.ceil(settings.timeout / 4),
            "ServerAliveCountMax": 3,
        }
        ssh = ["ssh", "-T", *settings.ssh_options, *(f"-o{name}={value}" for name, value in options.items())]
        ssh += ["-oControlPath=none"]  # A shared connection would keep the ports afterwards.
        ssh += ["-L", f"{node.LOOPBACK}:{port}:{node.LOOPBACK}:{own}"]
        ssh += ["-R", f"{node.LOOPBACK}:{scheduler}:{node.LOOPBACK}:{self._port}"]
        remote = shlex.join(["sh", "-c", _command(settings.python or sys.executable)])  # Whatever the login shell is.
        return self._run([*ssh, "--", host, remote], port=own, contact=contact, scheduler=node.address(scheduler))

    def _run(self, command: Sequence[str], **settings: Any) -> str:
        """Runs a node to its end, and returns the last line that it has printed."""
        settings |= {"key": self.security.tls_worker_key, "certificate": self.security.tls_worker_cert}
        last = collections.deque(["it has ended"], maxlen=1)
        # In a session of its own, so that Ctrl-C leaves it running while the jobs save.
        process = subprocess.Popen(
            command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
        )
        (reader := threading.Thread(target=_read, args=[process.stdout, last], daemon=True)).start()
        assert process.stdin
        with contextlib.suppress(BrokenPipeError), process.stdin as pipe:
            pipe.write(f"{json.dumps(settings | {'timeout': self._settings.timeout})}\n".encode())
            os.set_blocking(pipe.fileno(), False)
            while process.poll() is None and not self._is_closed.wait(_BEAT_SECONDS):
                pipe.write(b"\n")
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1)
        process.kill()
        process.wait()
        reader.join(_BEAT_SECONDS)
        return last[0]


def _command(python: str) -> str:
    """A checkout need not be installed, so it is looked for at the same path. An installed expkit is the host's own."""
    program = f'"$HOME"/{shlex.quote(python[2:])}' if python.startswith("~/") else shlex.quote(python)
    is_checkout = (software.PACKAGE.parent / "pyproject.toml").exists()
    checkout = f'PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{shlex.quote(str(software.PACKAGE.parent))} '
    return f"{checkout if is_checkout else ''}exec {program} -P -m {node.__name__}"


def _read(pipe: IO[bytes], last: collections.deque[str]) -> None:
    with pipe:
        last.extend(filter(None, (line.decode(errors="replace").strip() for line in pipe)))


def _free_port() -> int:
    with socket.create_server((node.LOOPBACK, 0)) as server:
        return server.getsockname()[1]
