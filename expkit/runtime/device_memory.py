"""The memory of the devices: its peak, and what to say when it runs out."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from expkit.errors import RunError, UsageError
from expkit.runtime import machine, memory_limit

_BYTES_PER_ROW = 32  # For its index, its position and its random key.
_COPIES = 2  # At least: one is in use while the next is put together.


def require_room(specs: Any, replicas: int, setting: str) -> None:
    """Refuses batches, of which `specs` describes one replica's share, that the host's memory cannot hold."""
    shapes = [([side or 1 for side in spec.shape], spec.dtype.size) for spec in tf.nest.flatten(specs)]
    rows = replicas * max((shape[0] for shape, _ in shapes if shape), default=1)
    needed = _COPIES * (replicas * sum(math.prod(shape) * size for shape, size in shapes) + rows * _BYTES_PER_ROW)
    if 0 < (available := memory_limit.available_bytes()) < needed:
        raise UsageError(
            f"Batches of {rows:,} examples need at least {needed / 2**30:,.1f} GiB of memory, and "
            f"{available / 2**30:,.1f} GiB are free. Lower {setting}."
        )


def reset_peaks(devices: Sequence[str]) -> None:
    for name in _accelerators(devices):
        tf.config.experimental.reset_memory_stats(name)


def peaks(devices: Sequence[str]) -> dict[str, int]:
    """Returns the most bytes in use on each accelerator since `reset_peaks`, and under 'host' in this whole process."""
    on_devices = {name: tf.config.experimental.get_memory_info(name)["peak"] for name in _accelerators(devices)}
    return {"host": machine.peak_memory(), **on_devices}


def _accelerators(devices: Sequence[str]) -> list[str]:
    specs = map(tf.DeviceSpec.from_string, devices)
    return [f"GPU:{spec.device_index}" for spec in specs if spec.device_type == "GPU"]


@contextlib.contextmanager
def explained(work: str, advice: str) -> Iterator[None]:
    """Turns running out of memory into a `RunError` that names the `work`, such as 'training', and gives `advice`."""
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        # TensorFlow's allocator, XLA's and the host's each have their own words. A full disk has the same error class.
        cause = re.search(r".*(OOM when|[Oo]ut of memory|failed to allocate).*", error.message)
        if not cause:
            raise
        said = re.sub(r"\{\{.*?\}\}", "", cause[0]).strip()
        raise RunError(f"The device ran out of memory while {work}. {advice}\nTensorFlow says: {said}") from None
