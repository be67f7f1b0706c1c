"""Tells whether a file or folder has changed, without reading it."""

import os
import time

# The timestamp resolution of some file systems. A file changed more recently than this could change again without
# getting a new timestamp.
_SETTLED_NS = 2 * 10**9


def stamp(status: os.stat_result) -> list[int] | None:
    """Returns numbers that change whenever the file does, or None if it changed too recently for that to be certain."""
    settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino] if settled else None
