"""TensorFlow experiments from gin files. Importing this package does not load TensorFlow."""

import importlib
from typing import TYPE_CHECKING, Any

from expkit.errors import ExpkitError, Preempted, RunError, UsageError
from expkit.memory import remembered
from expkit.registry import register

if TYPE_CHECKING:
    from expkit.budget import Budget
    from expkit.data.source import DataInfo, Source
    from expkit.experiment import Experiment
    from expkit.metrics import Metric
    from expkit.randomness import Random
    from expkit.runner import run
    from expkit.task import Step, Task
    from expkit.trained import Trained, load, rebuild
    from expkit.training.actions import Action

__version__ = "0.1.2"

__all__ = [
    "Action",
    "Budget",
    "DataInfo",
    "Experiment",
    "ExpkitError",
    "Metric",
    "Preempted",
    "Random",
    "RunError",
    "Source",
    "Step",
    "Task",
    "Trained",
    "UsageError",
    "load",
    "rebuild",
    "register",
    "remembered",
    "run",
]

_HOMES = {
    "Action": "training.actions",
    "Budget": "budget",
    "DataInfo": "data.source",
    "Experiment": "experiment",
    "Metric": "metrics",
    "Random": "randomness",
    "Source": "data.source",
    "Step": "task",
    "Task": "task",
    "Trained": "trained",
    "load": "trained",
    "rebuild": "trained",
    "run": "runner",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'expkit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"expkit.{_HOMES[name]}"), name)
