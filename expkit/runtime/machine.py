"""The CPU cores that this process may use."""

import os


def cores() -> int:
    """Returns how many cores this process may use, which is TensorFlow's default number of threads."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
