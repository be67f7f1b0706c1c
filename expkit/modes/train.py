"""`--mode=train` and `--mode=train_then_eval`."""

import logging
from fractions import Fraction
from typing import Any

from expkit.actions import during_command
from expkit.config import settings
from expkit.config.spec import Spec
from expkit.data import splits
from expkit.errors import UsageError
from expkit.evaluation.scorer import NothingToEvaluate, Scorer
from expkit.export.writer import ModelWriter
from expkit.runs import checkpoints, origin, sweep
from expkit.runs.directory import RunDirectory
from expkit.runs.options import Options
from expkit.runs.provenance import edits
from expkit.runs.record import Record
from expkit.runs.results import Outcome, Result, Results
from expkit.runtime import console, internals
from expkit.session.checkpoint import WEIGHTS, Checkpoint
from expkit.session.devices import Devices
from expkit.session.provenance import Provenance
from expkit.session.session import Session
from expkit.statistics import fitting
from expkit.storage import atomic
from expkit.training.loop import Loop
from expkit.training.reporter import Silent
from expkit.training.trainer import Trainer

log = logging.getLogger(__name__)

# What the chief tells the other workers in place of the step to resume from.
_FRESH, _FINISHED = -1, -2


def train(options: Options, spec: Spec, run: RunDirectory) -> Result:
    """Trains to the last step and exports; `train_then_eval` then evaluates that step. Only the chief has a result."""
    if options.reuses_graphs:
        internals.keep_kernels_when_seeding()
    provenance = Provenance.of(spec)
    evaluates = options.mode == "train_then_eval" or bool(provenance.experiment.fitting)  # A result holds the fit.
    devices = Devices.configure(provenance.experiment, trains=True)
    with devices.workers.together():
        if not devices.workers.same(int(settings.digest(spec.settings), 16)):
            raise UsageError("The workers were started with different training settings.")
        if not devices.workers.is_chief:
            with console.muted():
                _follow(provenance, devices, run, evaluates, options.share)
            return {}
        with run.locked():
            trainer = Trainer(provenance, devices, run, options)
            with during_command(spec, run):
                return _lead(trainer, evaluates)


def _lead(trainer: Trainer, evaluates: bool) -> Result:
    run, spec, devices = trainer.run, trainer.provenance.spec, trainer.devices
    devices.workers.from_chief(_FINISHED if trainer.is_finished() else trainer.step or _FRESH)
    if trainer.is_finished():
        log.info("This run is complete at step %d, so there is nothing to train.", trainer.step)
        changed = {change.key for change in settings.changes(trainer.record.settings, spec.settings)}
        trainer.update_finished_run()
        edits(run, spec)
        if trainer.exports and not trainer.provenance.experiment.fitting:
            # A task's evaluation settings, such as MT3's adapt_rate, can change what its export computes.
            is_outdated = bool(changed & {*spec.keys_behind(*origin.MODEL_PARAMETERS), *fitting.SETTINGS[:2]})
            _export_if_needed(run, spec, trainer.record, is_outdated)
    else:
        trainer.train(trainer.prepare(evaluates))
    result: Result = _evaluate_last_step(trainer) if evaluates else {"global_step": trainer.step}
    if not trainer.loop and trainer.exports and trainer.provenance.experiment.fitting:  # It needs the result's fit.
        _export_if_needed(run, spec, trainer.record, is_outdated=True)
    trainer.push()
    doubts = Results(run).doubts(trainer.step, trainer.record) if evaluates else []
    return Outcome(result, doubts=doubts if trainer.loop else [*doubts, *trainer.doubts])


def _follow(provenance: Provenance, devices: Devices, run: RunDirectory, evaluates: bool, share: Fraction) -> None:
    """Makes the same collective calls as `_lead`, in the same order, and writes nothing."""
    start = int(devices.workers.from_chief(0)[0])
    if start == _FINISHED:
        return
    if start != _FRESH and not checkpoints.path(run, start).exists():
        raise UsageError(f"This worker cannot see {checkpoints.path(run, start)}. All must share the run directory.")
    checkpoint = None if start == _FRESH else Checkpoint.read(checkpoints.path(run, start))
    splits.follow(Record.read(run).divided_by if checkpoint else sweep.division_for(run))
    session = Session.for_training(provenance, devices, checkpoint.memory if checkpoint else {})
    loop = Loop(session, checkpoint)
    loop.rehearse(evaluates)
    silent: Any = Silent()
    loop.train(silent, silent, loop.control(run, silent), loop.step_at(share))
    if evaluates and session.datasets.evaluation and devices.workers.from_chief(False)[0]:
        loop.evaluator.run()


def _export_if_needed(run: RunDirectory, spec: Spec, record: Record, is_outdated: bool) -> None:
    with run.lock("export"):
        atomic.recover(run.export)
        if is_outdated or not (run.saved_model / "saved_model.pb").exists():
            checkpoint = Checkpoint.read(checkpoints.path(run, record.step), WEIGHTS)
            ModelWriter.of_checkpoint(spec, checkpoint, run).exporter.write(run.saved_model, record.step)


def _evaluate_last_step(trainer: Trainer) -> Result:
    run, devices, loop = trainer.run, trainer.devices, trainer.loop
    if not loop and (stored := Results(run).current(trainer.record)):
        return stored
    # A sweep may rank by a training log, and a rung need not be a step that is logged.
    logs = loop.state["logs"] if loop and trainer.record.status == "paused" else {}
    try:
        # The other workers take no part in a finished run.
        own = devices if loop or devices.workers.count == 1 else None
        scorer = Scorer(trainer.provenance, run, own)
        with scorer.results.lock():
            scorer.printed_step = trainer.step
            stored = scorer.results.current(trainer.record)
            if loop:
                devices.workers.from_chief(not stored and not loop.evaluation)
            if stored:
                return stored
            if loop:
                is_rung = trainer.record.status == "paused"
                evaluation = loop.evaluation or loop.evaluator.run(predicts=not is_rung)
                return scorer.record(
                    loop.writer, trainer.step, evaluation._replace(scores=logs | evaluation.scores), is_rung
                )
            return scorer.score(checkpoints.path(run, trainer.step))
    except NothingToEvaluate:
        if logs:
            return Results(run).write(trainer.step, logs, {}, {"weights": trainer.record.origin, "evaluation": {}})
        log.info("Evaluation is skipped: this experiment has no data to evaluate on.")
        return {"global_step": trainer.step}
