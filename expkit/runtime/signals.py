"""Turns SIGTERM, SIGHUP, SIGUSR1, SIGUSR2 and Ctrl-C into a request to stop between two blocks of steps."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from expkit.errors import Preempted

STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)
ABORTED = 128 + signal.SIGINT

_received: list[signal.Signals] = []
_listeners: list[Callable[[signal.Signals], object]] = []


def received() -> signal.Signals | None:
    """Returns the signal that asked this process to stop, if one did."""
    return _received[0] if _received else None


def is_aborted() -> bool:
    """Whether Ctrl-C has been pressed twice."""
    return _received.count(signal.SIGINT) > 1


def check() -> None:
    """Raises Preempted if a signal has come. Call it only where stopping loses nothing."""
    if stop := received():
        raise Preempted(stop.name)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Records the stop signals instead of exiting on them. A second Ctrl-C raises KeyboardInterrupt."""
    if threading.current_thread() is not threading.main_thread():  # Python lets no other thread handle signals.
        yield
        return

    def note(number: int, frame: FrameType | None) -> None:
        _received.append(signal.Signals(number))
        if number == signal.SIGINT and is_aborted():
            raise KeyboardInterrupt
        for listener in _listeners:
            listener(signal.Signals(number))

    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    handled = [number for number in STOP_SIGNALS if not (number == signal.SIGHUP and under_nohup)]
    previous = {number: signal.signal(number, note) for number in handled}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if not any(getattr(handler, "__name__", "") == note.__name__ for handler in previous.values()):
            _received.clear()


@contextlib.contextmanager
def passed_to(listener: Callable[[signal.Signals], object]) -> Iterator[None]:
    """Within `deferred`, also calls `listener` in the main thread with each signal, one that has come already too."""
    _listeners.append(listener)
    try:
        if stop := received():
            listener(stop)
        yield
    finally:
        _listeners.remove(listener)


def reclaim() -> None:
    """Takes SIGTERM back from TensorFlow's coordination service, whose own handler only logs it."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)


@contextlib.contextmanager
def blocked() -> Iterator[None]:
    """Holds the stop signals back, so that a child started here loses none before it reaches `inherited`."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


@contextlib.contextmanager
def inherited() -> Iterator[None]:
    """Does what `deferred` does, for a child process, which must not share its parent's signals or their listener."""
    signal.set_wakeup_fd(-1)
    _received.clear()
    with deferred():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        yield


def leave_on_second_interrupt(before: Callable[[], object] = lambda: None) -> None:
    """Calls `before` and ends the process at a second Ctrl-C, even while TensorFlow holds up Python's handlers."""
    listener, announcer = socket.socketpair()
    announcer.setblocking(False)
    signal.set_wakeup_fd(announcer.detach())

    def tell(text: bytes) -> None:
        with contextlib.suppress(OSError):
            os.write(2, text)

    def listen() -> None:
        while listener.recv(1)[0] != signal.SIGINT:
            pass
        tell(b"\nStopping once the state is saved. Press Ctrl-C again to leave at once.\n")
        while listener.recv(1)[0] != signal.SIGINT:
            pass
        tell(b"\x1b[?25h\n" if os.isatty(2) else b"")  # The progress bar has hidden the cursor.
        try:
            before()
        finally:
            os._exit(ABORTED)

    threading.Thread(target=listen, daemon=True).start()
