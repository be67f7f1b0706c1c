"""What each mode does with a single run: in this process, or through the launchers that its config names."""

import contextlib
import dataclasses
import datetime
import logging
import uuid

from expkit.commands import clean, diff, status
from expkit.commands.request import Request
from expkit.config import settings, syntax
from expkit.config.spec import Spec
from expkit.config.statements import Source
from expkit.engines import slurm, workers
from expkit.engines.dask import settings as dask
from expkit.engines.engine import resources_of
from expkit.errors import RunError, UsageError
from expkit.jobs import plain
from expkit.jobs import root as job_root
from expkit.jobs.job import Data, Job
from expkit.jobs.plain import PlainJob
from expkit.modes import job, summary
from expkit.modes.job import ExperimentJob
from expkit.runs import accepting, configs, continuing, naming, origin, provenance, requeue
from expkit.runs.directory import RunDirectory
from expkit.runs.files import Files
from expkit.runs.mirror import Mirror
from expkit.runs.options import Options
from expkit.runs.record import Record
from expkit.runs.results import Outcome, Result, Results
from expkit.runtime import console
from expkit.storage import atomic
from expkit.studies.sweep import SweepConfig

log = logging.getLogger(__name__)


def run(request: Request) -> Result:
    if request.jobs not in (None, 1):
        raise UsageError("--jobs has no effect, since this config is not a sweep.")
    is_stored_job = not request.gin_files and request.run and request.run.exists() and Record.read(request.run).is_job
    if is_stored_job or (request.gin_files and job_root.is_root_of(_source(request).bindings)):
        with plain.loaded(_source(request)) as checked:
            return _run_job(request, checked)
    if request.watches:
        syntax.read([], request.bindings)  # So that a mistake shows before the wait for a trainer.
        return job.watch(request.options, lambda: _source(request), request.run, not request.gin_files)
    with job.loaded(_source(request)) as checked:
        if request.mode == "check":
            from expkit.modes.check import check

            return check(checked)
        directory = job.locate(request.run, checked)
        if request.mode == "status":
            return status.of_run(directory, lambda: _is_finished(Options(), checked, directory)[0])
        if request.mode in ("clean", "accept", "diff") or request.checkpoint:
            naming.require_run(checked, directory)
        if request.mode == "clean":
            return clean.clean(request, directory)
        if request.mode in ("accept", "diff"):
            (data,) = ExperimentJob.data_of([checked], Record.read(directory).divided_by, {})
            if request.mode == "diff":
                return diff.of_config(directory, checked, data.inputs)
            return _accept(directory, checked, data)
        carry_out = _launch if request.trains and _is_launched(checked) else job.carry_out
        result = carry_out(request.options, checked, directory)
        if result and request.trains and request.gin_files:
            configs.keep_report_settings(checked.report, directory)
        return result


def default_folder(request: Request) -> RunDirectory:
    source = _source(request)
    with (plain if job_root.is_root_of(source.bindings) else job).loaded(source) as checked:
        return naming.default_directory(checked)


def _run_job(request: Request, spec: Spec) -> Result:
    if request.checkpoint or request.mode in ("export", "predict"):
        raise UsageError(f"This config is a job, which has no checkpoint to {request.mode.partition('_')[0]} with.")
    if request.mode == "check":
        PlainJob.check(spec)
        console.show("The config is valid. A job is not tried.")
        return {}
    run = job.locate(request.run, spec)
    (data,) = PlainJob.data_of([spec], "content", {})

    def is_finished() -> bool:
        if run.exists() and (changes := plain.changes(Record.read(run), spec, data.inputs, Files(spec))):
            raise UsageError("; ".join(map(str, changes)))
        return PlainJob.is_finished(run, spec, Options(), data.inputs, Files(spec))

    if request.mode == "status":
        return status.of_run(run, is_finished)
    if not request.trains:
        naming.require_run(spec, run)
        if request.mode == "diff":
            return diff.of_config(run, spec, data.inputs)
        if request.mode in ("clean", "accept"):
            return clean.clean(request, run) if request.mode == "clean" else _accept(run, spec, data)
        if not PlainJob.is_finished(run, spec, Options(), data.inputs, Files(spec)):
            raise UsageError("A job's scores come from running it. Leave out --mode.")
    options = requeue.remaining(request.options, run)
    if _is_launched(spec) and not PlainJob.is_finished(run, spec, options, data.inputs, Files(spec)):
        return _submit_job(options, spec, run, data)
    return summary.show(plain.carry_out(options, spec, run), run)


def _is_launched(spec: Spec) -> bool:
    return bool(dask.of(spec) or resources_of(spec).keys() - {"dask"})


def _on_a_host(frozen: Job, spec: Spec) -> Result:
    from expkit.engines.dask.engine import DaskEngine  # Late, as most runs need neither.
    from expkit.studies import scheduler

    with contextlib.closing(DaskEngine(frozen.directory, [spec], lambda run: spec)) as engine:
        (ended,) = scheduler.run_all([frozen], engine, frozen.directory, resources_of(spec))
    if ended.code:
        raise (UsageError if ended.code == UsageError.exit_code else RunError)(f"The run failed: {ended.failure}")
    return ended.result


def _submit_job(options: Options, spec: Spec, run: RunDirectory, data: Data) -> Result:
    PlainJob.check(spec)
    if not dask.of(spec):
        slurm.require_sbatch()
    with run.locked():
        if options.restart:
            continuing.restart(run, Mirror.of(spec, run))
        frozen = _freeze(PlainJob, options, spec, run)
    if dask.of(spec):
        return summary.show(_on_a_host(dataclasses.replace(frozen, data=data.inputs), spec), run)
    return _to_slurm(frozen, spec)


def _to_slurm(frozen: Job, spec: Spec) -> Result:
    engine = slurm.SlurmEngine(frozen.directory)
    engine.submit(frozen, resources_of(spec))
    engine.poll()
    return {}


def _accept(run: RunDirectory, spec: Spec, data: Data) -> Result:
    from expkit.commands import accept  # Late, since it imports the planner.

    return accept.show({run.path.name: accepting.accept(run, spec, data.inputs)})


def _source(request: Request) -> Source:
    source = request.source()  # Before TensorFlow is loaded, so that a syntax error shows at once.
    if SweepConfig.of(source):
        raise UsageError("To sweep from a run's config, name it with --gin_file and choose another --run_dir.")
    return source


def _launch(options: Options, spec: Spec, run: RunDirectory) -> Result:
    """Hands training to Slurm, Dask or local workers, once it is clear that the job will not be refused."""
    resources = resources_of(spec)
    ExperimentJob.check(spec)
    if "slurm" in resources:
        slurm.check(resources)
        slurm.require_sbatch()
    elif not dask.of(spec):
        workers.check(resources)
    with run.locked():
        options = requeue.remaining(options, run, Mirror.of(spec, run))
        is_finished, data = _is_finished(options, spec, run)
        if options.restart:  # Here, so that a job that is requeued does not start again.
            continuing.restart(run, Mirror.of(spec, run))
        if options.restart or "slurm" in resources:  # Local workers note for themselves that they have gone back.
            requeue.note_applied(options, run)
        frozen = None if is_finished else _freeze(ExperimentJob, options, spec, run)
    if not frozen:
        log.info("This run is complete, so there is nothing to launch.")
        provenance.edits(run, spec)
        continuing.follow_move(run, spec)
    elif "slurm" in resources:
        return _to_slurm(frozen, spec)
    elif dask.of(spec):
        (data,) = ExperimentJob.data_of([spec], Record.read(run).divided_by if run.exists() else "content", {})
        if data.unreadable:
            raise UsageError(f"{spec.origin}: {data.unreadable}")
        _on_a_host(dataclasses.replace(frozen, data=data.inputs), spec)
    else:
        workers.run(dataclasses.replace(frozen, prints_result=False), resources)
    record, results = Record.read(run), Results(run)
    doubts = [*results.doubts(record.step, record), *(() if frozen else data.doubts)]
    return summary.show(Outcome(results.current(record) or {"global_step": record.step}, doubts=doubts), run)


def _is_finished(options: Options, spec: Spec, run: RunDirectory) -> tuple[bool, Data]:
    """Raises if training is sure to be refused. The data of an unfinished run is left to its trainer to check."""
    mirror, data = Mirror.of(spec, run), Data({}, [])
    record = mirror.record() if mirror and mirror.is_ahead() else Record.read(run) if run.exists() else None
    if record and not options.restart:
        changes = settings.changes(record.settings, spec.settings)
        if record.status == "completed" or any(origin.is_data_path(change.key, spec.settings) for change in changes):
            (data,) = ExperimentJob.data_of([spec], record.divided_by, {})
    return continuing.is_finished(run, spec, options, data.inputs), data


def _freeze(kind: type[Job], options: Options, spec: Spec, run: RunDirectory) -> Job:
    config = run.logs / "launches" / f"{datetime.datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}.gin"
    configs.keep_code(spec.code, run)
    atomic.write_text(config, configs.text(spec, defaults=False))
    return kind(run, options.for_job(), config, modules=provenance.hashes(spec.modules))
