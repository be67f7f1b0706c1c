"""Side effects between blocks of steps. Importing this package registers them as `action.<name>`."""

from expkit.actions.action import Action, Control, call
from expkit.actions.building import attending, build, require_no_test, watches_test
from expkit.actions.keeping import ExportEach, KeepBest
from expkit.actions.steering import EarlyStopping, ReduceOnPlateau
from expkit.actions.trackers import Mlflow, Wandb
from expkit.actions.watching import Direction
from expkit.session.checks import check_metrics

__all__ = [
    "Action",
    "Control",
    "Direction",
    "EarlyStopping",
    "ExportEach",
    "KeepBest",
    "Mlflow",
    "ReduceOnPlateau",
    "Wandb",
    "attending",
    "build",
    "call",
    "check_metrics",
    "require_no_test",
    "watches_test",
]
