"""Loads TensorFlow and the built-in components, late and quietly."""

import atexit
import contextlib
import functools
import gc
import importlib
import logging
import os
import pkgutil
import platform
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from expkit.runtime.machine import cores as cores

log = logging.getLogger(__name__)

_COMPONENTS = (
    "runtime.tracing",
    "augment",
    "data",
    "losses",
    "models",
    "evaluation.scores",
    "optimizers",
    "experiment",
    "actions",
    "vision",
    "launch.local",
    "launch.slurm",
)
_NOISE = r"WARNING: All log messages before absl::InitializeLog|I\d{4} |.*Unable to register cu\w+ factory"
_NOISE_WITHOUT_GPU = r".*(cuInit|cuda drivers|computation placer already registered|Cannot dlopen some GPU libraries)"


def configure_environment() -> None:
    """Sets the defaults that TensorFlow reads when it is imported. What the user has set stands."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    if platform.machine().lower() in ("x86_64", "amd64"):
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


def import_components() -> None:
    """Imports TensorFlow and registers everything that ships. It runs no op, so the process can still be forked."""
    configure_environment()
    with contextlib.nullcontext() if "tensorflow" in sys.modules else _never_collected():
        with _filtered_stderr():
            importlib.import_module("tensorflow")
        methods = importlib.import_module("expkit.experiments")
        packages = [f"experiments.{module.name}" for module in pkgutil.iter_modules(methods.__path__)]
        for name in (*_COMPONENTS, *packages):
            importlib.import_module(f"expkit.{name}")


@functools.cache
def load() -> None:
    """Makes the process ready to run an experiment."""
    import_components()
    with _filtered_stderr():
        importlib.import_module("tensorflow").config.list_physical_devices()
    atexit.register(_close_pipelines)


def _close_pipelines() -> None:
    """Frees the iterators that runs have left, while their threads can still finish a read in Python.

    A moment later Python ends every thread that calls it, and freeing an iterator would wait for those for ever.
    """
    for name in ("last_exc", "last_value", "last_traceback"):  # An uncaught error holds the frames of its run.
        vars(sys).pop(name, None)
    gc.collect()


def runtime_started() -> bool:
    """Whether TensorFlow has looked for devices or run an op, after which the process cannot be forked safely."""
    module = sys.modules.get("tensorflow.python.eager.context")
    context = module and module.context_safe()
    return bool(context and (context._initialized or context._physical_devices))


@contextlib.contextmanager
def _never_collected() -> Iterator[None]:
    """Keeps the cycle collector from searching the modules that the block imports, then and later.

    They live as long as the process does, and searching them again and again takes a third of TensorFlow's import.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if enabled:
            gc.enable()


@contextlib.contextmanager
def _filtered_stderr() -> Iterator[None]:
    """Holds back what C++ code prints before its logging is set up, then passes on the messages that matter."""
    if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "0":
        yield
        return
    sys.stderr.flush()
    with tempfile.TemporaryFile("w+", errors="replace") as captured:
        original = os.dup(2)
        os.dup2(captured.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
            captured.seek(0)
            for message in real_warnings(captured.read(), has_gpu=Path("/proc/driver/nvidia").exists()):
                log.warning("%s", message)


def real_warnings(text: str, has_gpu: bool) -> list[str]:
    """Splits TensorFlow's start-up output into messages, and drops those that every start prints."""
    noise = _NOISE if has_gpu else f"{_NOISE}|{_NOISE_WITHOUT_GPU}"
    messages = re.split(r"^(?=[IWEF]\d{4} |WARNING|\S+:\d+: \w*Warning)", text, flags=re.MULTILINE)
    return [message.strip() for message in messages if message.strip() and not re.match(noise, message)]
