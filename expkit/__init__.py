"""TensorFlow experiments from gin files. Importing this package does not load TensorFlow."""

import importlib
import random
from typing import TYPE_CHECKING, Any

from expkit.build_facts import remembered
from expkit.errors import ExpkitError, Preempted, RunError, UsageError
from expkit.registry import register
from expkit.runtime import startup as _startup
from expkit.version import __version__ as __version__

if TYPE_CHECKING:
    from expkit.actions import Action
    from expkit.commands.runner import run
    from expkit.data.source import DataInfo, Source
    from expkit.evaluation.metrics import Mean
    from expkit.experiment import Experiment
    from expkit.export.trained import Trained, load, rebuild
    from expkit.optimizers.budget import Budget
    from expkit.prediction import Prediction
    from expkit.randomness import Random
    from expkit.report.frames import results
    from expkit.runs.predictions import predictions
    from expkit.statistics.head import Head
    from expkit.task import Metric, Step, Task, Update


__all__ = [
    "Action",
    "Budget",
    "DataInfo",
    "Experiment",
    "ExpkitError",
    "Head",
    "Mean",
    "Metric",
    "Prediction",
    "Preempted",
    "Random",
    "RunError",
    "Source",
    "Step",
    "Task",
    "Trained",
    "Update",
    "UsageError",
    "load",
    "predictions",
    "rebuild",
    "register",
    "remembered",
    "results",
    "run",
]

_HOMES = {
    "Action": "actions",
    "Budget": "optimizers.budget",
    "DataInfo": "data.source",
    "Experiment": "experiment",
    "Head": "statistics.head",
    "Mean": "evaluation.metrics",
    "Metric": "task",
    "Prediction": "prediction",
    "Random": "randomness",
    "Source": "data.source",
    "Step": "task",
    "Task": "task",
    "Trained": "export.trained",
    "Update": "task",
    "load": "export.trained",
    "predictions": "runs.predictions",
    "rebuild": "export.trained",
    "results": "report.frames",
    "run": "commands.runner",
}

_startup.apply_defaults_on_import()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'expkit' has no attribute {name!r}")
    state = random.getstate()  # Importing some libraries draws from the caller's generator.
    try:
        return getattr(importlib.import_module(f"expkit.{_HOMES[name]}"), name)
    finally:
        random.setstate(state)
