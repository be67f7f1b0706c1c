"""Has the best setting's folds predict the test set once, and prints the score of the ensemble."""

import dataclasses
import logging
from collections.abc import Sequence

from expkit.engines.engine import Engine
from expkit.errors import RunError
from expkit.jobs.job import Job
from expkit.modes.job import ExperimentJob
from expkit.report import ensembles, terminal
from expkit.runs import checkpoints, configs, origin
from expkit.runs.directory import TEST_OF_FOLDS, RunDirectory
from expkit.runs.options import Options
from expkit.runs.record import Record
from expkit.runs.results import Results
from expkit.runs.sweep import FOLD
from expkit.storage import atomic
from expkit.studies import scheduler
from expkit.studies.stage import Node

log = logging.getLogger(__name__)


def predict_test_splits(folder: RunDirectory, best: Sequence[Node], engine: Engine) -> bool:
    """Evaluates those `best` runs that hold out a fold and lack a current test result. Returns whether any did."""
    jobs: list[Job] = []
    known: dict = {}
    for node in best:
        ledger, results = node.stage.ledger, Results(node.run, TEST_OF_FOLDS)
        if (
            FOLD not in node.trial.point
            or ledger.options.mode != "train_then_eval"
            or checkpoints.is_last_lost(node.run)
        ):
            continue
        if not (spec := node.stage.expander.with_test_splits(node.trial)):
            continue
        (data,) = ExperimentJob.data_of([spec], ledger.record.divided_by, known)
        if not any(origin.sets_of(data.inputs).values()):  # The other folds have the same sets.
            if data.doubts:
                log.warning("The ensemble is not scored on a test set. %s", data.doubts[0])
            break
        now = origin.for_evaluation(spec.settings | data.inputs)
        stored = {key: entry for key, entry in (results.evaluation() or {}).items() if key in now}
        if origin.differences(stored, now) or not results.current(Record.read(node.run)):
            job = ledger.freeze(node.trial)
            assert job.config
            atomic.write_text(config := job.config.with_suffix(".test.gin"), configs.text(spec, defaults=False))
            jobs.append(dataclasses.replace(job, options=Options("eval", "latest"), config=config))
    for ended in scheduler.run_all(jobs, engine, folder):
        assert ended.handle.job.config
        ended.handle.job.config.unlink()
        if ended.code:
            raise RunError(f"{ended.handle.job.directory} could not be evaluated on the test set: {ended.failure}")
    return bool(jobs)


def show(folder: RunDirectory) -> None:
    """Prints the ensembles of the folder's report."""
    for own in atomic.read_json(file) if (file := folder.path / ensembles.FILE).exists() else ():
        # In a study, the name of a setting begins with its stage. A stage's only setting has no name.
        verdict = ensembles.Ensemble(**own).verdict(names_sweep=folder.study.exists() and not own["setting"])
        terminal.say("", f"{verdict.title}: {verdict.subject}".removesuffix(": "), f"  {verdict.remark}")
