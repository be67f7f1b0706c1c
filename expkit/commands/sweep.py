"""What each mode does with a sweep."""

import dataclasses
import json
import logging
import tempfile
from pathlib import Path

from expkit import experiment
from expkit.commands import allocation, data_check
from expkit.commands.check import check
from expkit.commands.request import Request
from expkit.config import modules, spec, syntax
from expkit.errors import UsageError
from expkit.launch.job import Job
from expkit.launch.slurm import Slurm
from expkit.runs import naming
from expkit.runs.directory import RunDirectory
from expkit.runs.mirror import SweepMirror
from expkit.runs.results import Result
from expkit.runtime import console, signals
from expkit.studies import pool
from expkit.studies.ledger import Ledger
from expkit.studies.plan import Plan
from expkit.studies.search import Search, Space
from expkit.studies.trials import Expander, Trial

log = logging.getLogger(__name__)


def run(request: Request, plan: Plan) -> Result:
    """Carries out a request whose gin files describe a sweep."""
    with modules.imported(plan.base.imports, plan.base.code) as imported:
        expander = Expander(plan, experiment.COMPONENT, imported)
        space = Space(plan) if plan.sweep.search else None
        trials = expander.check(space.corners() if space else plan.points())
        if plan.sweep.pruning and not _evaluates_while_training(trials[0]):
            raise UsageError("sweep.pruning needs scores during training: set Experiment.eval_every.")
        if request.mode == "check":
            return _check(trials, is_search=bool(space))

        base = expander.base()
        folder = request.run or naming.default_directory(base, is_sweep=True)
        log.info("Sweep directory: %s", folder)
        if not request.trains:
            if not folder.sweep.exists():
                raise UsageError(f"There is no sweep at {folder}.")
            ledger = Ledger(request, folder)
            return _visit(ledger, {} if space else {t.name: t for t in map(ledger.recognise, trials)})

        _check_launchers(trials, is_search=bool(space))
        with folder.sweeping():
            ledger = Ledger(request, folder, SweepMirror.of(base, folder))
            if ledger.record.trials and ledger.record.is_search != bool(space):
                raise UsageError(f"{folder} holds another kind of sweep. Choose a new --run_dir.")
            ledger.record.is_search = bool(space)
            ledger.record.metric, ledger.record.direction = plan.sweep.metric, plan.sweep.direction
            if not space:
                return _train(ledger, [ledger.recognise(trial) for trial in trials])
            (data,) = data_check.of_configs([trials[0].spec])
            Search(expander, space, ledger, data.inputs).run(request.jobs)
            return ledger.conclude(list(ledger.record.trials))


def run_stored(request: Request, folder: RunDirectory) -> Result:
    """Carries out a request that names a sweep's directory and no gin file, from the trials' frozen configs."""
    ledger = Ledger(dataclasses.replace(request, restart=False), folder)
    if not (request.trains or request.mode == "check"):
        return _visit(ledger, {})
    if ledger.record.is_search:
        raise UsageError("To carry on or check a search, name its gin file too.")
    trials = []
    for entry in ledger.record.trials.values():
        with spec.load(request.stored_source(folder.path / entry.config), experiment.COMPONENT) as checked:
            trials.append(Trial(entry.name, entry.settings, checked))
    if request.mode == "check":
        return _check(trials, is_search=False)
    _check_launchers(trials, is_search=False)
    with folder.sweeping():
        return _train(Ledger(request, folder, SweepMirror.of(trials[0].spec, folder) if trials else None), trials)


def _train(ledger: Ledger, trials: list[Trial]) -> Result:
    if len({trial.name for trial in trials}) < len(trials):
        trials = [dataclasses.replace(trial, name=f"{trial.name}-{trial.identity[:6]}") for trial in trials]
    unfinished = _unfinished(ledger, trials)
    ledger.begin()
    if ledger.mirror:  # What it has brought back may be finished.
        unfinished = _unfinished(ledger, unfinished)
    busy = {trial.name for trial in unfinished if ledger.run(trial.name).has_trainer()}
    jobs = {trial.name: ledger.enter(trial) for trial in trials}
    ledger.save()
    console.log_to_file(ledger.folder.logs / "sweep.log")
    for trial in trials:
        ledger.describe_for_tensorboard(trial)
    due = [trial for trial in unfinished if trial.name not in busy]
    elsewhere = f", {len(busy)} running elsewhere" if busy else ""
    log.info("%d trials: %d to run, %d finished%s.", len(trials), len(due), len(trials) - len(unfinished), elsewhere)
    signals.check()
    if due and due[0].spec.launchers:
        _submit(ledger, [(trial.spec.launchers[0](), jobs[trial.name]) for trial in due])
        return {}
    return _run_here(ledger, [jobs[trial.name] for trial in due], list(jobs))


def _unfinished(ledger: Ledger, trials: list[Trial]) -> list[Trial]:
    found = data_check.of_finished([(ledger.run(trial.name), trial.spec) for trial in trials], ledger.request)
    ledger.doubts += [doubt for data in found for doubt in data.doubts]
    return [trial for trial, data in zip(trials, found, strict=True) if not ledger.is_finished(trial, data.inputs)]


def _submit(ledger: Ledger, jobs: list[tuple[Slurm, Job]]) -> None:
    """The jobs of an array share their resources, so trials that ask for others get an array of their own."""
    at_once = ledger.request.jobs if ledger.request.jobs > 1 else None
    arrays: dict[str, tuple[Slurm, list[Job]]] = {}
    for slurm, job in jobs:
        arrays.setdefault(repr(slurm), (slurm, []))[1].append(job)
    for slurm, own in arrays.values():
        slurm.launch_array(own, ledger.folder, at_once)


def _visit(ledger: Ledger, trials: dict[str, Trial]) -> Result:
    """Evaluates or exports `trials`. Given none, it takes each recorded trial, with its own config and the bindings."""
    request, jobs = ledger.request, []
    if request.mode == "predict":
        raise UsageError("--mode=predict takes one run. Name a trial's directory with --run_dir.")
    expected = request.watches and ledger.folder.has_trainer()
    bindings = () if request.gin_files else tuple(request.bindings)
    for name in trials or [entry.name for entry in ledger.record.trials.values() if entry.outcome != "pruned"]:
        run = ledger.run(name)
        if name not in ledger.record.trials or not (run.exists() or expected):
            log.warning("The trial %s has not been trained, and is left out.", name)
        elif trials:
            jobs.append(ledger.enter(trials[name]))
        else:
            jobs.append(
                Job(None, run.path, request.mode, request.checkpoint, False, request.eval_timeout, None, bindings)
            )
    if not jobs:
        raise UsageError(f"No trial of {ledger.folder} has been trained.")
    return _run_here(ledger, jobs, [job.run_dir.name for job in jobs])


def _run_here(ledger: Ledger, jobs: list[Job], names: list[str]) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        with pool.Pool(ledger.request.jobs, len(jobs)) as slots:
            slots.run_all(
                [dataclasses.replace(j, result_file=Path(scratch, j.run_dir.name)) for j in jobs], ledger.note_end
            )
        ledger.results = {path.name: json.loads(path.read_bytes()) for path in Path(scratch).iterdir()}
    return ledger.conclude(names)


def _check(trials: list[Trial], is_search: bool) -> Result:
    rows = {trial.name: "  ".join(f"{key} = {text}" for key, text in trial.settings.items()) for trial in trials}
    console.show(f"{len(trials)} {'corners of the search' if is_search else 'trials'}\n{console.columns(rows)}")
    log.info("Every config is valid. Trying %s.", trials[0].name)
    first = trials[0].spec
    source = dataclasses.replace(syntax.read([], [first.text(defaults=False)]), code=first.stored_code)
    with spec.load(source, experiment.COMPONENT) as checked:
        return check(checked)


def _check_launchers(trials: list[Trial], is_search: bool) -> None:
    launchers = [factory() for trial in trials for factory in trial.spec.launchers]
    if not all(isinstance(launcher, Slurm) for launcher in launchers):
        raise UsageError("A sweep runs each trial in one process. Use --jobs=N instead of local_workers.")
    if launchers and is_search:
        raise UsageError("A search chooses each trial from those before it, so it cannot be a job array. Use --jobs=N.")
    if launchers and (local := [trial.name for trial in trials if not trial.spec.launchers]):
        raise UsageError(f"Some trials have slurm settings, and {local[0]} has none. Include slurm.gin for all.")
    for trial in trials:
        allocation.check(trial.spec)


def _evaluates_while_training(trial: Trial) -> bool:
    arguments = trial.spec.root.arguments
    return any(name in arguments and arguments[name].value for name in ("eval_every", "eval_every_epochs"))
