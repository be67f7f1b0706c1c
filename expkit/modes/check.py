"""`--mode=check`: a short real run in a temporary directory, which finds errors before a job waits in a queue."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from expkit import data
from expkit.config.spec import Spec
from expkit.errors import RunError
from expkit.modes import allocation, contact_sheet, gpu_check
from expkit.runs.directory import RunDirectory
from expkit.runs.options import Options
from expkit.runs.results import Result
from expkit.runtime import batch_norm, console, replica
from expkit.session.builder import BuiltModel
from expkit.session.datasets import DataSets
from expkit.session.devices import Devices
from expkit.session.provenance import Provenance
from expkit.training import checks
from expkit.training.loop import Loop
from expkit.training.stepper import USE_RANDOM
from expkit.training.trainer import Trainer

log = logging.getLogger(__name__)

_STEPS = 4


def check(spec: Spec) -> Result:
    """Builds, trains a few steps, evaluates a batch, exports, and compares an interrupted run with that one.

    It then says how the experiment would run on GPUs.
    """
    allocation.check(spec)
    with tempfile.TemporaryDirectory(prefix="expkit-check-") as scratch:
        straight = _train(spec, Path(scratch, "uninterrupted"), _STEPS)
        session = straight.session
        log.info("%s", _describe(session.built, session.datasets))
        if overview := session.datasets.overview():
            log.info("Data:%s", overview)
        contact_sheet.write(straight)
        log.info("Trained %d step(s): %s", straight.step, console.inline(straight.state["logs"]))

        trained = _values(straight)
        if scores := straight.evaluator.sample().scores:
            log.info("Evaluated one batch: %s", console.inline(console.headline(scores)))
        if altered := _differing(trained, _values(straight)):
            raise RunError(
                f"{type(session.task).__name__}.evaluate changes the model ({altered}), so training would depend on "
                "when it is evaluated. Call the model with training=False."
            )

        straight.writer.exporter.write(Path(scratch, "export"), straight.step)
        signature = tf.saved_model.load(Path(scratch, "export")).signatures["serving_default"]
        inputs, outputs = signature.structured_input_signature[1], signature.structured_outputs
        log.info("Exported and loaded again: %s -> %s", _shapes(inputs), _shapes(outputs))

        pause = straight.step // 2
        _warn_of_constant_statistics(_train(spec, Path(scratch, "interrupted"), pause), straight)
        resumed = _train(spec, Path(scratch, "interrupted"), straight.step)
        differences = [_differing(trained, _values(resumed)), "the logs" if straight.state != resumed.state else ""]
        listed = "; ".join(filter(None, differences))
        if listed or checks.stateful_random_ops(straight.stepper.traced):
            raise RunError(
                "An interrupted run of this experiment would not equal an uninterrupted one. "
                + _cause(straight, resumed, pause)
                + (f"\nAfter a resume at step {pause} these differ: {listed}." if listed else "")
            )
        log.info("A run interrupted at step %d equals the uninterrupted one at step %d.", pause, straight.step)
    if not session.built.experiment.eager:
        gpu_check.report(session.provenance, session.built)
    log.info("Check passed.")
    return {"global_step": straight.step, **straight.state["logs"], **scores}


def _train(spec: Spec, folder: Path, last_step: int) -> Loop:
    run = RunDirectory(folder)
    with run.locked(), console.muted():
        provenance = Provenance.of(spec)
        trainer = Trainer(provenance, Devices.configure(provenance.experiment), run, Options(), rehearsal=True)
        loop = trainer.prepare(will_evaluate=True)
        trainer.train(loop, min(last_step, loop.session.built.budget.total_steps))
    return loop


def _warn_of_constant_statistics(earlier: Loop, later: Loop) -> None:
    first, last = (
        [layer.moving_variance.numpy() for layer in batch_norm.layers(loop.session.model) if layer.trainable]
        for loop in (earlier, later)
    )
    if first and earlier.step < later.step and all(map(np.array_equal, first, last)):
        log.warning(
            "Batch normalisation never updates its averages. Does %s.loss call the model with training=True?",
            type(later.session.task).__name__,
        )


def _describe(built: BuiltModel, datasets: DataSets) -> str:
    sets = {"train": datasets.training, **datasets.evaluation}
    rows = {
        f"data '{name}'": f"{source.info.examples:,} examples; {_shapes(source.info.features)}"
        + (
            f"; {len(source.info.class_names)} classes"
            if source.info.class_names and "target" not in source.info.facts
            else ""
        )
        for name, source in sets.items()
    }
    budget, model = built.budget, built.model
    trainable, fixed = (
        sum(int(np.prod(weight.shape)) for weight in weights)
        for weights in (model.trainable_weights, model.non_trainable_weights)
    )
    rows["parameters"] = f"{trainable:,} trainable, {fixed:,} not"
    epochs = budget.total_steps * budget.batch_size / built.data.examples
    rows["budget"] = f"{budget.total_steps:,} steps of {budget.batch_size} examples, {epochs:,.1f} passes over the data"
    rows["devices"] = ", ".join(built.devices.names)
    return console.columns(rows)


def _shapes(specs: dict[str, tf.TensorSpec]) -> str:
    return ", ".join(f"{name} {spec.dtype.name}{spec.shape.as_list()}" for name, spec in sorted(specs.items()))


def _values(loop: Loop) -> list[tuple[str, bytes]]:
    variables = [variable for group in loop.variables.values() for variable in group]
    return [
        (variable.path, variable.numpy().tobytes()) for variable in variables if not replica.is_seed_state(variable)
    ]


def _differing(first: list[tuple[str, bytes]], second: list[tuple[str, bytes]]) -> str:
    names = [name for (name, one), (_, other) in zip(first, second, strict=True) if one != other]
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _cause(straight: Loop, resumed: Loop, pause: int) -> str:
    experiment = straight.session.built.experiment
    if ops := checks.stateful_random_ops(straight.stepper.traced):
        return f"{experiment.task!r} uses the stateful random op {', '.join(ops)} (tf.random). {USE_RANDOM}"
    context = tf.distribute.InputContext()
    with data.reading(straight.session.datasets.training, resumed.session.datasets.training):
        reached = next(iter(straight.session.datasets.training_batches(0, context).skip(pause)))
        restarted = next(iter(resumed.session.datasets.training_batches(pause, context)))
    if features := [name for name in reached if not np.array_equal(reached[name], restarted[name])]:
        return (
            f"{experiment.train_data!r}, or the task's `prepare`, gives another '{features[0]}' for the same step: it "
            "draws random numbers of its own or keeps state between examples."
        )
    if checks.calls_python(straight.stepper.traced):
        return f"{experiment.task!r} calls Python in its step, and state kept there is not in the checkpoint."
    if straight.actions:
        return f"An action ({', '.join(straight.actions)}) may keep state outside `self.state`."
    if not experiment.deterministic_ops:
        return "Experiment.deterministic_ops is off."
    return f"{experiment.task!r} or {experiment.optimizer!r} depends on Python state, such as the time or a counter."
