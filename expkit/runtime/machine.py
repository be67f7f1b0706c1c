"""What the CPU offers this process."""

import os
from pathlib import Path

_CPU_INFO = Path("/proc/cpuinfo")


def cores() -> int:
    """Returns how many cores this process may use, which is TensorFlow's default number of threads."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def multiplies_bfloat16() -> bool:
    """Whether it has instructions for that. On others with AVX-512, oneDNN emulates them."""
    return _has("avx512_bf16")


def has_matrix_unit() -> bool:
    """Whether it has Intel's AMX, which multiplies whole tiles of bfloat16."""
    return _has("amx_bf16")


def _has(flag: str) -> bool:
    return _CPU_INFO.exists() and flag in _CPU_INFO.read_text().split()
