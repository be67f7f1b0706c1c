"""The contents of one checkpoint: every variable by index, and a manifest that says what each is.

Keras's own tracking is not used: it misses layers held in lists and dicts, and still reports a complete restore.
"""

import collections
import contextlib
import contextvars
import dataclasses
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from expkit.build_facts import Memory
from expkit.data import DataInfo
from expkit.errors import RunError, UsageError
from expkit.runs import migration, record
from expkit.runs.checkpoints import MANIFEST, checksum
from expkit.runs.directory import RunDirectory
from expkit.runs.origin import Training, of_data
from expkit.runtime import process_state, startup
from expkit.storage import atomic

Variables = Mapping[str, Sequence[keras.Variable]]

AVERAGE = "average"
WEIGHTS = ("model", AVERAGE)
_PREFIX = "variables"
_parents: contextvars.ContextVar[list["Checkpoint"]] = contextvars.ContextVar("parents")


class Damaged(RunError):
    """A checkpoint's files are missing, cut short or altered."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The state of a run at one step, in memory.

    Attributes:
        data: Describes the training set.
        state: What the loop and its actions remember, as JSON values.
        tensors: For each group of variables, such as `model`, their paths and values in order.
        memory: What the task has asked to be `remembered`.
        origin: What produced the weights, as `origin.Training` describes.
        seen: The name of the file in the run's seen/ that lists the examples which the weights have seen.
        folder: Where it was read from.
    """

    step: int
    data: DataInfo
    state: dict[str, Any]
    tensors: dict[str, list[tuple[str, Any]]]
    memory: Memory
    origin: dict[str, Any] | None = None
    seen: str | None = None
    folder: Path | None = None

    @classmethod
    def capture(
        cls, step: int, data: DataInfo, state: dict[str, Any], variables: Variables, memory: Memory | None = None
    ) -> "Checkpoint":
        """Takes the values as they are now. This copies nothing: TensorFlow copies a buffer before changing it."""
        tensors = {name: [(v.path, v.value.read_value()) for v in group] for name, group in variables.items()}
        return cls(step, data, state, tensors, memory or {})

    def write(self, folder: Path) -> None:
        """Writes a TensorFlow checkpoint, which gets the name `folder` only once it is complete."""
        keys, values = [], []
        entries: dict[str, list[dict[str, Any]]] = {group: [] for group in self.tensors}
        for group, tensors in self.tensors.items():
            for index, (name, tensor) in enumerate(tensors):
                array = np.asarray(tensor)
                if array.dtype.kind == "f" and not np.isfinite(array).all():
                    raise RunError(f"{name} is not finite at step {self.step}, so that step was not saved.")
                keys.append(f"{group}/{index}")
                values.append(tensor)
                entries[group].append({"name": name, "shape": array.shape, "dtype": array.dtype.name})
        manifest = {
            "format_version": record.FORMAT_VERSION,
            "step": self.step,
            "data": data_to_json(self.data),
            "state": self.state,
            "memory": self.memory,
            "origin": self.origin,
            "seen": self.seen,
            "variables": entries,
        }
        with atomic.staged(folder) as draft, tf.device("CPU"):
            draft.mkdir()
            try:
                tf.raw_ops.SaveV2(
                    prefix=str(draft / _PREFIX), tensor_names=keys, shape_and_slices=[""] * len(keys), tensors=values
                )
            except tf.errors.OpError as error:
                raise RunError(f"{folder} could not be written: {_reason(error)}") from None
            # This lets tf.train.latest_checkpoint and load_checkpoint take the folder.
            (draft / "checkpoint").write_text(f'model_checkpoint_path: "{_PREFIX}"\n')
            (draft / MANIFEST).write_text(json.dumps({**manifest, "sha256": checksum(manifest)}))

    @classmethod
    def read(cls, folder: Path, groups: Sequence[str] | None = None) -> "Checkpoint":
        """Reads all groups, or those named, and verifies their checksums. Raises Damaged."""
        startup.load()  # This may be the first op, which would print what TensorFlow says of absent GPUs.
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            record.check_format(manifest["format_version"], str(folder))
            if manifest.pop("sha256") != checksum(manifest):
                raise ValueError(f"{MANIFEST} does not match its checksum")
            manifest = migration.manifest(manifest)
            tensors = {
                group: _read_group(folder, group, entries)
                for group, entries in manifest["variables"].items()
                if groups is None or group in groups
            }
        except tf.errors.PermissionDeniedError as error:
            raise RunError(f"{folder} could not be read: {_reason(error)}") from None
        except (FileNotFoundError, ValueError, KeyError, TypeError, tf.errors.OpError) as error:
            raise Damaged(f"The checkpoint {folder} is damaged: {_reason(error)}") from None
        data = data_from_json(manifest["data"])
        return cls(
            manifest["step"],
            data,
            manifest["state"],
            tensors,
            manifest["memory"],
            manifest["origin"],
            manifest["seen"],
            folder.absolute(),
        )

    def without_tensors(self) -> "Checkpoint":
        return dataclasses.replace(self, tensors={})

    def seen_file(self) -> Path | None:
        """Returns the file that `seen` names, unless it is lost. The checkpoint may be the best one, or set aside."""
        files = (
            (RunDirectory(above).seen / self.seen for above in self.folder.parents) if self.seen and self.folder else ()
        )
        return next((file for file in files if file.is_file()), None)

    def training(self, run_record: record.Record) -> Training:
        """Returns what produced these weights, given the record of their run."""
        training = run_record.training_of(self.step, self.origin)
        seen = of_data(None, self.data.examples, self.data.fingerprint)
        return dataclasses.replace(training, inputs=training.inputs | seen)

    def restore_weights(self, model: keras.Model, averaged: bool) -> None:
        """Restores the model alone: to its moving average, if that is wanted and the checkpoint has one."""
        self.restore({AVERAGE if averaged and AVERAGE in self.tensors else "model": model.variables})

    def restore(self, variables: Variables) -> None:
        """Assigns every one of `variables`, or none if they differ from those saved in name, shape or dtype."""
        pairs, problems = [], []
        for group, wanted in variables.items():
            saved = _numbered(self.tensors.get(group, []))
            for (name, repeat), variable in _numbered([(variable.path, variable) for variable in wanted]).items():
                value = saved.pop((name, repeat), None)
                if value is None:
                    problems.append(f"{name} {_form(variable)} is not in the checkpoint")
                elif _form(value) != _form(variable):
                    problems.append(f"{name} is {_form(variable)}, but was saved as {_form(value)}")
                pairs.append((variable, value))
            problems += [f"{name} {_form(value)} is only in the checkpoint" for (name, _), value in saved.items()]
            if problems:
                more = [f"and {len(problems) - 20} more"] if len(problems) > 20 else []
                heading = f"The {group} does not fit the checkpoint of step {self.step}, so nothing was restored:"
                raise UsageError("\n  ".join([heading, *problems[:20], *more]))
        for variable, value in pairs:
            variable.assign(value)


def collecting_parents() -> contextlib.AbstractContextManager[list[Checkpoint]]:
    """Yields a list of the other runs that the block loads. It spans code whose results go into the weights."""
    return process_state.holding(_parents, [])


def note_parent(checkpoint: Checkpoint) -> None:
    """Records that another run's weights were loaded. Outside `collecting_parents`, as in a metric, it does nothing."""
    _parents.get([]).append(checkpoint.without_tensors())


def _read_group(folder: Path, group: str, entries: list[dict[str, Any]]) -> list[tuple[str, tf.Tensor]]:
    if not entries:
        return []
    # Through a link, since TensorFlow reads the prefix as a pattern and would not find a folder such as "lr[0.1]".
    with tempfile.TemporaryDirectory() as scratch, tf.device("CPU"):
        (link := Path(scratch, folder.name)).symlink_to(folder.absolute())
        values = tf.raw_ops.RestoreV2(
            prefix=str(link / _PREFIX),
            tensor_names=[f"{group}/{index}" for index in range(len(entries))],
            shape_and_slices=[""] * len(entries),
            dtypes=[tf.as_dtype(entry["dtype"]) for entry in entries],
        )
    return [(entry["name"], value) for entry, value in zip(entries, values, strict=True)]


def _numbered(items: Sequence[tuple[str, Any]]) -> dict[tuple[str, int], Any]:
    """Numbers variables that have the same path, as those of two submodels can, in their order."""
    counts: collections.Counter[str] = collections.Counter()
    numbered = {}
    for name, item in items:
        numbered[name, counts[name]] = item
        counts[name] += 1
    return numbered


def _form(value: Any) -> str:
    return f"{tf.as_dtype(value.dtype).name}{list(value.shape)}"


def _reason(error: Exception) -> str:
    return error.message.rpartition("}} ")[2] if isinstance(error, tf.errors.OpError) else str(error)


def data_to_json(data: DataInfo) -> dict[str, Any]:
    features = {name: {"shape": spec.shape.as_list(), "dtype": spec.dtype.name} for name, spec in data.features.items()}
    return {**vars(data), "features": features}


def data_from_json(stored: dict[str, Any]) -> DataInfo:
    features = {name: tf.TensorSpec(spec["shape"], spec["dtype"]) for name, spec in stored["features"].items()}
    return DataInfo(**{**stored, "features": features, "class_names": tuple(stored["class_names"])})
