"""What each mode does with a study, or with a sweep, which is a study of one stage."""

import contextlib
import dataclasses
import functools
import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from expkit import report
from expkit.commands import accept, clean, diff, ensemble, status, trained_runs
from expkit.commands.request import Request
from expkit.engines import slurm, workers
from expkit.engines.dask import settings as dask
from expkit.engines.dask.engine import DaskEngine
from expkit.engines.engine import Attempt, Engine, resources_of
from expkit.engines.local import LocalEngine
from expkit.errors import RunError, UsageError
from expkit.jobs.job import isolated
from expkit.modes import job
from expkit.modes.job import ExperimentJob
from expkit.runs import checkpoints, configs, naming, requeue
from expkit.runs.directory import RunDirectory
from expkit.runs.options import Options
from expkit.runs.record import Record
from expkit.runs.results import Result, Results
from expkit.runs.sweep import StudyRecord, SweepRecord
from expkit.runtime import console, machine, process_state, signals
from expkit.storage import locks
from expkit.studies import hparams, scheduler, summary
from expkit.studies import plan as planning
from expkit.studies.files import Study
from expkit.studies.plan import Plan, Planner
from expkit.studies.scores import Scores
from expkit.studies.stage import Node, Stage

log = logging.getLogger(__name__)


def run(request: Request, study: Study | None, attempted: Sequence[Attempt] | None = None) -> Result:
    """Carries out a request.

    Args:
        study: What the request's gin files describe. Without any, --run_dir names the sweep or study.
        attempted: The runs that earlier Slurm jobs of this command already attempted. See `Scheduler`.
    """
    if request.mode == "export" and request.output:
        raise UsageError("--output takes the export of one run. Name a trial's directory with --run_dir.")
    if not study and request.uses_weights:
        return trained_runs.of_directory(request)
    with planning.imported(study, ExperimentJob) if study else contextlib.nullcontext() as planner:
        folder = request.run or (planner and planner.default_folder())
        assert folder
        trial = folder if request.mode == "diff" and folder.exists() else None
        if trial:
            folder = RunDirectory(trial.path.parents[bool(study and study.name)])
        kind = "study" if (study.name if study else folder.study.exists()) else "sweep"

        def plan(folder: RunDirectory = folder, uses_mirror: bool = True) -> Plan:
            return planner.plan(request.options, folder, uses_mirror) if planner else _stored_plan(request, folder)

        if request.mode == "check":
            with tempfile.TemporaryDirectory() as scratch:
                return _check(plan(RunDirectory(scratch), uses_mirror=False) if planner else plan(), request.jobs or 1)
        log.info("%s directory: %s", kind.capitalize(), folder)
        if request.mode == "status":
            return status.of_plan(plan())
        if request.mode == "diff":
            return diff.of_plan(plan(), trial)
        if request.trains:
            orphans = functools.partial(log.info, "Waiting for the runs of an earlier command to save and stop: %s.")
            request = requeue.remaining(request, folder)
            with folder.locked(kind), locks.inherited(folder.internal / "children.lock", orphans):
                return _train(request, plan(), planner, attempted)
        if not (folder.sweep.exists() or folder.study.exists()):
            raise UsageError(f"There is no {kind} at {folder}.")
        if request.mode == "accept":
            with folder.locked(kind):
                return accept.of_plan(plan)
        return clean.clean(request, folder, plan) if request.mode == "clean" else trained_runs.of_plan(request, plan())


def default_folder(study: Study) -> RunDirectory:
    if study.name:  # Its code need not be imported.
        return RunDirectory(naming.ROOT / study.name)
    with planning.imported(study, ExperimentJob) as planner:
        return planner.default_folder()


def _stored_plan(request: Request, folder: RunDirectory) -> Plan:
    for study in (folder, RunDirectory(folder.path.parent)):
        if study.study.exists():
            raise UsageError(f"A study is planned from its gin files. Add them: {StudyRecord.read(study).command}")
    if SweepRecord.read(folder).is_search:
        raise UsageError("To carry on or check a search, name its gin file too.")
    return planning.of_frozen_configs(folder, ExperimentJob, request.options, request.bindings)


def _train(request: Request, plan: Plan, planner: Planner | None, attempted: Sequence[Attempt] | None) -> Result:
    samples = [node.trial.spec for node in plan.samples]
    if not dask.common(samples):
        return _schedule(request, plan, planner, attempted, None)
    with contextlib.closing(DaskEngine(plan.folder, samples, plan.spec_of, request.jobs)) as hosts:
        return _schedule(request, plan, planner, attempted, hosts)


def _schedule(
    request: Request, plan: Plan, planner: Planner | None, attempted: Sequence[Attempt] | None, hosts: DaskEngine | None
) -> Result:
    is_submitted = _check_resources(plan, request.jobs or 1)
    if attempted is None:
        slurm.require_none_queued(plan.folder)
        if is_submitted:
            slurm.require_sbatch()
    if hosts and (request.restart or any(node.state == "to do" for node in plan.nodes)):
        hosts.connect()  # Before anything is set aside, since it may refuse.
    plan.begin()
    if request.restart or is_submitted:  # Trials on this machine note for themselves that they have gone back.
        requeue.note_applied(request, plan.folder)
    if planner:
        configs.keep_report_settings(planner.study.report, plan.folder)
        if planner.study.launch and attempted is None:
            planner.study.launch.write(plan.folder)
    elif request.bindings:  # Its gin files no longer describe it.
        plan.folder.launch.unlink(missing_ok=True)
    console.log_to_file(plan.folder.logs / ("study.log" if plan.folder.study.exists() else "sweep.log"))
    done, later = sum(node.is_done for node in plan.nodes), [stage for stage in plan.stages if not stage.is_closed]
    more = f" Further runs of {' and '.join(stage.name or 'the search' for stage in later)} depend on results."
    log.info("%d runs: %d to run, %d finished.%s", len(plan.nodes), len(plan.nodes) - done, done, more if later else "")
    signals.check()

    is_steered = any(stage.selects for stage in plan.stages)
    if is_steered and not (hosts or is_submitted or os.environ.get("TF_NUM_INTRAOP_THREADS")):
        # The threads change the rounding, and so the scores that steer a search. They must not follow --jobs.
        process_state.set_environment("TF_NUM_INTRAOP_THREADS", str(machine.cores()))
    here = LocalEngine(1 if hosts else request.jobs or 1)
    engine: Engine = hosts or here
    if is_submitted:
        again = dataclasses.replace(request, run=plan.folder, restart=False, checkpoint=None)
        follow_up = functools.partial(_follow_up, again, planner.frozen(plan) if planner else None, attempted or [])
        engine = slurm.SlurmEngine(plan.folder, request.jobs, follow_up)
    running = scheduler.Scheduler(plan, engine, attempted)
    with contextlib.closing(here):
        is_over = running.run()
        if hosts:
            hosts.close()
        return _finish(plan, running.failures, here) if is_over else {}


def _follow_up(request: Request, study: Study | None, earlier: Sequence[Attempt], ended: Sequence[Attempt]) -> None:
    with isolated():
        run(request, study, [*earlier, *ended])


def _check_resources(plan: Plan, jobs: int) -> bool:
    """Checks what each run asks for, and returns whether Slurm is to train them."""
    asked = {node.name: resources_of(node.trial.spec) for node in plan.samples}
    local = [name for name, resources in asked.items() if "slurm" not in resources]
    if 0 < len(local) < len(asked):
        raise UsageError(f"Some runs have slurm settings, and {local[0]} has none. Include slurm.gin for all.")
    has_hosts = dask.common([node.trial.spec for node in plan.samples])
    for node in plan.samples:
        node.stage.ledger.kind.check(node.trial.spec)
        if not local:
            slurm.check(asked[node.name])
        elif not has_hosts:
            workers.check(asked[node.name], jobs)
    return bool(asked) and not local


def _finish(plan: Plan, failures: dict[str, str], engine: Engine) -> Result:
    """Exports the best settings, writes the report and prints the table. Returns the results as `<run>/<key>`."""
    scores = {own: Scores(own.ledger.folder, own.ledger.record, own.ledger.record.current()) for own in plan.stages}
    runs = {node.name: (node.run, Record.read(node.run)) for node in plan.nodes if node.is_done}
    results = {name: Results(run).current(record) for name, (run, record) in runs.items()}
    files = {"study" if plan.folder.study.exists() else "sweep": str(plan.folder)}
    for stage in plan.stages:
        if tables := stage.ledger.join_folds():
            files[f"{stage.name} out-of-fold predictions".strip()] = str(tables[0].parent.parent)
        if not stage.has_weights and len(stage.nodes) == 1 and stage.is_done:
            files[f"{stage.name} output".strip()] = str(stage.nodes[0].run.output)
    if any(own.runs for own in scores.values()):
        if trained := [stage.ledger.folder for stage in plan.stages if stage.has_weights]:
            hparams.describe_all(plan.folder, trained, results.values())
        files["report"] = str(report.refresh(plan.folder.path))
    remarks = trained_runs.remarks(runs, results, [doubt for stage in plan.stages for doubt in stage.ledger.doubts])
    console.show("\n" + "\n\n".join(summary.text(stage, own) for stage, own in scores.items()) + remarks)
    try:
        _export(plan.folder, best := _best_runs(plan, scores), engine, files)
        if ensemble.predict_test_splits(plan.folder, best, engine):
            files["report"] = str(report.refresh(plan.folder.path))
        if "report" in files:
            ensemble.show(RunDirectory(Path(files["report"]).parent))
    finally:
        console.show(f"\nFiles\n{console.columns(files)}")
        if failures:
            blocked = sum(node.state == "to do" for node in plan.nodes)
            waiting = [f"{blocked} run(s)"] if blocked else []
            waiting += [f"the stage {stage.name}" for stage in plan.stages if not stage.is_planned]
            waiting += [f"a part of the stage {stage.name}" for stage in plan.stages if stage.is_partial]
            trained_runs.raise_failures(failures, f", so {' and '.join(waiting)} could not start" if waiting else "")
    if empty := next((own for own in plan.stages if own.selects and own.is_done and not own.nodes), None):
        raise RunError(f"No trial of {empty.ledger.folder} has a finite {empty.ledger.record.metric}.")
    return {f"{name}/{key}": value for name, result in results.items() for key, value in result.items()}


def _best_runs(plan: Plan, scores: Mapping[Stage, Scores]) -> list[Node]:
    """Returns the runs of the best setting of each finished stage that no other builds on."""
    found = []
    for stage in (stage for stage in scores if stage.is_done):
        if stage.ledger.record.metric and stage.ledger.options.mode == "train_then_eval":
            scores[stage].require_metric()
        if plan.is_final(stage):
            best = scores[stage].best()
            found += [node for node in stage.nodes if node.trial.name in best]
    return found


def _export(folder: RunDirectory, nodes: Sequence[Node], engine: Engine, files: dict[str, str]) -> None:
    keys = {node.run: node.job.process_key if node.job else None for node in nodes}
    best = [run for run in keys if run.saved_model.exists() or not checkpoints.is_last_lost(run)]
    missing = [
        ExperimentJob(own, Options("export"), process_key=keys[own]) for own in best if not own.saved_model.exists()
    ]
    for ended in scheduler.run_all(missing, engine, folder):
        if ended.code:
            raise RunError(f"{ended.handle.job.directory} could not be exported: {ended.failure}")
    if best:
        files["export"] = str(best[0].saved_model) + (f"  (and {len(best) - 1} more)" if best[1:] else "")


def _check(plan: Plan, jobs: int) -> Result:
    """Lists the runs of each stage, and tries the first of each stage that needs no parent's weights."""
    _check_resources(plan, jobs)
    result: Result = {}
    for stage in plan.stages:
        trials = [node.trial for node in stage.samples]
        kind = "corners of the search" if stage.space else "trials" if stage.is_planned else "trials for each parent"
        rows = {own.name: "  ".join(f"{key} = {text}" for key, text in own.settings.items()) for own in trials}
        console.show(f"{len(trials)} {kind}{stage.name and f' in {stage.name}'}\n{console.columns(rows)}")
        if stage.needs:
            log.info("Every config is valid. None is tried, since they need the runs of their parents.")
            continue
        if not stage.has_weights:
            log.info("Every config is valid. A job is not tried.")
            continue
        from expkit.modes.check import check

        log.info("Every config is valid. Trying %s.", trials[0].name)
        with job.loaded(trials[0].spec.frozen()) as checked:
            result |= {stage.qualified(key): value for key, value in check(checked).items()}
    return result
