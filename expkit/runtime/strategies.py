"""Distribution strategies. An experiment gives the same result under each, up to rounding."""

import contextlib
import contextvars
import faulthandler
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from expkit.errors import UsageError
from expkit.parameters import PositiveFloat, PositiveInt
from expkit.registry import register
from expkit.runtime import signals, topology

log = logging.getLogger(__name__)


_TPU_FILES = Path("/dev")
_alone = contextvars.ContextVar("alone", default=False)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Has strategies use this process's own devices, and wait for no other worker."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


@register("strategy")
def auto() -> tf.distribute.Strategy:
    """Uses several workers if TF_CONFIG or Slurm lists them, else several GPUs, else the one GPU, else the CPU."""
    if not _alone.get() and topology.detect():
        return multi_worker()
    gpus = len(tf.config.get_visible_devices("GPU"))
    log.info("Found %s.", {0: "no GPU, so running on the CPU", 1: "one GPU"}.get(gpus, f"{gpus} GPUs, so mirroring"))
    return mirrored() if gpus > 1 else one_device()


@register("strategy")
def one_device(device: str | None = None) -> tf.distribute.Strategy:
    """Uses one device, such as 'CPU' or 'GPU:1'; by default the first GPU, else the CPU."""
    device = device or ("GPU" if tf.config.get_visible_devices("GPU") else "CPU")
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


@register("strategy")
def multi_worker(timeout_seconds: PositiveFloat = 900.0) -> tf.distribute.Strategy:
    """Mirrors over the workers of TF_CONFIG or srun, and fails if one keeps the others waiting for too long."""
    if _alone.get():
        return auto()
    workers = topology.detect()
    if not workers:
        raise UsageError(
            "Experiment.strategy is @strategy.multi_worker, but neither TF_CONFIG nor srun lists several workers. To "
            "start some on this machine, add --gin_file=local_workers.gin."
        )
    log.info(
        "%s lists %d workers. Joining as worker %d; exiting with code 1 unless all join within %g s.",
        workers.source,
        len(workers.addresses),
        workers.index,
        timeout_seconds,
    )
    kinds = tf.distribute.experimental.CommunicationImplementation
    options = tf.distribute.experimental.CommunicationOptions(
        implementation=kinds.NCCL if tf.config.get_visible_devices("GPU") else kinds.RING,
        timeout_seconds=timeout_seconds,
    )
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": list(workers.addresses)}),
        task_type="worker",
        task_id=workers.index,
        num_accelerators={"GPU": len(tf.config.get_visible_devices("GPU"))},
        rpc_layer="grpc",
    )
    # TensorFlow's timeout covers collectives, not the wait for a worker that never starts. It holds the interpreter's
    # lock during that wait, so only a watchdog outside Python can end it.
    with Path(os.devnull).open("w") as nowhere:
        faulthandler.dump_traceback_later(timeout_seconds, file=nowhere, exit=True)
        try:
            return tf.distribute.MultiWorkerMirroredStrategy(resolver, options)
        except RuntimeError as error:
            raise UsageError(
                f"A process can join others only before TensorFlow has computed anything: {error}"
            ) from None
        finally:
            faulthandler.cancel_dump_traceback_later()
            signals.reclaim()


@register("strategy")
def tpu(name: str | None = None, zone: str | None = None, project: str | None = None) -> tf.distribute.Strategy:
    """Uses the cores of a TPU: the one called `name` or $TPU_NAME, or else this machine's own."""
    name = name or os.environ.get("TPU_NAME") or "local"
    # Checked first, since the resolver would wait for a cloud metadata server that may not exist.
    if name == "local" and not any(_TPU_FILES.glob("accel*")) and not any(_TPU_FILES.glob("vfio/[0-9]*")):
        raise UsageError("Experiment.strategy is @strategy.tpu, but this machine has no TPU. Set strategy.tpu.name.")
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(name, zone, project)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
    except (ValueError, RuntimeError, ImportError, tf.errors.OpError) as error:
        raise UsageError(f"strategy.tpu.name: the TPU {name!r} cannot be used: {error}") from None
    return tf.distribute.TPUStrategy(resolver)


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
    """Returns TensorFlow's name for a device, and raises if it is absent. TensorFlow would silently use another."""
    present = [logical.name.removeprefix("/device:") for logical in tf.config.list_logical_devices()]
    name = device.upper().removeprefix("/").removeprefix("DEVICE:")
    name = name if ":" in name else f"{name}:0"
    if name not in present:
        raise UsageError(f"{setting}: there is no device {device!r}. TensorFlow sees {', '.join(present)}.")
    return f"/device:{name}"
