"""`--mode=train` and `--mode=train_then_eval`."""

import logging

from expkit.actions import attending
from expkit.config import settings
from expkit.config.spec import Spec
from expkit.errors import UsageError
from expkit.evaluation.scorer import NothingToEvaluate, Scorer
from expkit.runs import checkpoints, origin, provenance
from expkit.runs.directory import RunDirectory
from expkit.runs.options import Options
from expkit.runs.record import Record
from expkit.runs.results import Outcome, Result, Results
from expkit.runtime import console
from expkit.session.checkpoint import WEIGHTS, Checkpoint
from expkit.session.session import Session
from expkit.storage import atomic
from expkit.training import follower
from expkit.training.trainer import Trainer

log = logging.getLogger(__name__)


def train(options: Options, spec: Spec, run: RunDirectory) -> Result:
    """Trains to the last step and exports; `train_then_eval` then evaluates that step. Only the chief has a result."""
    evaluates = options.mode == "train_then_eval"
    session = Session(spec, trains=True)
    with session.workers.together():
        if not session.workers.same(int(settings.digest(spec.settings), 16)):
            raise UsageError("The workers were started with different training settings.")
        if not session.workers.is_chief:
            with console.muted():
                follower.follow(session, run, evaluates)
            return {}
        with run.training():
            trainer = Trainer(session, run, options.allow_changes, options.checkpoint, restart=options.restart)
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
