"""Distribution strategies. An experiment gives the same result under each, up to rounding."""

import contextlib
import contextvars
import errno
import faulthandler
import functools
import importlib.util
import logging
import os
from pathlib import Path
from typing import Annotated

import tensorflow as tf

from expkit.errors import UsageError
from expkit.parameters import PositiveFloat, Range
from expkit.registry import register
from expkit.runtime import gpus, internals, loopback, process_state, signals, topology

log = logging.getLogger(__name__)


_TPU_FILES = Path("/dev")
_alone = contextvars.ContextVar("alone", default=False)
_is_trusted = contextvars.ContextVar("is_trusted", default=False)


def alone() -> contextlib.AbstractContextManager[bool]:
    """Has strategies use this process's own devices, and wait for no other worker."""
    return process_state.holding(_alone, True)


def joining(trusted_network: bool) -> contextlib.AbstractContextManager[bool]:
    """Has strategies join the other workers: over the network if that is trusted, and else only on loopback."""
    return process_state.holding(_is_trusted, trusted_network)


@register("strategy")
def auto() -> tf.distribute.Strategy:
    """Uses several workers if TF_CONFIG or Slurm lists them, else several GPUs, else the one GPU, else the CPU."""
    if not _alone.get() and topology.detect():
        return multi_worker()
    count = _gpu_count()
    log.info("Found %s.", {0: "no GPU, so running on the CPU", 1: "one GPU"}.get(count, f"{count} GPUs, so mirroring"))
    return mirrored() if count > 1 else one_device()


@register("strategy")
def one_device(device: str | None = None) -> tf.distribute.Strategy:
    """Uses one device, such as 'CPU' or 'GPU:1'; by default the first GPU, else the CPU."""
    device = device or ("GPU" if _gpu_count() else "CPU")
    return tf.distribute.OneDeviceStrategy(_find(device, "strategy.one_device.device"))


@register("strategy")
def mirrored(
    devices: tuple[str, ...] = (), cpu_replicas: Annotated[int | None, Range(at_least=1, at_most=256)] = None
) -> tf.distribute.Strategy:
    """Splits each batch over `devices` (by default all GPUs), or over `cpu_replicas` to try that without GPUs."""
    if devices and cpu_replicas:
        raise UsageError("Set strategy.mirrored.devices or strategy.mirrored.cpu_replicas, not both.")
    if cpu_replicas:
        devices = _split_cpu(cpu_replicas)
    devices = devices or tuple(gpu.name for gpu in tf.config.list_logical_devices("GPU"))
    if not (devices or _gpu_count()):
        raise UsageError(
            "Experiment.strategy is @strategy.mirrored, but TensorFlow sees no GPU. To mirror on the CPU, set "
            "strategy.mirrored.cpu_replicas = 2."
        )
    names = [_find(device, "strategy.mirrored.devices") for device in devices]
    if len(set(names)) < len(names):
        raise UsageError(f"strategy.mirrored.devices names a device twice: {', '.join(names)}.")
    return _mirrored(tuple(names))


@functools.cache
def _mirrored(devices: tuple[str, ...]) -> tf.distribute.Strategy:
    """One for each set of devices, since TensorFlow never frees a strategy's communicators."""
    return internals.mirrored_strategy(devices)


def imagined(count: int) -> tf.distribute.Strategy:
    """Returns a strategy on GPUs that need not exist. Graphs can be traced under it, but must never be run."""
    names = tuple(f"/device:GPU:{index}" for index in range(count))
    return tf.distribute.OneDeviceStrategy(names[0]) if count == 1 else _mirrored(names)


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
    if not _is_trusted.get():
        _stay_on_loopback(workers)
    log.info(
        "%s lists %d workers. Joining as worker %d; exiting with code 1 unless all join within %g s.",
        workers.source,
        len(workers.addresses),
        workers.index,
        timeout_seconds,
    )
    kinds = tf.distribute.experimental.CommunicationImplementation
    # Without TensorFlow's own timeout, which `Workers.timed` replaces.
    options = tf.distribute.experimental.CommunicationOptions(implementation=kinds.NCCL if _gpu_count() else kinds.RING)
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": list(workers.addresses)}),
        task_type="worker",
        task_id=workers.index,
        num_accelerators={"GPU": len(tf.config.get_visible_devices("GPU"))},
        rpc_layer="grpc",
    )
    # TensorFlow holds the interpreter's lock while it waits for a worker that never starts, so only a watchdog outside
    # Python can end that wait.
    with Path(os.devnull).open("w") as nowhere:
        faulthandler.dump_traceback_later(timeout_seconds, file=nowhere, exit=True)
        try:
            strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver, options)
        except RuntimeError as error:
            raise UsageError(
                f"A process can join others only before TensorFlow has computed anything: {error}"
            ) from None
        finally:
            faulthandler.cancel_dump_traceback_later()
            signals.reclaim()
    strategy.timeout_seconds = timeout_seconds
    return strategy


def _stay_on_loopback(workers: topology.Topology) -> None:
    if not workers.is_local:
        raise topology.untrusted(f"{workers.source} lists workers at other addresses than localhost")
    if internals.has_computed():
        raise UsageError("A process can join others only before TensorFlow has computed anything.")
    process_state.set_environment("NCCL_SOCKET_IFNAME", "lo")
    try:
        with signals.blocked():  # The helper inherits that, and so outlasts a signal to save and stop.
            loopback.confine_next_server(*workers.loopback)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UsageError(f"{workers.source}: {workers.addresses[workers.index]} is in use.") from None
        raise topology.untrusted(f"This system cannot keep a worker on loopback ({error.strerror})") from None


@register("strategy")
def tpu(name: str | None = None, zone: str | None = None, project: str | None = None) -> tf.distribute.Strategy:
    """Uses the cores of a TPU: the one called `name` or $TPU_NAME, or else this machine's own."""
    name = name or os.environ.get("TPU_NAME") or "local"
    # Checked first, since the resolver would wait for a cloud metadata server that may not exist.
    if name == "local" and not any(_TPU_FILES.glob("accel*")) and not any(_TPU_FILES.glob("vfio/[0-9]*")):
        raise UsageError("Experiment.strategy is @strategy.tpu, but this machine has no TPU. Set strategy.tpu.name.")
    if name == "local" and not importlib.util.find_spec("libtpu"):
        raise UsageError(
            "A TPU of this machine needs the package tensorflow-tpu, whose last release is 2.20, and expkit needs "
            "TensorFlow 2.22. So it cannot be used. Choose another Experiment.strategy."
        )
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(name, zone, project)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
    except (ValueError, RuntimeError, ImportError, tf.errors.OpError) as error:
        raise UsageError(f"strategy.tpu.name: the TPU {name!r} cannot be used: {error}") from None
    return tf.distribute.TPUStrategy(resolver)


def _gpu_count() -> int:
    """Raises if Slurm has given the job GPUs and TensorFlow sees none: it would spend its time limit on the CPU."""
    count = len(tf.config.get_visible_devices("GPU"))
    is_hidden = bool(tf.config.list_physical_devices("GPU"))  # By the caller's `set_visible_devices`.
    if not (count or is_hidden) and gpus.are_allocated():
        raise UsageError(
            f"Slurm has given this job GPUs, but TensorFlow cannot use them. {gpus.why_unusable()}\nTo run on the CPU "
            "anyway, set CUDA_VISIBLE_DEVICES=-1."
        )
    return count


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
