"""`--mode=eval`: evaluates one checkpoint, or watches the run and evaluates each."""

from expkit.actions import during_command
from expkit.config.spec import Spec
from expkit.evaluation import watcher
from expkit.evaluation.scorer import Scorer
from expkit.runs import checkpoints, provenance
from expkit.runs.directory import RunDirectory
from expkit.runs.options import Options
from expkit.runs.record import Record
from expkit.runs.results import Outcome, Result
from expkit.runtime import console
from expkit.session.provenance import Provenance


def evaluate(options: Options, spec: Spec, run: RunDirectory) -> Result:
    """Evaluates the checkpoint that was asked for, or else watches the run."""
    folder = checkpoints.find(run, options.checkpoint) if options.checkpoint else None
    edits = provenance.edits(run, spec)
    scorer = Scorer(Provenance.of(spec), run, edits=edits, first=folder)
    with during_command(spec, run):
        console.log_to_file(run.logs / "eval.log")
        if folder:
            scorer.printed_step = checkpoints.step_of(folder)
            with scorer.results.lock():
                result = scorer.score(folder)
        else:
            result = watcher.watch(run, scorer, options.eval_timeout)
    return Outcome(result, scorer.results, scorer.results.doubts(int(result["global_step"]), Record.read(run)))
