"""What a command calls within a Dask worker: it greets the worker, gives it jobs, and shows that it is still there."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from expkit.engines.dask import software
from expkit.engines.dask.launcher import Outcome
from expkit.engines.dask.order import Interrupted, Unfit
from expkit.engines.dask.shares import Capacity
from expkit.runs import progress
from expkit.runs.directory import RunDirectory
from expkit.runs.progress import Progress
from expkit.runtime import gpus

_LAUNCHER = "from expkit.engines.dask import launcher; launcher.main()"


@dataclasses.dataclass(frozen=True, repr=False)  # Dask would log its secrets.
class Greeting:
    """Describes a command to a host.

    Attributes:
        token: A file that the command has just made in its run directory. A host that sees it shares that disk.
        timeout: After so many seconds without a sign of the command, its jobs save and stop.
    """

    directory: Path
    token: Path
    versions: software.Versions
    environment: Mapping[str, str]
    timeout: float


class Offer(NamedTuple):
    name: str
    capacity: Capacity
    shares_disk: bool


class Parcel:
    """A pickled order and its share. Dask neither looks into it nor logs it."""

    def __init__(self, run: RunDirectory, content: bytes) -> None:
        self.run, self.content = run, content


class _Session:
    """Keeps a launcher for as long as its command is heard from."""

    def __init__(self, greeting: Greeting, owner: tuple[str, Path]) -> None:
        self.owner, self.heard = owner, time.monotonic()
        self.jobs: dict[str, tuple[RunDirectory, concurrent.futures.Future[Outcome]]] = {}
        self._timeout, self._sending, self.is_over = greeting.timeout, threading.Lock(), False
        self._pipe, theirs = multiprocessing.Pipe()
        search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(software.PACKAGE.parent)]))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _LAUNCHER, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd=greeting.directory,
                env={**os.environ, **greeting.environment, "PYTHONPATH": search_path},
                start_new_session=True,
            )
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def send(self, key: str, content: bytes | None) -> None:
        """Starts a job, or without `content` has it save and stop."""
        with self._sending, contextlib.suppress(OSError):
            self._pipe.send((key, content))

    def end(self) -> None:
        """Returns once its jobs have saved and gone."""
        self.is_over = True
        self._listener.join()

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while not self.is_over and self._process.poll() is None and time.monotonic() < self.heard + self._timeout:
                if self._pipe.poll(0.1):
                    key, outcome = self._pipe.recv()
                    self.jobs.pop(key)[1].set_result(outcome)
        self.is_over = True
        self._process.terminate()
        self._pipe.close()
        self._process.wait()


_sessions: dict[str, _Session] = {}


async def greet(session: str, greeting: Greeting, dask_worker: Any) -> Offer | Unfit:
    """Begins a session, once the jobs of any earlier one for the same run directory have stopped."""
    owner = (dask_worker.id, greeting.token.parent)
    for earlier in [name for name, own in _sessions.items() if own.owner == owner or own.is_over]:
        await leave(earlier)
    if other := await asyncio.to_thread(software.differences, greeting.versions):
        return Unfit(f"has {other}")
    try:
        greeting.directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        return Unfit(f"cannot have the working directory: {error}")
    _sessions[session] = _Session(greeting, owner)
    machine, memory = socket.gethostname(), dask_worker.memory_manager.memory_limit or psutil.virtual_memory().total
    capacity = Capacity(machine, dask_worker.state.nthreads, tuple(gpus.visible()), memory / 2**30)
    return Offer(machine, capacity, greeting.token.exists())


async def beat(session: str) -> dict[Path, Progress | None] | None:
    """Returns how far each job has got, or None if the session is over."""
    if not (own := _sessions.get(session)) or own.is_over:
        return None
    own.heard, runs = time.monotonic(), [run for run, _ in list(own.jobs.values())]
    return await asyncio.to_thread(lambda: {run.path: progress.of(run) for run in runs})


async def stop(session: str, key: str) -> None:
    if own := _sessions.get(session):
        await asyncio.to_thread(own.send, key, None)


async def leave(session: str) -> None:
    if own := _sessions.pop(session, None):
        await asyncio.to_thread(own.end)


def supervise(session: str, key: str, parcel: Parcel) -> Outcome:
    """The Dask task of one attempt at a job."""
    import distributed

    distributed.secede()  # It only waits, and a worker may have more small jobs than threads.
    if own := _sessions.get(session):
        ending = concurrent.futures.Future[Outcome]()
        own.jobs[key] = parcel.run, ending
        own.send(key, parcel.content)
        while not (own.is_over or ending.done()):
            concurrent.futures.wait([ending], 0.5)
        if ending.done() and ending.result().code:
            time.sleep(1)  # Whatever ends all of a host's processes may come to the job first.
        if ending.done() and not (ending.result().code and own.is_over):
            return ending.result()
    return Outcome(0, Interrupted("its jobs were stopped"))
