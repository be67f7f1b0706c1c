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
from expkit.runs.results import Result
from expkit.runtime import batch_norm, console, replica
from expkit.session import graph_checks
from expkit.session.session import Session
from expkit.training.loop import Loop
from expkit.training.trainer import Trainer

log = logging.getLogger(__name__)

_STEPS = 4


def check(spec: Spec) -> Result:
    """Builds, trains a few steps, evaluates a batch, exports, and compares an interrupted run with that one.

    It then says how the experiment would run on GPUs.
    """
    allocation.check(spec)
    with tempfile.TemporaryDirectory(prefix="expkit-check-") as scratch:
        whole = _train(spec, Path(scratch, "whole"), _STEPS)
        session = whole.session
        log.info("%s", _describe(session))
        if overview := session.overview():
            log.info("Data:%s", overview)
        contact_sheet.write(whole)
        log.info("Trained %d step(s): %s", whole.step, console.inline(whole.state["logs"]))

        trained = _values(whole)
        if scores := whole.evaluator.sample():
            log.info("Evaluated one batch: %s", console.inline(scores))
        if altered := _differing(trained, _values(whole)):
            raise RunError(
                f"{type(session.task).__name__}.evaluate changes the model ({altered}), so training would depend on "
                "when it is evaluated. Call the model with training=False."
            )

        session.exporter.write(Path(scratch, "export"), whole.step)
        signature = tf.saved_model.load(Path(scratch, "export")).signatures["serving_default"]
        inputs, outputs = signature.structured_input_signature[1], signature.structured_outputs
        log.info("Exported and loaded again: %s -> %s", _shapes(inputs), _shapes(outputs))

        pause = whole.step // 2
        _warn_of_constant_statistics(_train(spec, Path(scratch, "interrupted"), pause), whole)
        resumed = _train(spec, Path(scratch, "interrupted"), whole.step)
        differences = [_differing(trained, _values(resumed)), "the logs" if whole.state != resumed.state else ""]
        listed = "; ".join(filter(None, differences))
        if listed or graph_checks.stateful_random_ops(whole.stepper.traced):
            raise RunError(
                "An interrupted run of this experiment would not equal an uninterrupted one. "
                + _cause(whole, resumed, pause)
                + (f"\nAfter a resume at step {pause} these differ: {listed}." if listed else "")
            )
        log.info("A run interrupted at step %d equals the uninterrupted one at step %d.", pause, whole.step)
    if not session.experiment.eager:
        gpu_check.report(session)
    log.info("Check passed.")
    return {"global_step": whole.step, **whole.state["logs"], **scores}


def _train(spec: Spec, folder: Path, last_step: int) -> Loop:
    run = RunDirectory(folder)
    with run.training(), console.muted():
        trainer = Trainer(Session(spec), run, rehearsal=True)
        loop = trainer.prepare(will_evaluate=True)
        trainer.train(loop, min(last_step, trainer.session.budget.total_steps))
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


def _describe(session: Session) -> str:
    sets = {"train": session.train_source, **session.eval_sources}
    rows = {
        f"data '{name}'": f"{source.info.examples:,} examples; {_shapes(source.info.features)}"
        + (
            f"; {len(source.info.class_names)} classes"
            if source.info.class_names and "target" not in source.info.facts
            else ""
        )
        for name, source in sets.items()
    }
    budget, model = session.budget, session.model
    trainable, fixed = (
        sum(int(np.prod(weight.shape)) for weight in weights)
        for weights in (model.trainable_weights, model.non_trainable_weights)
    )
    rows["parameters"] = f"{trainable:,} trainable, {fixed:,} not"
    epochs = budget.total_steps * budget.batch_size / session.data.examples
    rows["budget"] = f"{budget.total_steps:,} steps of {budget.batch_size} examples, {epochs:,.1f} passes over the data"
    rows["devices"] = ", ".join(session.devices)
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


def _cause(whole: Loop, resumed: Loop, pause: int) -> str:
    experiment = whole.session.experiment
    if ops := graph_checks.stateful_random_ops(whole.stepper.traced):
        return (
            f"{experiment.task!r} uses the stateful random op {', '.join(ops)} (tf.random). {graph_checks.USE_RANDOM}"
        )
    context = tf.distribute.InputContext()
    with data.reading(whole.session.train_source, resumed.session.train_source):
        reached = next(iter(whole.stepper.batches(0, context).skip(pause)))
        restarted = next(iter(resumed.stepper.batches(pause, context)))
    if features := [name for name in reached if not np.array_equal(reached[name], restarted[name])]:
        return (
            f"{experiment.train_data!r}, or the task's `prepare`, gives another '{features[0]}' for the same step: it "
            "draws random numbers of its own or keeps state between examples."
        )
    if graph_checks.calls_python(whole.stepper.traced):
        return f"{experiment.task!r} calls Python in its step, and state kept there is not in the checkpoint."
    if whole.actions:
        return f"An action ({', '.join(whole.actions)}) may keep state outside `self.state`."
    if not experiment.deterministic_ops:
        return "Experiment.deterministic_ops is off."
    return f"{experiment.task!r} or {experiment.optimizer!r} depends on Python state, such as the time or a counter."
