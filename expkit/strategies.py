"""Where a run computes. The experiment means the same under each strategy."""

import logging

import tensorflow as tf

from expkit.errors import UsageError
from expkit.parameters import PositiveInt
from expkit.registry import register

log = logging.getLogger(__name__)


@register("strategy")
def auto() -> tf.distribute.Strategy:
    """Uses all GPUs if there are several, else the one GPU, else the CPU."""
    gpus = len(tf.config.list_physical_devices("GPU"))
    log.info("Found %s.", f"{gpus} GPU(s)" if gpus else "no GPU, so running on the CPU")
    return mirrored() if gpus > 1 else one_device()


@register("strategy")
def one_device(device: str | None = None) -> tf.distribute.Strategy:
    """Uses one device, such as 'CPU' or 'GPU:1'; by default the first GPU, else the CPU."""
    device = device or ("GPU" if tf.config.list_physical_devices("GPU") else "CPU")
    return tf.distribute.OneDeviceStrategy(_find(device, "strategy.one_device.device"))


@register("strategy")
def mirrored(devices: tuple[str, ...] = (), cpu_replicas: PositiveInt | None = None) -> tf.distribute.Strategy:
    """Splits each batch over `devices` (by default all GPUs), or over `cpu_replicas` to try that without GPUs."""
    if devices and cpu_replicas:
        raise UsageError("Set strategy.mirrored.devices or strategy.mirrored.cpu_replicas, not both.")
    if cpu_replicas:
        devices = _split_cpu(cpu_replicas)
    devices = devices or tuple(gpu.name for gpu in tf.config.list_logical_devices("GPU"))
    if not devices:
        raise UsageError(
            "Experiment.strategy is @strategy.mirrored, but TensorFlow sees no GPU. To mirror on the CPU, set "
            "strategy.mirrored.cpu_replicas = 2."
        )
    names = [_find(device, "strategy.mirrored.devices") for device in devices]
    if len(set(names)) < len(names):
        raise UsageError(f"strategy.mirrored.devices names a device twice: {', '.join(names)}.")
    # The default, NCCL, works on GPUs alone.
    on_gpus = all("GPU" in name for name in names)
    return tf.distribute.MirroredStrategy(names, None if on_gpus else tf.distribute.ReductionToOneDevice())


def _split_cpu(replicas: int) -> tuple[str, ...]:
    cpu = tf.config.list_physical_devices("CPU")[0]
    if len(tf.config.get_logical_device_configuration(cpu) or [cpu]) < replicas:
        try:
            tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * replicas)
        except RuntimeError:
            raise UsageError(
                "strategy.mirrored.cpu_replicas cannot grow once TensorFlow has computed anything. Use a new process."
            ) from None
    return tuple(f"CPU:{index}" for index in range(replicas))


def _find(device: str, setting: str) -> str:
    """Returns TensorFlow's name for a device, which it would otherwise replace in silence if it is absent."""
    present = [logical.name.removeprefix("/device:") for logical in tf.config.list_logical_devices()]
    name = device.upper().removeprefix("/").removeprefix("DEVICE:")
    name = name if ":" in name else f"{name}:0"
    if name not in present:
        raise UsageError(f"{setting}: there is no device {device!r}. TensorFlow sees {', '.join(present)}.")
    return f"/device:{name}"
