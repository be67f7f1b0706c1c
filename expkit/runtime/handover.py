"""Lets a trial tell its pool that its training is almost over, so that the next one can start beside its export."""

import contextlib
import resource
import sys
from multiprocessing.connection import Connection

_pool: Connection | None = None


def connect(pool: Connection) -> None:
    global _pool
    _pool = pool


def announce() -> None:
    """Sends this process's peak memory in bytes, the first time that it is called. Without a pool it does nothing."""
    global _pool
    if _pool:
        with _pool, contextlib.suppress(BrokenPipeError):
            _pool.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
    _pool = None
