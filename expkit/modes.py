"""What each mode does with a checked config and a run directory."""

import logging

from expkit import console
from expkit.config.spec import Spec
from expkit.request import Request
from expkit.runs import atomic, checkpoints
from expkit.runs.directory import RunDirectory
from expkit.runs.results import Result
from expkit.training import watcher
from expkit.training.checkpoint import Checkpoint
from expkit.training.scoring import Scorer
from expkit.training.session import Session
from expkit.training.trainer import Trainer

log = logging.getLogger(__name__)


def train(request: Request, spec: Spec, run: RunDirectory) -> Result:
    """Trains to the last step and exports; `train_then_eval` then evaluates that step."""
    evaluates = request.mode == "train_then_eval"
    with run.training():
        trainer = Trainer(spec, run, request.allow_changes, request.checkpoint)
        if trainer.is_finished():
            log.info("This run is complete at step %d, so there is nothing to train.", trainer.step)
            with run.lock("export"):
                atomic.recover(run.export)
            if not run.saved_model.exists():
                export(request, spec, run)
        else:
            trainer.train(trainer.prepare(evaluates))
        result: Result = {"global_step": trainer.step}
        if evaluates and not trainer.session.experiment.eval_data:
            log.info("Evaluation is skipped: this experiment has no Experiment.eval_data.")
        elif evaluates:
            result = _evaluate_last_step(trainer, spec, run)
        trainer.push()
    return result


def _evaluate_last_step(trainer: Trainer, spec: Spec, run: RunDirectory) -> Result:
    with Scorer(spec, run, trainer.session if trainer.loop else None) as scorer, scorer.results.lock():
        if trainer.step in scorer.results.steps():
            return scorer.results.read(trainer.step)
        if trainer.loop:
            return scorer.record(trainer.step, trainer.loop.evaluation or trainer.loop.evaluator.run())
        return scorer.score(checkpoints.path(run, trainer.step))


def evaluate(request: Request, spec: Spec, run: RunDirectory) -> Result:
    """Evaluates the checkpoint that was asked for, or else watches the run."""
    folder = checkpoints.find(run, request.checkpoint) if request.checkpoint else None
    with Scorer(spec, run) as scorer:
        console.log_to_file(run.logs / "eval.log")
        if not folder:
            return watcher.watch(run, scorer, request.eval_timeout)
        with scorer.results.lock():
            return scorer.score(folder)


def export(request: Request, spec: Spec, run: RunDirectory) -> Result:
    """Exports a checkpoint to export/saved_model."""
    checkpoint = Checkpoint.read(checkpoints.find(run, request.checkpoint or "latest"), ["model"])
    session = Session.restored(spec, checkpoint)
    with run.lock("export"):
        session.exporter.write(run.saved_model, checkpoint.step)
    return {"global_step": checkpoint.step}
