"""Lets a trial tell its pool that its training is almost over, so that the next one can start beside its export."""

import contextlib
from multiprocessing.connection import Connection

from expkit.runtime import machine

_pool: Connection | None = None


def connect(pool: Connection) -> None:
    global _pool
    _pool = pool


def announce() -> None:
    """Sends this process's peak memory in bytes, the first time that it is called. Without a pool it does nothing."""
    global _pool
    if _pool:
        with _pool, contextlib.suppress(BrokenPipeError):
            _pool.send(machine.peak_memory())
    _pool = None
