"""Loads TensorFlow and the built-in components, late, quietly and with expkit's defaults."""

import atexit
import contextlib
import functools
import gc
import importlib
import importlib.machinery
import logging
import os
import pkgutil
import platform
import re
import sys
import traceback
import types
from collections.abc import Iterator
from typing import Any

from expkit.errors import UsageError
from expkit.runtime import gpus, native_log, process_state

log = logging.getLogger(__name__)

# Set by the command line, whose process ends with the run.
owns_process = False

_came_after_tensorflow = "tensorflow" in sys.modules

_COMPONENTS = (
    "augment",
    "data",
    "losses",
    "models",
    "evaluation.knn",
    "evaluation.scores",
    "export.teacher",
    "optimizers",
    "experiment",
    "actions",
    "vision",
    "engines.workers",
    "engines.slurm_settings",
    "engines.dask.settings",
)
_NOISE = r"WARNING: All log messages before absl::InitializeLog|I\d{4} |.*Unable to register cu\w+ factory"
_NOISE_WITHOUT_GPU = r".*(cuInit|cuda drivers|computation placer already registered|Cannot dlopen some GPU libraries)"


def configure_environment() -> None:
    """Sets the defaults that TensorFlow and Keras read when they start. The user's own TF_ variables win over them."""
    _configure_tensorflow()
    process_state.set_environment("KERAS_BACKEND", "tensorflow")


def _configure_tensorflow() -> None:
    defaults = {"TF_CPP_MIN_LOG_LEVEL": "1", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    if platform.machine().lower() in ("x86_64", "amd64"):
        defaults["TF_ENABLE_ONEDNN_OPTS"] = "1"
    for name, value in defaults.items():
        process_state.set_environment(name, os.environ.get(name, value))


def apply_defaults_on_import() -> None:
    """Has TensorFlow start with expkit's defaults, whichever module imports it first. The environment stays as it is.

    Any of a hundred modules can be the first that a script imports, and so can TensorFlow itself.
    """
    if not _came_after_tensorflow and _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in ("tensorflow", "keras") else None
        if not (spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader)):
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: types.ModuleType) -> None:
        importers = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
        is_for_expkit = any(name.startswith("expkit.") and name != __name__ for name in importers)
        with process_state.restored(), native_log.held(_log_real_warnings):
            if is_for_expkit:
                configure_environment()
            else:  # A user who imports Keras keeps their backend.
                _configure_tensorflow()
            super().exec_module(module)


def import_components() -> None:
    """Imports TensorFlow and registers everything that ships. It runs no op, so the process can still be forked."""
    configure_environment()
    with contextlib.nullcontext() if "tensorflow" in sys.modules else _never_collected():
        importlib.import_module("tensorflow")
        if (backend := importlib.import_module("keras").backend.backend()) != "tensorflow":
            raise UsageError(
                f"This process has loaded Keras with the {backend} backend, and expkit needs TensorFlow's. Keras "
                "cannot change its backend safely, so start a new process with KERAS_BACKEND=tensorflow."
            )
        methods = importlib.import_module("expkit.experiments")
        packages = [f"experiments.{module.name}" for module in pkgutil.iter_modules(methods.__path__)]
        for name in (*_COMPONENTS, *packages):
            importlib.import_module(f"expkit.{name}")
    if _came_after_tensorflow:
        _warn_if_onednn_is_off()


@functools.cache
def _warn_if_onednn_is_off() -> None:
    if os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1" and not (_internals().uses_onednn() or gpus.DRIVER.exists()):
        log.warning(
            "TensorFlow was imported before expkit, so oneDNN is off, and convolutional networks can take more than "
            "twice as long to train. Put `import expkit` before TensorFlow and Keras, or set TF_ENABLE_ONEDNN_OPTS=1 "
            "before Python starts. In a notebook, restart the kernel."
        )


def begin_run() -> None:
    """Imports the components, and has the global state of TensorFlow and Keras put back when the run ends."""
    import_components()
    _internals().preserve_global_state()


@functools.cache
def load() -> None:
    """Makes the process ready to run an experiment."""
    import_components()
    with native_log.held(_log_real_warnings):
        importlib.import_module("tensorflow").config.list_physical_devices()
    atexit.register(_close_pipelines)


def _close_pipelines() -> None:
    """Frees the dataset iterators that runs have left, while their threads can still finish a read in Python.

    During shutdown Python kills every thread that calls into it, and freeing an iterator would wait for those forever.
    """
    for name in ("last_exc", "last_value", "last_traceback"):  # An uncaught error holds the frames of its run.
        vars(sys).pop(name, None)
    gc.collect()


def runtime_started() -> bool:
    """Whether TensorFlow has looked for devices or run an op, after which the process cannot be forked safely."""
    return "tensorflow" in sys.modules and _internals().runtime_started()


def _internals() -> Any:
    # By name, since modules that must not load TensorFlow import this one.
    return importlib.import_module("expkit.runtime.internals")


@contextlib.contextmanager
def _never_collected() -> Iterator[None]:
    """Keeps the garbage collector from scanning the modules that the block imports, during the import and the run.

    They live as long as the process does, and scanning them repeatedly takes a third of TensorFlow's import time.
    """
    enabled = gc.isenabled()
    if not owns_process and not gc.get_freeze_count():  # The caller's own objects are frozen too.
        process_state.on_exit(gc.unfreeze)
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if enabled:
            gc.enable()


def _log_real_warnings(text: str) -> None:
    gpus.complaints += re.findall(r"(?:failed call to cuInit|Cannot dlopen|Could not find cuda drivers).*", text)
    for message in real_warnings(text, has_gpu=gpus.DRIVER.exists()):
        log.warning("%s", message)


def real_warnings(text: str, has_gpu: bool) -> list[str]:
    """Splits TensorFlow's start-up output into messages, and drops those that every start prints."""
    noise = _NOISE if has_gpu else f"{_NOISE}|{_NOISE_WITHOUT_GPU}"
    messages = re.split(r"^(?=[IWEF]\d{4} |WARNING|\S+:\d+: \w*Warning)", text, flags=re.MULTILINE)
    return [message.strip() for message in messages if message.strip() and not re.match(noise, message)]
