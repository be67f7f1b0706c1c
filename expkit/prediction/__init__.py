"""Applies a trained model to files."""

import ast
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from expkit.config.settings import Settings
from expkit.data.images.image_folder import LABEL_TABLES
from expkit.errors import RunError, UsageError
from expkit.prediction.inputs import Predictor, open_inputs
from expkit.prediction.outputs import WRITERS
from expkit.runtime import console, signals
from expkit.storage import outputs as own_files

__all__ = ["Prediction", "check_paths", "is_table_setting", "predict"]

_TABLE_READERS = ("dataset.table", "dataset.image_folder", "dataset.nifti")
# The attribute of `Reading` that each parameter sets.
_TABLE_SETTINGS = {name: name for name in ("encoding", "sheet", "missing", "decimal", "day_first")} | {
    "columns": "header"
}


@dataclasses.dataclass(frozen=True)
class Prediction:
    """What `--mode=predict` asks of `Task.predict_files`.

    Attributes:
        trained: The model, an `expkit.Trained`. For a cross-validation, its `predict` combines those of all folds.
        input: The existing file or folder to read.
        output: The file or folder to write.
        batch_size: How many examples to give the model at once.
        table_settings: How to read `input` if it is a table, where the command's config says so, such as `encoding`.
    """

    trained: Predictor
    input: Path
    output: Path
    batch_size: int
    table_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def members(self) -> Sequence[Predictor]:
        """The models of all folds, or the one model."""
        return self.trained.members

    @property
    def wants_rows(self) -> bool:
        """Whether `output` names a file that `write_rows` can write."""
        return self.output.suffix.lower() in WRITERS

    def describe(self) -> str:
        """Names the model in a few words, for the header of a file."""
        return self.trained.describe()

    def write_rows(
        self, outputs: Iterable[Mapping[str, np.ndarray]] | None = None, names: Sequence[str] | None = None
    ) -> int:
        """Writes a row for each example to a .csv or .npz file, atomically, and returns their count.

        Args:
            outputs: The model's outputs, a batch at a time. None predicts an image, a folder of images, a table, or the
                raw arrays in an .npz or .npy file.
            names: The name of each example in `outputs`. Without them, rows are numbered.
        """
        self._check_table()
        total, kept = len(names or ()), None
        if outputs is None:
            inputs = open_inputs(self.trained, self.input, self.table_settings)
            total, names, kept, size = inputs.count, inputs.paths, inputs.kept, self.batch_size
            outputs = (inputs.predict(range(at, min(at + size, total))) for at in range(0, total, size))
        rows = range(0)
        with (
            self.staged(self.output) as draft,
            WRITERS[self.output.suffix.lower()](draft, names, self.trained.data.class_names, kept) as write,
            self.progress("Predicting", total) as update,
        ):
            signals.check()
            for batch in outputs:
                rows = range(rows.stop, rows.stop + len(next(iter(batch.values()))))
                write(rows, dict(batch))
                update(completed=rows.stop)
                signals.check()
        return rows.stop

    def outputs_for(self, examples: Iterable[Mapping[str, np.ndarray]]) -> Iterable[dict[str, np.ndarray]]:
        """Yields the model's outputs a batch at a time, for examples that are its raw inputs without a batch axis."""
        remaining = iter(examples)
        while batch := list(itertools.islice(remaining, self.batch_size)):
            yield self.trained.predict(**{name: np.stack([own[name] for own in batch]) for name in batch[0]})

    @staticmethod
    def staged(file: Path) -> contextlib.AbstractContextManager[Path]:
        """Yields a hidden path to write to, which becomes `file` only if the block succeeds. See `check_free`."""
        return own_files.staged(file)

    @staticmethod
    def check_free(*files: Path) -> None:
        """Raises `UsageError` if one of these exists and is not an earlier prediction. Call it before writing any."""
        for file in files:
            own_files.require_replaceable(file)

    @staticmethod
    def progress(label: str, total: int) -> contextlib.AbstractContextManager[Callable[..., None]]:
        """Yields `update(advance=count)` for a progress bar, which shows only on a terminal."""
        return console.progress(label, 0, total, shown=bool(total))

    def _check_table(self) -> None:
        input, output = self.input, self.output
        if not self.wants_rows:
            raise UsageError(f"--output must end in {' or '.join(WRITERS)}, and {output} does not.")
        if output.is_dir():
            raise UsageError(f"--output must be a file, and {output} is a folder.")
        if output.name in LABEL_TABLES and output.parent.resolve() in (input.resolve(), *input.resolve().parents):
            raise UsageError(f"--output: {output} would be read as the true labels of its folder. Choose another name.")


def predict(trained: Predictor, input: Path, output: Path, batch_size: int, config: Settings | None = None) -> int:
    """Has the task write its predictions for `input` to `output`, and returns the number of examples.

    Args:
        config: The command's settings. A data set's table settings, such as `encoding`, also apply to `input`.
    """
    check_paths(input, output)
    try:
        examples = trained.task.predict_files(
            Prediction(trained, input, output, batch_size, _table_settings(config or {}))
        )
    except OSError as error:
        raise RunError(f"{output} could not be written: {error.strerror or error}.") from None
    if output.is_file():  # A task may have written it without `Prediction.staged`.
        own_files.note_written(output)
    return examples


def is_table_setting(key: str) -> bool:
    """Whether a setting says how a table is written, as `dataset.table.encoding` does, with or without a scope."""
    component, _, name = key.rpartition("/")[2].rpartition(".")
    return component in _TABLE_READERS and name in _TABLE_SETTINGS


def _table_settings(config: Settings) -> dict[str, Any]:
    found = {}
    for key in sorted(config, key=len, reverse=True):  # A key without a scope comes last, and wins.
        if is_table_setting(key) and not config[key]["default"]:
            found[_TABLE_SETTINGS[key.rpartition(".")[2]]] = ast.literal_eval(config[key]["value"])
    return found


def check_paths(input: Path, output: Path) -> None:
    """Checks `--input` and `--output` as far as that is possible before a model is loaded."""
    if not input.exists():
        raise UsageError(f"--input: {input} does not exist.")
    if output.exists() and output.samefile(input):
        raise UsageError(f"--output would replace the input, {input}. Choose another name.")
    if not output.is_dir():
        own_files.require_replaceable(output)
