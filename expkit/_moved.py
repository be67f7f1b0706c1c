"""Keeps the import paths of earlier releases working. Programs, gin files and stored runs all name modules.

An old path gives the very module that the new path gives, so nothing is imported or registered twice. Nothing is
imported until it is asked for.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, cast

# From a released path to today's. A colon separates a module from a name in it.
MOVED = {
    "expkit.budget": "expkit.optimizers.budget",
    "expkit.cli": "expkit.commands.cli",
    "expkit.console": "expkit.runtime.console",
    "expkit.data.cache": "expkit.data.records.cache",
    "expkit.data.catalog": "expkit.data.images.catalog",
    "expkit.data.conversions": "expkit.data.npz.conversions",
    "expkit.data.corruptions": "expkit.data.images.corruptions",
    "expkit.data.example_records": "expkit.data.records.examples",
    "expkit.data.hdf5_files": "expkit.data.hdf5.files",
    "expkit.data.hdf5_survey": "expkit.data.hdf5.survey",
    "expkit.data.image_files": "expkit.data.images.image_files",
    "expkit.data.image_folder": "expkit.data.images.image_folder",
    "expkit.data.memory_limit": "expkit.runtime.memory_limit",
    "expkit.data.record_counts": "expkit.data.records.counts",
    "expkit.data.record_fields": "expkit.data.records.fields",
    "expkit.data.record_files": "expkit.data.records.files",
    "expkit.data.suites": "expkit.data.images.suites",
    "expkit.data.tables": "expkit.data.images.tables",
    "expkit.data.tensor_records": "expkit.experiments.restoration.records",
    "expkit.data.tfds_builders": "expkit.data.tfds.builders",
    "expkit.data.walk": "expkit.data.images.listing",
    "expkit.experiments.classification.images": "expkit.vision.task",
    "expkit.experiments.classification.outputs": "expkit.vision.classifier",
    "expkit.experiments.classification.pretrained": "expkit.vision.pretrained",
    "expkit.experiments.classification.pretrained.keras_models": "expkit.vision.pretrained.keras_models",
    "expkit.experiments.classification.pretrained.parent_run": "expkit.vision.pretrained.parent_run",
    "expkit.experiments.classification.pretrained.scaling": "expkit.vision.pretrained.scaling",
    "expkit.experiments.classification.pretrained.source": "expkit.vision.pretrained.source",
    "expkit.experiments.classification.pretrained.timm": "expkit.vision.pretrained.timm",
    "expkit.listing": "expkit.commands.listing",
    "expkit.machine": "expkit.runtime.machine",
    "expkit.memory": "expkit.session.build_facts",
    "expkit.metrics": "expkit.evaluation.metrics",
    "expkit.models.fused_norm": "expkit.runtime.fused_norm",
    "expkit.models.onednn": "expkit.runtime.onednn",
    "expkit.modes": "expkit.commands.modes",
    "expkit.precision": "expkit.runtime.precision",
    "expkit.prediction": "expkit.export.prediction",
    "expkit.prediction.inputs": "expkit.export.prediction.inputs",
    "expkit.prediction.outputs": "expkit.export.prediction.outputs",
    "expkit.request": "expkit.commands.request",
    "expkit.runner": "expkit.commands.runner",
    "expkit.runs.patience": "expkit.evaluation.polling",
    "expkit.scores": "expkit.evaluation.scores",
    "expkit.scores.classes": "expkit.evaluation.scores.classes",
    "expkit.scores.fidelity": "expkit.evaluation.scores.fidelity",
    "expkit.scores.score": "expkit.evaluation.scores.score",
    "expkit.scores.survival": "expkit.evaluation.scores.survival",
    "expkit.signals": "expkit.runtime.signals",
    "expkit.spreadsheet": "expkit.export.spreadsheet",
    "expkit.startup": "expkit.runtime.startup",
    "expkit.strategies": "expkit.runtime.strategies",
    "expkit.sweeps": "expkit.studies",
    "expkit.sweeps.command": "expkit.commands.sweep",
    "expkit.sweeps.ledger": "expkit.studies.ledger",
    "expkit.sweeps.plan": "expkit.studies.plan",
    "expkit.sweeps.pool": "expkit.studies.pool",
    "expkit.sweeps.search": "expkit.studies.search",
    "expkit.sweeps.trials": "expkit.studies.trials",
    "expkit.topology": "expkit.runtime.topology",
    "expkit.tracing": "expkit.runtime.tracing",
    "expkit.trained": "expkit.export.trained",
    "expkit.training.actions": "expkit.actions",
    "expkit.training.audit": "expkit.session.graph_checks",
    "expkit.training.building": "expkit.session.building",
    "expkit.training.checkpoint": "expkit.session.checkpoint",
    "expkit.training.distribution": "expkit.session.distribution",
    "expkit.training.evaluation": "expkit.evaluation.evaluator",
    "expkit.training.events": "expkit.runs.events",
    "expkit.training.export": "expkit.export.saved_model",
    "expkit.training.preflight": "expkit.commands.check",
    "expkit.training.rehearsal": "expkit.session.checks",
    "expkit.training.replica": "expkit.runtime.replica",
    "expkit.training.scoring": "expkit.evaluation.scorer",
    "expkit.training.session": "expkit.session.session",
    "expkit.training.watcher": "expkit.evaluation.watcher",
    "expkit.training.workers": "expkit.runtime.workers",
    "expkit.data:tensor_records": "expkit.experiments.restoration.records:tensor_records",
    "expkit.runs.history:move_aside": "expkit.runs.set_aside:move",
    "expkit.runs.history:new_aside_folder": "expkit.runs.set_aside:new_folder",
    "expkit.runs.history:set_aside_after": "expkit.runs.set_aside:after_step",
    "expkit.runs.patience:Patience": "expkit.evaluation.polling:Poller",
    "expkit.training.rehearsal:rehearse": "expkit.session.checks:check_before_training",
    "expkit.vision.pretrained.timm:TimmResnet": "expkit.vision.pretrained.hugging_face:TimmResnet",
}


def keep_old_names(module: str) -> None:
    """Lets a module still offer, as attributes, the submodules and names that have moved out of it."""
    sys.modules[module].__class__ = _WithOldNames


class _WithOldNames(ModuleType):
    def __getattr__(self, name: str) -> Any:
        own_paths = [self.__name__, *(old for old, new in MOVED.items() if new == self.__name__)]
        for old in (f"{path}{separator}{name}" for separator in ":." for path in own_paths):
            if old in MOVED:
                module, _, attribute = MOVED[old].partition(":")
                return (
                    getattr(importlib.import_module(module), attribute) if attribute else importlib.import_module(old)
                )
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        # Python stores each submodule that it imports in its package. By an old path, that would replace a function
        # of the same name, such as `expkit.data.image_folder`.
        if not (isinstance(value, ModuleType) and MOVED.get(f"{self.__name__}.{name}") == value.__name__):
            super().__setattr__(name, value)


class _Redirection:
    """A finder and loader. Their base classes in `importlib.abc` would add a tenth to the time of `import expkit`."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, cast(Any, self)) if name in MOVED else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever is in `sys.modules` once the loader is done.
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
        keep_old_names(module.__name__)


sys.meta_path.insert(0, _Redirection())
