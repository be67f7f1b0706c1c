"""Gives freed memory back to the operating system."""

import ctypes
import time

_INTERVAL_SECONDS = 0.4
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it.
_trimmed_at = 0.0


def trim() -> None:
    """Releases the heap's free pages, unless it has just done so.

    glibc keeps freed memory in the arena of the thread that took it. Many threads fill a shuffle buffer, and each arena
    would stay at the largest share of the buffer that it ever held.
    """
    global _trimmed_at
    if _malloc_trim and time.monotonic() - _trimmed_at >= _INTERVAL_SECONDS:
        _malloc_trim(0)
        _trimmed_at = time.monotonic()
