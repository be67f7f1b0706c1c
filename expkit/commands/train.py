"""`--mode=train` and `--mode=train_then_eval`, in this process or through a launcher."""

import logging

from expkit.actions import attending
from expkit.commands import allocation
from expkit.commands.request import Request
from expkit.config import settings
from expkit.config.spec import Spec
from expkit.errors import UsageError
from expkit.evaluation.scorer import NothingToEvaluate, Scorer
from expkit.launch.job import Job
from expkit.runs import atomic, checkpoints, origin, provenance
from expkit.runs.directory import RunDirectory
from expkit.runs.mirror import Mirror
from expkit.runs.record import Record
from expkit.runs.results import Outcome, Result, Results
from expkit.runtime import console
from expkit.session.checkpoint import WEIGHTS, Checkpoint
from expkit.session.session import Session
from expkit.studies import data_check
from expkit.training import amending, follower, restarting, resume
from expkit.training.trainer import Trainer

log = logging.getLogger(__name__)


def train(request: Request, spec: Spec, run: RunDirectory) -> Result:
    """Trains to the last step and exports; `train_then_eval` then evaluates that step. Only the chief has a result."""
    evaluates = request.mode == "train_then_eval"
    session = Session(spec, trains=True)
    with session.workers.together():
        if not session.workers.same(int(settings.digest(spec.settings), 16)):
            raise UsageError("The workers were started with different training settings.")
        if not session.workers.is_chief:
            with console.muted():
                follower.follow(session, run, evaluates)
            return {}
        with run.training():
            trainer = Trainer(session, run, request.allow_changes, request.checkpoint, restart=request.restart)
            with attending(spec, run):
                return _lead(trainer, evaluates)


def _lead(trainer: Trainer, evaluates: bool) -> Result:
    run, session = trainer.run, trainer.session
    session.workers.from_chief(follower.FINISHED if trainer.is_finished() else trainer.step or follower.FRESH)
    if trainer.is_finished():
        log.info("This run is complete at step %d, so there is nothing to train.", trainer.step)
        changed = {change.key for change in settings.changes(trainer.record.settings, session.spec.settings)}
        trainer.amend()
        provenance.edits(run, session.spec.modules)
        if not run.is_in_study():
            # A task's evaluation settings, such as MT3's adapt_rate, can change what its export computes.
            is_outdated = bool(changed & session.spec.keys_behind(*origin.MODEL_PARAMETERS))
            _export_if_needed(run, session.spec, trainer.record, is_outdated)
    else:
        trainer.train(trainer.prepare(evaluates))
    result: Result = _evaluate_last_step(trainer) if evaluates else {"global_step": trainer.step}
    trainer.push()
    doubts = origin.doubts(Results(run), trainer.step, trainer.record) if evaluates else []
    return Outcome(result, doubts=doubts if trainer.loop else [*doubts, *trainer.doubts])


def _export_if_needed(run: RunDirectory, spec: Spec, record: Record, is_outdated: bool) -> None:
    with run.lock("export"):
        atomic.recover(run.export)
        if is_outdated or not (run.saved_model / "saved_model.pb").exists():
            checkpoint = Checkpoint.read(checkpoints.path(run, record.step), WEIGHTS)
            Session.restored(spec, checkpoint, on_cpu=True, record=record).exporter.write(run.saved_model, record.step)


def launch(request: Request, spec: Spec, run: RunDirectory) -> Result:
    """Hands training to the config's launcher, once it is clear that the job will not be refused."""
    if len(spec.launchers) > 1:
        raise UsageError(f"Choose one of {' and '.join(factory.name for factory in spec.launchers)}.")
    launcher = spec.launchers[0]()
    allocation.check(spec)
    with run.training():
        (data,) = data_check.of_finished([(run, spec)], request)
        is_finished = resume.is_finished(run, spec, request, data.inputs)
        if request.restart:  # Here, so that a job that is requeued does not start again.
            restarting.set_run_aside(run, Mirror.of(spec, run))
        job = None if is_finished else Job.freeze(request, spec, run)
    if not job:
        log.info("This run is complete, so there is nothing to launch.")
        provenance.edits(run, spec.modules)
        amending.follow_move(run, spec)
    elif not launcher.launch(job):
        return {}
    record, results = Record.read(run), Results(run)
    doubts = [*origin.doubts(results, record.step, record), *(() if job else data.doubts)]
    return Outcome(origin.result_of(results, record) or {"global_step": record.step}, doubts=doubts)


def _evaluate_last_step(trainer: Trainer) -> Result:
    run, session, loop = trainer.run, trainer.session, trainer.loop
    if not loop and (stored := origin.result_of(Results(run), trainer.record)):
        return stored
    try:
        # The other workers take no part in a finished run.
        own = session if loop or session.workers.count == 1 else None
        with Scorer(session.spec, run, own) as scorer, scorer.results.lock():
            scorer.printed_step = trainer.step
            stored = origin.result_of(scorer.results, trainer.record)
            if loop:
                session.workers.from_chief(not stored and not loop.evaluation)
            if stored:
                return stored
            if loop:
                return scorer.record(trainer.step, loop.evaluation or loop.evaluator.run())
            return scorer.score(checkpoints.path(run, trainer.step))
    except NothingToEvaluate:
        log.info("Evaluation is skipped: this experiment has no data to evaluate on.")
        return {"global_step": trainer.step}
