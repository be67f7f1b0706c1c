"""Runs jobs in child processes that start with TensorFlow already imported."""

import atexit
import contextlib
import functools
import math
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil

from expkit.config import gin_state
from expkit.config.statements import Key
from expkit.errors import Preempted, RunError, UsageError
from expkit.jobs.job import Job
from expkit.runtime import console, gpus, handover, signals, startup

_NAME = "expkit job"

# How long a child has to save before it is killed. After a timeout it has a tenth of that, within these bounds.
_LEAST_GRACE_SECONDS, _GRACE_SECONDS = 5.0, 60.0

_MOST_GROWTH = 1.5

T = TypeVar("T")


class _Start(NamedTuple):
    job: Callable[[], object]
    environment: dict[str, str]
    output: Path | None
    directory: Path
    bound: tuple[Key, ...]


class _Answer(NamedTuple):
    value: object
    stays: bool


class Child:
    """Calls `job` in a new process, whose exit code is what the command line's would be.

    The child is in a process group of its own, so Ctrl-C reaches it only through `stop`. If this process dies, the
    child saves and stops, or is killed if it hangs.

    Args:
        environment: Added to the child's.
        output: A file to which its console is appended. None shares this process's.
        timeout: After these seconds, `wait` has it save and stop, and a little later kills it.
        stays: After a job that has succeeded, it may wait for `go_on`. It counts as ended meanwhile.
    """

    def __init__(
        self,
        job: Callable[[], object],
        environment: Mapping[str, str],
        output: Path | None = None,
        timeout: float | None = None,
        stays: bool = False,
    ) -> None:
        # A fork is unsafe once TensorFlow has started threads or a GPU, as it usually has in a notebook.
        context: Any = multiprocessing.get_context("forkserver" if startup.runtime_started() else "fork")
        if context.get_start_method() == "forkserver":
            context.set_forkserver_preload([Job.preload])
        sys.stdout.flush()
        (self._news, news), (self._answer, answer) = context.Pipe(duplex=False), context.Pipe(duplex=False)
        orders, self._orders = context.Pipe(duplex=False)
        self._stays = stays
        start = _Start(job, {**os.environ, **environment}, output, Path.cwd(), gin_state.callers_bindings())
        self._process = context.Process(target=_main, name=_NAME, args=(start, news, answer, orders if stays else None))
        with signals.blocked(), news, answer, orders:
            self._process.start()
        self._begin(timeout)

    def _begin(self, timeout: float | None) -> None:
        self._received: dict[object, Any] = {}
        self._deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        self._grace = min(max((timeout or 0) / 10, _LEAST_GRACE_SECONDS), _GRACE_SECONDS)
        self._is_late = False

    def go_on(self, job: Callable[[], object], output: Path | None, timeout: float | None) -> None:
        """Gives a child that `is_waiting` its next job."""
        self._begin(timeout)
        with contextlib.suppress(BrokenPipeError):  # It has just been killed, as `code` will say.
            self._orders.send((job, output))

    @property
    def is_waiting(self) -> bool:
        answer = self._receive(self._answer)
        return bool(answer and answer.stays) and self._process.is_alive() and not self._is_late

    @property
    def code(self) -> int | None:
        """None while it runs; minus the signal's number if it was killed."""
        code = self._process.exitcode
        if not self._stays:
            return code
        if answer := self._receive(self._answer):
            return 0 if answer.stays else code
        return Preempted.exit_code if code == 0 else code  # A signal has come before the job.

    @property
    def has_timed_out(self) -> bool:
        """False for one that has finished while it was being stopped."""
        return self._is_late and bool(self.code)

    def handed_over(self) -> int | None:
        """Returns its peak memory in bytes once it has called `handover.announce`, and until then None."""
        return self._receive(self._news)

    def result(self) -> Any:
        """Returns what the job has returned, and until then None."""
        answer = self._receive(self._answer)
        return answer and answer.value

    def _receive(self, pipe: multiprocessing.connection.Connection) -> Any:
        if not pipe.closed and pipe.poll():
            try:
                self._received[pipe] = pipe.recv()
            except (EOFError, OSError):
                pipe.close()
        return self._received.get(pipe)

    def stop(self) -> None:
        """Asks it to save and exit."""
        self._process.terminate()

    def kill(self) -> None:
        """Ends it at once, with its workers and their children."""
        if self._process.exitcode is None:
            _kill_family(self._process.pid)
        self._process.join()

    def dismiss(self) -> None:
        """Ends a child whose job has ended."""
        self.stop()
        self._process.join(_LEAST_GRACE_SECONDS)
        self.kill()

    def _enforce_timeout(self) -> None:
        if self.code is not None or time.monotonic() < self._deadline:
            return
        if self._is_late:
            self.kill()
        else:
            self._is_late, self._deadline = True, time.monotonic() + self._grace
            self.stop()


def kill_all() -> None:
    """Ends every `Child` of this process at once, with its workers and their children."""
    for process in multiprocessing.active_children():
        if process.name == _NAME and process.pid:
            _kill_family(process.pid)


def _kill_family(pid: int) -> None:
    """Spares what has a session of its own, such as a tracker's uploader, which has yet to report the end."""
    groups = []
    with contextlib.suppress(psutil.Error):
        for member in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(ProcessLookupError):
                if os.getsid(member.pid) == os.getsid(0) and os.getpgid(member.pid) == member.pid:
                    groups.append(member.pid)
    # Its own group comes last, since the caller may be in it. A child that has only just started has none yet.
    for kill, target in [*((os.killpg, group) for group in (*groups, pid)), (os.kill, pid)]:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(target, signal.SIGKILL)


def wait(children: Sequence[Child], seconds: float, *others: multiprocessing.connection.Connection) -> None:
    """Returns when a running child ends or hands over, when one of `others` can be read, or after `seconds`."""
    running = [child for child in children if child.code is None]
    pipes = [pipe for child in running for pipe in (child._news, child._answer) if not pipe.closed]
    ready = multiprocessing.connection.wait([*(child._process.sentinel for child in running), *pipes, *others], seconds)
    for child in running:  # A child cannot end before a long message has been read.
        child.handed_over()
        child.result()
        child._enforce_timeout()
        if child._process.sentinel in ready:  # Its exit code follows a moment later.
            child._process.join(seconds)


def finish(*children: Child, stop: bool = False) -> None:
    """Waits for all to end. They save and stop if `stop` or a signal says so, and a second Ctrl-C kills them."""
    is_stopping = False
    try:
        while any(child.code is None for child in children) and not signals.is_aborted():
            if (stop or signals.received()) and not is_stopping:
                is_stopping = True
                for child in children:
                    child.stop()
            wait(children, 0.5)
    finally:
        for child in children:
            child.kill()


def call(function: Callable[..., T], *arguments: object, failure: str) -> T:
    """Returns what the function returns in a child process. If it fails there, the error says `failure`."""
    child = Child(functools.partial(function, *arguments), {})
    try:
        while child.code is None:
            wait([child], 0.5)
            signals.check()
    finally:
        child.kill()
    if child.code:
        raise (UsageError if child.code == UsageError.exit_code else RunError)(f"{failure} The reason is above.")
    return child.result()


def share_gpus(shares: int) -> list[dict[str, str]]:
    """Returns an environment for each of `shares` processes, with its share of the GPUs, which may overlap."""
    if not (names := gpus.visible()):
        return [{} for _ in range(shares)]
    each = max(1, len(names) // shares)
    starts = (share * each % len(names) for share in range(shares))
    return [{"CUDA_VISIBLE_DEVICES": ",".join(names[start : start + each])} for start in starts]


def _main(
    first: _Start,
    news: multiprocessing.connection.Connection,
    answer: multiprocessing.connection.Connection,
    orders: multiprocessing.connection.Connection | None,
) -> None:
    if not orders:  # Its next job would start sooner than one in a new process.
        handover.connect(news)
    os.setpgid(0, 0)
    os.chdir(first.directory)
    os.environ.update(first.environment)
    _write_to(first.output)
    with _own_exit_hooks(), signals.inherited(), gin_state.suspended(first.bound):
        threading.Thread(target=_stop_when_orphaned, daemon=True).start()
        sys.exit(console.exit_code(lambda: _serve(first.job, answer, orders)))


def _serve(
    job: Callable[[], object],
    answer: multiprocessing.connection.Connection,
    orders: multiprocessing.connection.Connection | None,
) -> None:
    most_bytes = None
    while True:
        value, used = job(), psutil.Process().memory_info().rss
        most_bytes = most_bytes or _MOST_GROWTH * used  # TensorFlow keeps some memory for every graph.
        stays = bool(orders) and used < most_bytes and not signals.received()
        _send(answer, _Answer(value, stays))
        while orders and stays and not (signals.received() or orders.poll(0.05)):
            pass
        if not (orders and stays) or signals.received():
            return
        try:
            job, output = orders.recv()
        except EOFError:
            return
        _write_to(output)


def _write_to(output: Path | None) -> None:
    if output:
        output.parent.mkdir(parents=True, exist_ok=True)
        with output.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        sys.stdout, sys.stderr = (os.fdopen(n, "w", 1, "utf-8", "backslashreplace", closefd=False) for n in (1, 2))
    console.reset()


def _send(pipe: multiprocessing.connection.Connection, value: object) -> None:
    def send() -> None:
        with contextlib.suppress(BrokenPipeError):
            pipe.send(value)

    # If the parent has died, nobody reads a long message, and writing it would never end.
    sender = threading.Thread(target=send, daemon=True)
    sender.start()
    sender.join(1)
    while sender.is_alive() and not signals.received():  # An orphan is sent a signal.
        sender.join(0.1)


@contextlib.contextmanager
def _own_exit_hooks() -> Iterator[None]:
    """Runs the `atexit` hooks that the block registers, which a forked process would skip, and none of the parent's.

    A user's code may write its last data in one, and AutoGraph removes its temporary files. There is no public way.
    """
    atexit._clear()
    try:
        yield
    finally:
        atexit._run_exitfuncs()


def _stop_when_orphaned() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    # A sibling that was forked later holds the pipe by which `is_alive` knows, so the parent's id is watched too.
    first = os.getppid()
    while parent.is_alive() and os.getppid() == first:
        parent.join(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    with contextlib.suppress(OSError):
        os.write(2, f"Error: Its command has gone, and it did not stop within {_GRACE_SECONDS:g} s.\n".encode())
    _kill_family(os.getpid())
