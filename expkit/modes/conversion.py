"""`--format`: converts an export, and runs the result in its own runtime before anyone can use it."""

import contextlib
import logging
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from expkit.errors import ExpkitError, RunError, UsageError
from expkit.evaluation import export_evaluator
from expkit.export.formats import isolated
from expkit.export.formats.format import Format, Unconvertible, differences
from expkit.export.formats.isolated import Arrays, Runner
from expkit.export.writer import ModelWriter
from expkit.runtime import console, native_log
from expkit.session.builder import BuiltModel
from expkit.session.session import Session
from expkit.storage import atomic
from expkit.task import Task

log = logging.getLogger(__name__)

_COMPARED, _CALIBRATED = 16, 200
# A resized image is rounded to 8 bits, so a last-bit difference between runtimes can move a pixel by a level, and that
# can turn a near tie between classes.
_TOLERANCE, _DISCRETE_TOLERANCE = 2e-3, 0.1


class Conversion(NamedTuple):
    content: bytes
    description: dict[str, Any]


def convert(writer: ModelWriter, step: int, target: Format) -> Conversion:
    """Raises `RunError` if the model cannot be converted, or if an unquantised result computes something else.

    No format can hold a gradient step, so a model that adapts to its inputs is converted without that, and scored.
    """
    session, exporter = writer.session, writer.exporter.without_adaptation()
    loses_adaptation = exporter is not writer.exporter
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        exporter.write(folder := Path(scratch, "saved_model"), step)
        original, file = exporter.serve, Path(scratch, "model").with_suffix(target.suffix)
        inputs, origin = _inputs(session, original, target.is_quantised)
        with _explained(target):
            file.write_bytes(content := target.convert(folder, inputs, session.model.name))
            converted = stack.enter_context(isolated.runner(file))
            found = _compare(original, converted, inputs[:_COMPARED], target)
        shown = console.columns({name: f"{difference:.2g}" for name, difference in found.items()})
        log.info("The %s model has %s bytes.", target.title, f"{len(content):,}")
        log.info("On %s, its outputs differ from the checkpoint's by:\n%s", origin, shown)
        if loses_adaptation:
            log.warning(
                "%s cannot hold the gradient step with which this model adapts to each input. It gets the unadapted "
                "model, which may score far lower than the SavedModel.",
                target.title,
            )
        notes: dict[str, Any] = {"without_adaptation": True} if loses_adaptation else {}
        if target.is_quantised:
            notes["scores"] = _scores(session, exporter.task, {"float32": original, "int8": converted})
        elif loses_adaptation:
            notes["scores"] = _scores(session, exporter.task, {"float32": converted})
    description = {"step": step, "class_names": session.built.data.class_names, "digest": writer.exporter.digest()}
    return Conversion(content, description | {"differences": found} | notes)


def _compare(original: Runner, converted: Runner, inputs: list[Arrays], target: Format) -> dict[str, float]:
    # One batch of several, in case the converter has fixed its size.
    alike = [one for one in inputs if all(one[name].shape == inputs[0][name].shape for name in one)]
    inputs = [*inputs, {name: np.concatenate([one[name] for one in (alike * 3)[:3]]) for name in inputs[0]}]
    expected = [original(**batch) for batch in inputs]
    found = differences(expected, [converted(**batch) for batch in inputs])
    for name, difference in found.items() if not target.is_quantised else ():
        if not difference <= (_TOLERANCE if expected[0][name].dtype.kind == "f" else _DISCRETE_TOLERANCE):
            raise Unconvertible(f"its output '{name}' differs from the checkpoint's by {difference:.2%}")
    return found


@contextlib.contextmanager
def _explained(target: Format) -> Iterator[None]:
    """Converters print much, and raise errors of every type."""
    try:
        with native_log.held(log.debug), warnings.catch_warnings(action="ignore"):
            yield
    except ExpkitError:
        raise
    except Exception as error:
        reason = str(error).strip()[:600].rstrip(".") or type(error).__name__
        raise RunError(f"The model cannot be exported to {target.title}, and nothing was written: {reason}.") from None


def _inputs(session: Session, original: Runner, calibrates: bool) -> tuple[list[Arrays], str]:
    """Returns inputs, each a batch of one, and where they are from."""
    try:
        source = session.datasets.training
    except UsageError as error:
        if calibrates:
            raise UsageError(f"int8 is calibrated on the training data, which cannot be read: {error}") from None
        return [_noise(session.built, np.random.default_rng(seed)) for seed in range(_COMPARED)], "random inputs"
    count = _CALIBRATED if calibrates else _COMPARED
    return export_evaluator.inputs(session.built, source, count, original), "training examples"


def _noise(built: BuiltModel, rng: np.random.Generator) -> Arrays:
    arrays = {}
    for name, spec in built.task.serving_inputs(built.data).items():
        known = built.data.features[name].shape if name in built.data.features else None
        shape = spec.shape.merge_with([1, *known]) if known and spec.shape[1:].is_compatible_with(known) else spec.shape
        sides = [shape[0] or 1, *(side or 64 for side in shape[1:])]
        values = rng.random(sides) * (256 if spec.dtype == tf.uint8 else 1)
        arrays[name] = (
            np.full(sides, b"", object) if spec.dtype == tf.string else values.astype(spec.dtype.as_numpy_dtype)
        )
    return arrays


def _scores(session: Session, task: Task, runners: dict[str, Runner]) -> dict[str, dict[str, float | None]]:
    """Prints and returns the scores of each runner, by its title."""
    try:
        _ = session.datasets.evaluation
    except UsageError as error:  # An export needs no data.
        log.warning("The converted model has no score, since the evaluation data cannot be read: %s", error)
        return {}
    sides = {
        title: export_evaluator.scores(session.built, session.datasets, task, runner, title)
        for title, runner in runners.items()
    }
    if not sides["float32"]:
        log.warning(
            "The converted model has no score: that needs Experiment.eval_data and the task's `evaluate_served`."
        )
        return {}
    rows = {
        name: "".join(f"{console.number(side[name]):>10}" for side in sides.values())
        for name in console.headline(sides["float32"])
    }
    console.show("\nScores of the exports\n" + console.columns({"": "".join(f"{name:>10}" for name in sides), **rows}))
    return {name: atomic.json_numbers(side) for name, side in sides.items()}
