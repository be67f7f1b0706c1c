"""`--mode=eval`, `export` and `predict` on the runs of a sweep or study."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NoReturn

from expkit.commands.request import Request
from expkit.config import syntax
from expkit.config.settings import Settings
from expkit.engines.local import LocalEngine
from expkit.errors import RunError, UsageError
from expkit.jobs.job import Job
from expkit.modes.job import ExperimentJob, loaded
from expkit.runs import checkpoints, finding, leaks
from expkit.runs.directory import RunDirectory
from expkit.runs.files import Files
from expkit.runs.record import Record
from expkit.runs.results import Result, Results
from expkit.runs.sweep import FOLD, Entry, SweepRecord, setting
from expkit.runtime import console
from expkit.studies import scheduler
from expkit.studies.plan import Plan
from expkit.studies.scores import Scores

log = logging.getLogger(__name__)


def of_directory(request: Request) -> Result:
    """Takes each current run with its own config, and then the bindings."""
    folder = request.run
    assert folder
    stages = finding.stages(folder)
    if request.mode == "predict":
        record = SweepRecord.read(_only(stages))
        entries = [
            entry for entry in record.current() if not ((record.is_search or record.rungs > 1) and entry.outcome)
        ]
        return _predict(request, stages[0], record, entries, functools.partial(_stored_settings, request))
    entries_of = {stage: SweepRecord.read(stage).current() for stage in stages}
    runs = [RunDirectory(stage.path / e.name) for stage in stages for e in entries_of[stage] if e.outcome != "pruned"]
    jobs = [ExperimentJob(run, request.options, bindings=tuple(request.bindings)) for run in runs]
    return _run_all(request, folder, [own for own in jobs if _is_trained(request, folder, own.directory)])


def of_plan(request: Request, plan: Plan) -> Result:
    """Takes the runs that the gin files lead to, each with its config as the files have it now."""
    if request.mode == "predict":
        _only([stage.ledger.folder for stage in plan.stages])
        ledger = plan.stages[0].ledger
        if changed := next((node for node in plan.nodes if node.trial.is_changed), None):
            raise UsageError(
                f"{changed.name} was trained otherwise ({ledger.reason(changed.trial)}). Train it first. To predict "
                f"with the runs as they are, give --run_dir={ledger.folder} and no gin file."
            )
        entries = [ledger.entry(node.trial) for node in plan.nodes]
        settings = {node.run.path: node.trial.spec.settings for node in plan.nodes}
        return _predict(request, ledger.folder, ledger.record, entries, lambda run: settings[run.path])
    for stage in (stage for stage in plan.stages if not stage.is_planned):
        log.warning("The stage %s is left out, since it waits for %s.", stage.name, " and ".join(stage.awaited()))
    nodes = [node for node in plan.nodes if node.stage.has_weights and _is_trained(request, plan.folder, node.run)]
    return _run_all(request, plan.folder, [node.stage.ledger.freeze(node.trial) for node in nodes])


def _is_trained(request: Request, folder: RunDirectory, run: RunDirectory) -> bool:
    """A watcher also waits for the runs that a running command is about to train."""
    if run.exists() and Record.read(run).is_job:
        return False
    if not (is_there := run.exists() or (request.watches and folder.has_trainer() and run.path.exists())):
        log.warning("%s has not been trained, and is left out.", run.path.relative_to(folder.path))
    return is_there


def _run_all(request: Request, folder: RunDirectory, jobs: Sequence[Job]) -> Result:
    if not jobs:
        raise UsageError(f"No run of {folder} has been trained.")
    names = {job.directory.path: job.directory.path.relative_to(folder.path).as_posix() for job in jobs}
    results: dict[str, Result] = {name: {} for name in names.values()}
    failures, runs = {}, {}
    with contextlib.closing(LocalEngine(request.jobs or 1)) as engine:
        endings = list(scheduler.run_all(jobs, engine, folder))
    for ended in endings:
        run = ended.handle.job.directory
        name = names[run.path]
        if ended.code:
            failures[name] = ended.failure
            continue
        runs[name] = run, (record := Record.read(run))
        # An evaluation may have had overrides, or another checkpoint.
        results[name] = Results(run).current(record) if request.mode == "export" else ended.result
    runs = {name: runs[name] for name in results if name in runs}  # In the sweep's order, whichever ended first.
    lines = {name: "failed" if name in failures else _headline(result) for name, result in results.items()}
    console.show(f"\nRuns\n{console.columns(lines)}{remarks(runs, results)}")
    if failures:
        raise_failures(failures)
    return {f"{name}/{key}": value for name, result in results.items() for key, value in result.items()}


def _headline(result: Result) -> str:
    return console.inline({key: value for key, value in console.headline(result).items() if not leaks.is_count(key)})


def _only(stages: Sequence[RunDirectory]) -> RunDirectory:
    if len(stages) != 1:
        raise UsageError("--mode=predict takes one run, or one stage with folds. Name its directory with --run_dir.")
    return stages[0]


def _stored_settings(request: Request, run: RunDirectory) -> Settings:
    """Returns the settings of a run after the bindings, which may only say how the input is written."""
    from expkit import prediction

    for binding in syntax.read([], request.bindings).bindings:
        if not prediction.is_table_setting(str(binding.key)):
            raise UsageError(
                f"{binding.origin}: an ensemble predicts with each run's own config. It takes only bindings that say "
                "how a table in --input is written, such as dataset.table.encoding."
            )
    with loaded(ExperimentJob(run, request.options, bindings=tuple(request.bindings)).source()) as checked:
        if not request.allow_changes:
            Files(checked).require_unchanged(Record.read(run).training.inputs)
        return checked.settings


def _predict(
    request: Request,
    folder: RunDirectory,
    record: SweepRecord,
    entries: Sequence[Entry],
    settings_of: Callable[[RunDirectory], Settings],
) -> Result:
    """Averages the models of all folds and seeds of the best setting."""
    ExperimentJob.root()
    from expkit import prediction
    from expkit.export import trained

    if not (entries and all(FOLD in entry.settings for entry in entries)):
        raise UsageError(
            "--mode=predict takes one run, or a sweep with folds. Name a trial's directory with --run_dir."
        )
    assert request.input and request.output
    prediction.check_paths(request.input, request.output)
    scores = Scores(folder, record, entries)
    if unfinished := next((run.name for run in scores.runs if run.status != "completed"), None):
        raise UsageError(
            f"The trial {unfinished} is not finished, so the ensemble would be incomplete. Train it first."
        )
    has_choice = len({setting(run.swept) for run in scores.runs}) > 1
    runs = [RunDirectory(folder.path / name) for name in (scores.require_best() if has_choice else scores.best())]
    settings = settings_of(runs[0])
    log.info("Averaging %d runs: %s.", len(runs), ", ".join(run.path.name for run in runs))
    model = trained.Ensemble.of([trained.load(run.path, request.checkpoint or "latest") for run in runs])
    batch_size = int(settings["Experiment.eval_batch_size"]["value"])
    examples = prediction.predict(model, request.input, request.output, batch_size, settings)
    log.info("Wrote %s.", request.output.absolute())
    return {"models": len(runs), "examples": examples}


def remarks(
    runs: Mapping[str, tuple[RunDirectory, Record]], results: Mapping[str, Result], doubts: Iterable[str] = ()
) -> str:
    """Returns the lines that a reader of these runs' results must see. What several runs share is said once."""
    lines = [f"Not verified: {doubt}" for doubt in doubts]
    for name, (run, record) in runs.items():
        lines += [f"Not verified: {doubt}" for doubt in Results(run).doubts(record.step, record)]
        lines += [f"Mixed history: {name}: {change}" for change in record.history()]
        lines += [f"Note: {name}: {checkpoints.LOST}"] if checkpoints.lacks_latest(run, record) else []
        stage = name.rpartition("/")[0]
        lines += [f"Note: {stage and f'{stage}: '}{note}" for note in (*leaks.notes(results[name]), *record.accepted())]
    return "".join(f"\n  {line}" for line in dict.fromkeys(lines))


def raise_failures(failures: Mapping[str, str], consequence: str = "") -> NoReturn:
    listed = "".join(f"\n  {name}: {why}" for name, why in failures.items())
    raise RunError(f"{len(failures)} run(s) failed{consequence}:{listed}")
