"""A run's model in Python: for notebooks, for prediction, and as the start of another run."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import numpy.typing as npt
import tensorflow as tf

from expkit import experiment
from expkit.config import gin_state, spec, syntax
from expkit.config.settings import Settings
from expkit.config.statements import StoredCode
from expkit.data import DataInfo
from expkit.errors import UsageError
from expkit.experiment import Experiment
from expkit.prediction import serving
from expkit.protocols import heads_of
from expkit.runs import checkpoints, origin, provenance
from expkit.runs.directory import RunDirectory
from expkit.runs.files import Files
from expkit.runs.predictions import stored_decisions
from expkit.runs.record import Record
from expkit.runtime import internals, onednn, patches, process_state, startup
from expkit.runtime.tracing import graph, user_code
from expkit.session import builder
from expkit.session.checkpoint import WEIGHTS, Checkpoint, data_from_json, data_to_json, note_parent
from expkit.statistics.fitting import Fitting, mean_decision
from expkit.statistics.head import Decision
from expkit.task import Task


@dataclasses.dataclass(frozen=True)
class Trained:
    """A task and its model, with the weights of one checkpoint.

    Attributes:
        model: The Keras model that the task built. It takes preprocessed inputs; `predict` takes raw ones.
        step: The step of the checkpoint.
        data: Describes the training set, class names included.
        blueprint: A JSON value from which `rebuild` makes the same architecture without the run.
        run_is_complete: False while its training is under way, stopped or failed.
    """

    task: Task
    model: keras.Model
    data: DataInfo
    step: int
    run_dir: Path
    run_id: str
    blueprint: dict[str, Any] = dataclasses.field(repr=False)
    run_is_complete: bool = True
    _patches: tuple[patches.Patch, ...] = dataclasses.field(default=patches.ALL_PATCHES, repr=False)
    _fitting: Fitting = dataclasses.field(default=Fitting(), repr=False)

    @property
    def class_names(self) -> tuple[str, ...]:
        """The classes of the training set, in the order of the model's outputs."""
        return self.data.class_names

    @property
    def inputs(self) -> dict[str, tf.TensorSpec]:
        """What `predict` takes, batch axis included."""
        return self.task.serving_inputs(self.data)

    @property
    def members(self) -> Sequence["Trained"]:
        """The models whose predictions it combines: those of all folds, or only itself."""
        return [self]

    @functools.cached_property
    def decisions(self) -> Mapping[str, Decision]:
        """The temperature and thresholds that `predict` applies, by the head's name. Most runs fit none."""
        if not self._fitting:
            return {}
        return stored_decisions(RunDirectory(self.run_dir), self.step, self._fitting, heads_of(self.task))

    def combine(self, outputs: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """Returns one prediction from those of its `members`. Their mean probability meets their mean threshold."""
        combined = self.task.ensemble(outputs)
        for head in (head for head in heads_of(self.task) if head.name in self.decisions):
            decision = mean_decision([member.decisions[head.name] for member in self.members])
            combined |= head.served(combined[head.named("probabilities")], decision)
        return combined

    def describe(self) -> str:
        """Names the model in a few words."""
        more = f" and {len(self.members) - 1} more" if len(self.members) > 1 else ""
        return f"run {self.run_id} step {self.step}{more}"

    def predict(self, **inputs: npt.ArrayLike) -> dict[str, np.ndarray]:
        """Returns the export's outputs for one batch of raw inputs, as in `predict(image=pixels)`."""
        if inputs.keys() != self.inputs.keys():
            raise UsageError(
                f"This model takes {', '.join(self.inputs)}, and was given {', '.join(inputs) or 'nothing'}."
            )
        tensors = {name: _conform(name, np.asarray(inputs[name]), wanted) for name, wanted in self.inputs.items()}
        with process_state.restored():
            patches.apply_to_tensorflow(self._patches)
            is_single = all(tensor.shape[:1] == [1] for tensor in tensors.values())
            serve = self._serve_one if is_single else self._serve
            return {name: values.numpy() for name, values in serve(tensors).items()}

    @functools.cached_property
    def _serve_one(self) -> Any:
        """`_serve` traced for a batch of exactly one example, which `onednn` needs to avoid a very slow kernel."""
        specs = {name: tf.TensorSpec([1, *spec.shape[1:]], spec.dtype) for name, spec in self.inputs.items()}
        return graph(self._serve.python_function, input_signature=[specs])

    @functools.cached_property
    def _serve(self) -> Any:
        serve, heads, decisions = user_code(self.task.serve), heads_of(self.task), self.decisions
        return graph(
            lambda inputs: serving.fitted(serve(self.model, inputs), heads, decisions), input_signature=[self.inputs]
        )


def load(run_dir: str | Path, checkpoint: int | str = "latest") -> Trained:
    """Returns the model of a run at `checkpoint`: 'latest', 'best' or a step. The training data is not needed.

    The model is built with the config and the code that trained the checkpoint, so the modules that the config imports
    are run. If they have been edited since, the run's copy of them is used.
    """
    run = RunDirectory(run_dir)
    run.require()
    return restore(run, str(checkpoint), None)


def restore(run: RunDirectory, checkpoint: str, config: str | None) -> Trained:
    """Does what `load` does, with the text of another config in place of the checkpoint's own."""
    with process_state.restored():
        process_state.preserve_generators()
        stored = Checkpoint.read(checkpoints.find(run, checkpoint), WEIGHTS)
    note_parent(stored)
    record = Record.read(run)
    if config is None:
        config = earlier_config(stored, record) or run.operative_config.read_text("utf-8")
    blueprint = {"config": config, "data": data_to_json(stored.data), "memory": stored.memory}
    if code := syntax.stored_code(config, run.operative_config):
        blueprint["code"] = str(code.folder)
    task, model, root = _build(blueprint, None if code else run, stored.training(record).inputs)
    stored.restore_weights(model, averaged=root.ema_decay is not None)
    is_complete = record.status == "completed"
    return Trained(
        task, model, stored.data, stored.step, run.path, record.id, blueprint, is_complete, root.patches, root.fitting
    )


def earlier_config(checkpoint: Checkpoint, record: Record) -> str | None:
    """Returns the config that trained a checkpoint, if the run has gone on with other settings or code."""
    weights = checkpoint.training(record)
    has_changed = origin.differences(weights.inputs, record.training.inputs)
    return weights.config if has_changed and weights.config else None


def rebuild(blueprint: dict[str, Any]) -> tuple[Task, keras.Model]:
    """Returns the task and untrained model of a `Trained.blueprint`, under the current strategy and dtype policy."""
    return _build(blueprint)[:2]


def _build(
    blueprint: dict[str, Any], run: RunDirectory | None = None, trained: Settings | None = None
) -> tuple[Task, keras.Model, Experiment]:
    """Warns if the modules of `run`, or the files and packages among the inputs `trained`, have changed since."""
    # Restoring the generators also matters within a run. Keras seeds its initialisers from Python's generator, and a
    # task must get the same initial values whether or not it has had to load a parent's model first.
    with process_state.restored(), gin_state.suspended():
        process_state.preserve_generators()
        startup.begin_run()
        source = syntax.read([], [blueprint["config"]])
        if "code" in blueprint and Path(blueprint["code"]).is_dir():
            source = dataclasses.replace(source, code=StoredCode(Path(blueprint["code"])))
        with spec.load(source, experiment.COMPONENT) as checked:
            if run:
                provenance.edits(run, checked)
            if trained:
                Files(checked).warn_of_changes(trained)
            root = checked.root()
            patches.apply_to_tensorflow(root.patches)
            task, model = builder.build(root, data_from_json(blueprint["data"]), dict(blueprint["memory"]))
    if "onednn_convolutions" in root.patches:  # This one stays, since the caller may go on to train the model.
        for layer in internals.all_layers(model):
            onednn.mend_for_good(layer)
    return task, model, root


def _conform(name: str, values: np.ndarray, wanted: tf.TensorSpec) -> tf.Tensor:
    if not wanted.shape.is_compatible_with(values.shape):
        raise UsageError(f"'{name}' must have shape {wanted.shape}, batch axis first, and has {values.shape}.")
    if wanted.dtype == tf.string:
        if not all(isinstance(cell, str | bytes) for cell in values.flat):
            raise UsageError(f"'{name}' must be text. Give '' for a missing value.")
        return tf.constant(values.astype(object), tf.string)
    dtype = wanted.dtype.as_numpy_dtype
    if wanted.dtype.is_integer and (values.dtype.kind == "f" or not np.array_equal(values, values.astype(dtype))):
        raise UsageError(f"'{name}' must be raw {wanted.dtype.name} values, such as pixels from 0 to 255, not scaled.")
    return tf.constant(values.astype(dtype))


@dataclasses.dataclass(frozen=True)
class Ensemble(Trained):
    """Predicts with several models of one task, and has the attributes of the first."""

    _members: tuple[Trained, ...] = ()

    @property
    def members(self) -> Sequence[Trained]:
        return self._members

    @classmethod
    def of(cls, members: Sequence[Trained]) -> "Ensemble":
        """Raises `UsageError` unless the members have the same classes in the same order."""
        if unlike := [member for member in members if member.class_names != members[0].class_names]:
            raise UsageError(
                f"{unlike[0].run_dir} has other classes than {members[0].run_dir}, or has them in another order, so "
                "their predictions have no mean. Train both on the same data."
            )
        first = {field.name: getattr(members[0], field.name) for field in dataclasses.fields(Trained)}
        return cls(**first, _members=tuple(members))

    def predict(self, **inputs: npt.ArrayLike) -> dict[str, np.ndarray]:
        return self.combine([member.predict(**inputs) for member in self.members])
