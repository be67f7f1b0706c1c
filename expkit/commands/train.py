"""`--mode=train` and `--mode=train_then_eval`, in this process or through a launcher."""

import logging

from expkit.commands.export import export
from expkit.commands.request import Request
from expkit.config import settings
from expkit.config.spec import Spec
from expkit.errors import UsageError
from expkit.evaluation.scorer import NothingToEvaluate, Scorer
from expkit.launch.job import Job
from expkit.runs import atomic, checkpoints, provenance
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.runs.results import Result, Results
from expkit.runtime import console
from expkit.session.session import Session
from expkit.training import follower, resume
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
            return _lead(request, Trainer(session, run, request.allow_changes, request.checkpoint), evaluates)


def _lead(request: Request, trainer: Trainer, evaluates: bool) -> Result:
    run, session = trainer.run, trainer.session
    session.workers.from_chief(follower.FINISHED if trainer.is_finished() else trainer.step or follower.FRESH)
    if trainer.is_finished():
        log.info("This run is complete at step %d, so there is nothing to train.", trainer.step)
        provenance.edits(run, session.spec.modules)
        with run.lock("export"):
            atomic.recover(run.export)
        if not run.saved_model.exists():
            export(request, session.spec, run)
    else:
        trainer.train(trainer.prepare(evaluates))
    result: Result = {"global_step": trainer.step}
    if evaluates:
        result = _evaluate_last_step(trainer, session.spec, run)
    trainer.push()
    return result


def launch(request: Request, spec: Spec, run: RunDirectory) -> Result:
    """Hands training to the config's launcher, once it is clear that the job will not be refused."""
    if len(spec.launchers) > 1:
        raise UsageError(f"Choose one of {' and '.join(factory.name for factory in spec.launchers)}.")
    launcher = spec.launchers[0]()
    with run.training():
        job = None if resume.is_finished(run, spec, request) else Job.freeze(request, spec, run)
    if not job:
        log.info("This run is complete, so there is nothing to launch.")
    elif not launcher.launch(job):
        return {}
    step, results = Record.read(run).step, Results(run)
    return results.read(step) if step in results.steps() else {"global_step": step}


def _evaluate_last_step(trainer: Trainer, spec: Spec, run: RunDirectory) -> Result:
    loop = trainer.loop
    try:
        with Scorer(spec, run, loop.session if loop else None) as scorer, scorer.results.lock():
            scorer.printed_step = trainer.step
            done = trainer.step in scorer.results.steps()
            if loop:
                loop.session.workers.from_chief(not done and not loop.evaluation)
            if done:
                return scorer.results.read(trainer.step)
            if loop:
                return scorer.record(trainer.step, loop.evaluation or loop.evaluator.run())
            return scorer.score(checkpoints.path(run, trainer.step))
    except NothingToEvaluate:
        log.info("Evaluation is skipped: this experiment has no data to evaluate on.")
        return {"global_step": trainer.step}
