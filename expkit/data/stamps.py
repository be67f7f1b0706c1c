"""Tells whether a file or folder has changed, without reading it."""

import os
import time

# Some file systems keep times this coarsely, so what has changed so lately could change again and keep its time.
_SETTLED_NS = 2 * 10**9


def stamp(status: os.stat_result) -> list[int] | None:
    """Returns numbers that any change alters, or None while it is too new for its times to show one."""
    settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino] if settled else None
