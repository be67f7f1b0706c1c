"""`--mode=eval`: evaluates one checkpoint, or watches the run and evaluates each."""

from expkit.commands.request import Request
from expkit.config.spec import Spec
from expkit.evaluation import watcher
from expkit.evaluation.scorer import Scorer
from expkit.runs import checkpoints, provenance
from expkit.runs.directory import RunDirectory
from expkit.runs.results import Result
from expkit.runtime import console


def evaluate(request: Request, spec: Spec, run: RunDirectory) -> Result:
    """Evaluates the checkpoint that was asked for, or else watches the run."""
    folder = checkpoints.find(run, request.checkpoint) if request.checkpoint else None
    edits = provenance.edits(run, spec.modules)
    # Only a checkpoint that is asked for is scored again, and other code must not replace the run's own result.
    with Scorer(spec, run, edits=edits if folder else ()) as scorer:
        console.log_to_file(run.logs / "eval.log")
        if not folder:
            return watcher.watch(run, scorer, request.eval_timeout)
        scorer.printed_step = checkpoints.step_of(folder)
        with scorer.results.lock():
            return scorer.score(folder)
