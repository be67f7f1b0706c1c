"""Applies a trained model to files."""

from pathlib import Path

from expkit.data.images.image_folder import LABEL_TABLES
from expkit.errors import RunError, UsageError
from expkit.export.prediction.inputs import open_inputs
from expkit.export.prediction.outputs import WRITERS
from expkit.export.trained import Trained
from expkit.runs import atomic
from expkit.runtime import console, signals

__all__ = ["check_paths", "predict"]


def predict(trained: Trained, input: Path, output: Path, batch_size: int) -> int:
    """Writes a row for each example in `input` to `output`, atomically, and returns their count.

    Args:
        input: An image, a folder of images, a table of their paths, or raw arrays in an .npz or .npy file.
        output: A .csv or .npz file, which is replaced if it exists.
    """
    check_paths(input, output)
    inputs = open_inputs(trained, input)
    try:
        with (
            atomic.staged(output) as draft,
            WRITERS[output.suffix.lower()](draft, inputs.paths, trained.class_names) as write,
            console.progress("Predicting", 0, inputs.count) as update,
        ):
            for start in range(0, inputs.count, batch_size):
                signals.check()
                rows = range(start, min(start + batch_size, inputs.count))
                write(rows, inputs.predict(rows))
                update(completed=rows.stop)
    except OSError as error:
        raise RunError(f"{output} could not be written: {error.strerror or error}.") from None
    return inputs.count


def check_paths(input: Path, output: Path) -> None:
    """Checks the two paths, which is possible before a model is loaded."""
    if output.suffix.lower() not in WRITERS:
        raise UsageError(f"--output must end in {' or '.join(WRITERS)}, and {output} does not.")
    if output.is_dir():
        raise UsageError(f"--output must be a file, and {output} is a folder.")
    if not input.exists():
        raise UsageError(f"--input: {input} does not exist.")
    if output.exists() and output.samefile(input):
        raise UsageError(f"--output would replace the input, {input}. Choose another name.")
    if output.name in LABEL_TABLES and output.parent.resolve() in (input.resolve(), *input.resolve().parents):
        raise UsageError(f"--output: {output} would be read as the true labels of its folder. Choose another name.")
