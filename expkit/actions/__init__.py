"""Side effects between blocks of steps. Importing this package registers them as `action.<name>`."""

from expkit.actions.action import Action, Control, call
from expkit.actions.from_config import build, check_metrics, during_command, require_no_test, without_tests
from expkit.actions.monitors import EarlyStopping, ReduceOnPlateau
from expkit.actions.save_models import ExportEach, KeepBest
from expkit.actions.trackers import Mlflow, Wandb

__all__ = [
    "Action",
    "Control",
    "EarlyStopping",
    "ExportEach",
    "KeepBest",
    "Mlflow",
    "ReduceOnPlateau",
    "Wandb",
    "build",
    "call",
    "check_metrics",
    "during_command",
    "require_no_test",
    "without_tests",
]
