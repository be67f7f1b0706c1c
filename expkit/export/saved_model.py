"""Writes the model as a SavedModel that TensorFlow alone can load."""

import functools
import hashlib
import logging
import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from expkit.data import DataInfo
from expkit.errors import RunError, UsageError
from expkit.export.keras_file import KerasFile
from expkit.prediction import serving
from expkit.protocols import ExtendsExport, heads_of, unadapted
from expkit.runs import converted
from expkit.runtime import internals, onednn
from expkit.runtime.tracing import graph, user_code
from expkit.statistics.head import Decision
from expkit.storage import atomic
from expkit.task import Task

log = logging.getLogger(__name__)


class Stamp(NamedTuple):
    """The text of an export's operative_config.gin, and the content of its origin.json."""

    config: str
    origin: dict[str, Any]


class Exporter:
    """Exports the current weights of the model `trained`.

    They are copied into `model`, a second model of the same task in float32 and outside any strategy, so that the
    export is the same file however it was trained.

    Args:
        stamp: Describes the weights of a step.
        decisions: The temperatures and thresholds fitted to the weights. Their values may change between exports.
    """

    def __init__(
        self,
        task: Task,
        model: keras.Model,
        trained: keras.Model,
        data: DataInfo,
        stamp: Callable[[int], Stamp],
        decisions: Mapping[str, Decision] | None = None,
    ) -> None:
        self.task, self._stamp = task, stamp
        self._model, self._trained, self._data = model, trained, data
        self._decisions = decisions or {}
        self._fitted: dict[str, Any] = {
            name: (*(tf.Variable(part, dtype=tf.float32, trainable=False) for part in own[:2]), own.positive)
            for name, own in self._decisions.items()
        }
        inputs = {name: tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in task.serving_inputs(data).items()}

        def serve(**tensors: tf.Tensor) -> dict[str, tf.Tensor]:
            with onednn.exporting():
                return serving.fitted(user_code(task.serve)(model, tensors), heads_of(task), self._fitted)

        self._keras_file = KerasFile(model, inputs)
        self._module: Any = tf.Module()
        self._module.weights = [variable.value for variable in model.variables]
        if self._fitted:
            self._module.fitted = [variable for own in self._fitted.values() for variable in own[:2]]
        if tables := [layer.lookup_table for layer in internals.all_layers(model) if hasattr(layer, "lookup_table")]:
            self._module.lookup_tables = tables
        self._module.class_names = tf.Variable(list(data.class_names), dtype=tf.string, trainable=False)
        if isinstance(task, ExtendsExport):
            task.extend_export(self._module, model)
        self._signature = signature = graph(serve).get_concrete_function(**inputs)
        # Saving traces a module's functions again, so this one only calls what has been traced.
        self._module.serve = graph(lambda **tensors: signature(**tensors))
        self._module.serve.get_concrete_function(**inputs)

    def without_adaptation(self) -> "Exporter":
        """Returns the exporter for formats that cannot hold a gradient step. For most tasks that is this one."""
        task = unadapted(self.task)
        if task is self.task:
            return self
        if self._decisions:
            raise UsageError("The threshold or temperature was fitted with adaptation, which this format cannot hold.")
        return Exporter(task, self._model, self._trained, self._data, self._stamp)

    def write(self, folder: Path, step: int) -> None:
        """Atomically replaces `folder`, and model.keras beside it. The caller must be their only writer."""
        for copy, variable in zip(self._model.variables, self._trained.variables, strict=True):
            copy.assign(variable.numpy())
        for name, (temperature, thresholds, _) in self._fitted.items():
            temperature.assign(self._decisions[name].temperature)
            thresholds.assign(self._decisions[name].thresholds)
        atomic.recover(folder.parent, folder.name)
        converted.remove_outdated(folder.parent, functools.cache(self.digest))
        with atomic.staged(folder) as draft:
            try:
                tf.saved_model.save(self._module, str(draft), signatures={"serving_default": self._signature})
            except tf.errors.OpError as error:
                raise RunError(f"{folder} could not be written: {error.message}") from None
            stamp = self._stamp(step)
            (draft / "operative_config.gin").write_text(stamp.config, "utf-8")
            atomic.write_json(draft / "origin.json", stamp.origin)
            atomic.write_json(draft / "export.json", {"step": step, "class_names": self._data.class_names})
            _carry_over(folder, draft)
        if self._keras_file.write(folder.with_name("model.keras")) and unadapted(self.task) is not self.task:
            log.info("The SavedModel adapts to each input. model.keras cannot, and has the unadapted scores.")

    def serve(self, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        """Computes what the export that was last written does."""
        outputs = self._signature(**{name: tf.constant(values) for name, values in inputs.items()})
        return {name: values.numpy() for name, values in outputs.items()}

    def digest(self) -> str:
        """Returns a hash of the serving graph and the weights, which is equal for exports that compute the same."""
        # Functions are numbered, also within the names of a loop's placeholders.
        lines = re.sub(r"_\d+(\b|(?=___))", "", str(self._signature.graph.as_graph_def())).splitlines()
        digest = hashlib.sha256("".join(sorted(lines)).encode())
        digest.update(repr(self._decisions).encode() if self._decisions else b"")
        for variable in self._trained.variables:
            digest.update(variable.numpy().tobytes())
        return digest.hexdigest()


def _carry_over(earlier: Path, draft: Path) -> None:
    """Copies what someone has added to an earlier export, such as assets.extra for serving, into the new one."""
    for path in earlier.glob("*"):
        if not os.path.lexists(copy := draft / path.name):
            if path.is_dir() and not path.is_symlink():
                shutil.copytree(path, copy, symlinks=True)
            else:
                shutil.copy2(path, copy, follow_symlinks=False)
