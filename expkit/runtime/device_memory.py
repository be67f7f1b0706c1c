"""The memory of the devices: its peak, and what to say when it runs out."""

import contextlib
import re
import resource
from collections.abc import Iterator, Sequence

import tensorflow as tf

from expkit.errors import RunError


def reset_peaks(devices: Sequence[str]) -> None:
    for name in _accelerators(devices):
        tf.config.experimental.reset_memory_stats(name)


def peaks(devices: Sequence[str]) -> dict[str, int]:
    """Returns the most bytes in use on each accelerator since `reset_peaks`, and under 'host' in this whole process."""
    host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"host": host} | {
        name: tf.config.experimental.get_memory_info(name)["peak"] for name in _accelerators(devices)
    }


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
