"""What the machine offers this process: its cores, their instructions, and the heap."""

import ctypes
import functools
import os
import platform
import re
import resource
import sys
import time
from pathlib import Path

_CPU_INFO = Path("/proc/cpuinfo")

_TRIM_SECONDS = 0.4
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it.
_trimmed_at = 0.0


@functools.cache
def processor() -> str:
    """Returns the name of the CPU's model."""
    named = re.search(r"^model name\s*: (.*)", _CPU_INFO.read_text() if _CPU_INFO.exists() else "", re.MULTILINE)
    return named[1] if named else platform.processor() or platform.machine()


def cores() -> int:
    """Returns how many cores this process may use, which is TensorFlow's default number of threads."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def peak_memory() -> int:
    """Returns the most bytes that this process has held. psutil has no such figure, and the unit varies by system."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def multiplies_bfloat16() -> bool:
    """Whether it has instructions for that. On others with AVX-512, oneDNN emulates them."""
    return _has("avx512_bf16")


def has_matrix_unit() -> bool:
    """Whether it has Intel's AMX, which multiplies whole tiles of bfloat16."""
    return _has("amx_bf16")


def _has(flag: str) -> bool:
    return _CPU_INFO.exists() and flag in _CPU_INFO.read_text().split()


def trim_heap() -> None:
    """Gives the heap's free pages back to the operating system, unless it has just done so.

    glibc keeps freed memory in the arena of the thread that took it. Many threads fill a shuffle buffer, and each arena
    would stay at the largest share of the buffer that it ever held.
    """
    global _trimmed_at
    if _malloc_trim and time.monotonic() - _trimmed_at >= _TRIM_SECONDS:
        _malloc_trim(0)
        _trimmed_at = time.monotonic()
