"""The process on a host that forks one command's jobs, through a `LocalEngine`.

A Dask worker cannot do that itself: it has threads, its children would hold its connections open, and it may be a
daemonic process, which can have no children.
"""

import contextlib
import multiprocessing.connection
import pickle
import sys
import threading
from collections.abc import Mapping
from typing import NamedTuple

import fsspec

from expkit import redaction
from expkit.engines import processes
from expkit.engines.dask.order import Interrupted, Order, Unfit
from expkit.engines.engine import Ended, Handle
from expkit.engines.local import LocalEngine
from expkit.runs.results import Result
from expkit.runtime import signals, startup

_MOST_JOBS = 1024
_GRACE_SECONDS = 60.0
_MOST_OUTPUT_BYTES = 2**20


class Outcome(NamedTuple):
    """How a job has ended on a host, and the end of what it has printed there."""

    code: int
    result: Result | Unfit | Interrupted
    failure: str = ""
    has_timed_out: bool = False
    output: str = ""


class _Launcher:
    def __init__(self, pipe: multiprocessing.connection.Connection) -> None:
        self._pipe, self._engine = pipe, LocalEngine(_MOST_JOBS)
        self._running: dict[Handle, tuple[str, int]] = {}  # Its key, and where its output begins.

    def serve(self) -> None:
        """Returns when the worker has closed the pipe or has died, and its jobs have saved."""
        try:
            while not signals.received():
                for ended in self._engine.poll(self._pipe):
                    self._report(ended)
                if self._pipe.poll():
                    key, parcel = self._pipe.recv()
                    self._start(key, *pickle.loads(parcel)) if parcel else self._stop(key)
        except (EOFError, ConnectionError):
            pass
        finally:
            (timer := threading.Timer(_GRACE_SECONDS, processes.kill_all)).start()
            self._engine.cancel(list(self._running))
            self._engine.close()
            timer.cancel()

    def _start(self, key: str, order: Order, share: Mapping[str, str]) -> None:
        if order.checks_data:  # That needs a process which can still fork.
            self._engine.close()
        if order.mirror:  # Once, and not in each job. If it fails, the job says why.
            with contextlib.suppress(ImportError, ValueError):
                fsspec.get_filesystem_class(fsspec.utils.get_protocol(str(order.mirror)))
        output = order.job.directory.logs / "console.log"
        try:
            order.job.directory.internal.mkdir(parents=True, exist_ok=True)
            start = output.stat().st_size if output.exists() else 0
            self._running[self._engine.start(order.job, order, share)] = key, start
        except OSError as error:
            self._pipe.send((key, Outcome(0, Unfit(f"cannot start a job: {error}"))))

    def _stop(self, key: str) -> None:
        for handle in (handle for handle, (own, _) in self._running.items() if own == key):
            self._engine.stop(handle)

    def _report(self, ended: Ended) -> None:
        (key, start), run = self._running.pop(ended.handle), ended.handle.job.directory
        with (run.logs / "console.log").open("ab+") as file:
            file.seek(max(start, file.tell() - _MOST_OUTPUT_BYTES))
            output = redaction.redact(file.read().decode(errors="replace"))
        has_timed_out = ended.failure.startswith("it timed out")
        self._pipe.send((key, Outcome(ended.code, ended.result, ended.failure, has_timed_out, output)))


def main() -> None:
    startup.owns_process = True
    with signals.deferred():
        _Launcher(multiprocessing.connection.Connection(int(sys.argv[1]))).serve()
