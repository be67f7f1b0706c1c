"""What each mode does with a sweep or a study."""

import contextlib
import dataclasses
import importlib
import json
import logging
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from expkit import experiment
from expkit.commands import clean, ensemble, opening, status
from expkit.commands.concluding import conclude
from expkit.commands.request import Request
from expkit.config import spec, syntax
from expkit.errors import UsageError
from expkit.launch.job import Job
from expkit.launch.slurm import Slurm
from expkit.modes import allocation
from expkit.modes.check import check
from expkit.runs import configs
from expkit.runs.directory import RunDirectory
from expkit.runs.mirror import SweepMirror
from expkit.runs.results import Result
from expkit.runs.sweep import FOLD, StudyRecord
from expkit.runtime import console, signals
from expkit.studies import pool, queue, running, submitting
from expkit.studies.files import StageFile, Study
from expkit.studies.ledger import Ledger
from expkit.studies.plan import Plan
from expkit.studies.planner import Planner
from expkit.studies.stage import Node, Stage
from expkit.studies.trials import Trial

log = logging.getLogger(__name__)


def run(request: Request, plan: Plan) -> Result:
    """Carries out a request whose gin files describe a sweep."""
    return run_study(request, Study((StageFile("", plan),)))


def run_study(request: Request, study: Study, tried: Collection[str] | None = None) -> Result:
    """Carries out a request whose gin files describe a study, or a sweep.

    Args:
        tried: In a Slurm job that follows others, the runs that those have had their turn at.
    """
    if study.name and request.trains and request.checkpoint:
        raise UsageError("A study cannot go back to a checkpoint. Name one run with --run_dir.")
    with opening.opened(request, study) as opened, contextlib.ExitStack() as stack:
        if request.mode == "check":
            return _check(opened.planner(scratch=stack.enter_context(tempfile.TemporaryDirectory())))
        folder = opened.folder
        log.info("%s directory: %s", "Study" if study.name else "Sweep", folder)
        if request.mode == "status":
            return status.of_plan(opened.planner())
        if not (request.trains or folder.sweep.exists() or folder.study.exists()):
            raise UsageError(f"There is no {'study' if study.name else 'sweep'} at {folder}.")
        if request.mode == "clean":
            return clean.clean(request, folder, opened.planner)
        if not request.trains:
            return _visit_plan(request, opened)
        stack.enter_context(folder.studying() if study.name else folder.sweeping())
        stack.enter_context(running.without_orphans(folder))
        return _train(request, opened.planner(), opened, tried)


def run_stored(request: Request, folder: RunDirectory) -> Result:
    """Carries out a request that names a sweep's or study's directory and no gin file, from the frozen configs."""
    study = folder if folder.study.exists() else RunDirectory(folder.path.parent)
    if (request.trains or request.mode == "check") and study.study.exists():
        raise UsageError(f"A study is planned from its gin files. Add them: {StudyRecord.read(study).command}")
    if folder.study.exists():
        stages = (RunDirectory(folder.path / name) for name in StudyRecord.read(folder).stages)
        return _visit_stages(request, [(Ledger(request, stage), {}) for stage in stages])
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
        return _try(trials, "trials")
    with folder.sweeping(), running.without_orphans(folder):
        ledger = Ledger(request, folder, SweepMirror.of(trials[0].spec, folder) if trials else None)
        return _train(request, Planner([Stage(None, None, ledger, stored=trials)], folder), None, None)


@dataclasses.dataclass(frozen=True)
class _FollowUp:
    """A Slurm job that plans on from the files as they were at the launch."""

    request: Request
    study: Study
    tried: frozenset[str]
    checkpoint: None = None  # As every job has one.

    def __call__(self) -> None:
        from expkit.commands import runner  # Late, since it imports this module.

        with runner.guest():
            runner.sweeps().run_study(self.request, self.study, self.tried)


def _train(request: Request, planner: Planner, opened: opening.Opened | None, tried: Collection[str] | None) -> Result:
    is_submitted = _check_launchers(planner)
    has_follow_up = bool(opened and (planner.record or any(FOLD in node.trial.settings for node in planner.nodes)))
    if tried is None and (jobs := queue.jobs(planner.folder)):
        raise UsageError(f"Slurm still has jobs of {planner.folder}. Wait, or stop them with: scancel {' '.join(jobs)}")
    planner.begin()
    if opened:
        configs.keep_report_settings(opened.study.report, planner.folder)
    console.log_to_file(planner.folder.logs / ("study.log" if planner.record else "sweep.log"))
    nodes = planner.nodes
    for node in nodes:
        # A sweep leaves a trial to whoever is training it. A study waits for it, since other runs may need it.
        node.is_tried = node.name in (tried or ()) or (not planner.record and node.run.has_trainer())
        if node.name in (tried or ()) and not node.is_done and all(parent.is_done for parent in node.parents):
            node.stage.ledger.note_failed_job(node.trial.name)
    if not all(stage.space for stage in planner.stages):
        _announce(planner, nodes)
    signals.check()

    def follow_up(submitted: list[Node]) -> _FollowUp:
        assert opened
        later = dataclasses.replace(request, run=planner.folder, restart=False, checkpoint=None)
        return _FollowUp(later, opened.frozen(planner), frozenset([*(tried or ()), *(node.name for node in submitted)]))

    if not is_submitted:
        if not all(node.is_done for node in nodes):
            importlib.import_module("expkit.launch.preload")
        running.run(planner, request.jobs)
        # A parent that was trained or evaluated again may have other weights than its finished children started from.
        for _ in planner.stages[1:]:
            if opened and not request.restart and planner.has_outdated_child():
                planner = opened.planner()
                planner.begin()
                running.run(planner, request.jobs)
    elif submitting.submit(planner, request.jobs if request.jobs > 1 else None, follow_up if has_follow_up else None):
        return {}
    return conclude(planner)


def _announce(planner: Planner, nodes: Sequence[Node]) -> None:
    done, busy = sum(node.is_done for node in nodes), sum(node.is_tried and not node.is_done for node in nodes)
    more = f", {busy} running elsewhere" if busy and not planner.record else ""
    if later := [stage.name for stage in planner.stages if not stage.is_closed]:
        more += f". The runs of {' and '.join(later)} depend on results"
    kind = "runs" if planner.record else "trials"
    log.info("%d %s: %d to run, %d finished%s.", len(nodes), kind, len(nodes) - done - busy, done, more)


def _check_launchers(planner: Planner) -> bool:
    """Returns whether Slurm is to train the runs."""
    nodes = [node for stage in planner.stages for node in stage.nodes or stage.examples]
    launchers = [factory() for node in nodes for factory in node.trial.spec.launchers]
    if not all(isinstance(launcher, Slurm) for launcher in launchers):
        raise UsageError("A sweep runs each trial in one process. Use --jobs=N instead of local_workers.")
    if launchers and any(stage.space for stage in planner.stages):
        raise UsageError("A search chooses each trial from those before it, so it cannot be a job array. Use --jobs=N.")
    if launchers and (local := [node.name for node in nodes if not node.trial.spec.launchers]):
        raise UsageError(f"Some trials have slurm settings, and {local[0]} has none. Include slurm.gin for all.")
    for node in nodes:
        allocation.check(node.trial.spec)
    return bool(launchers)


def _visit_plan(request: Request, opened: opening.Opened) -> Result:
    if opened.study.name:
        stages = opened.planner().stages
        chosen = [(Ledger(request, s.ledger.folder), {n.trial.name: n.trial for n in s.nodes}) for s in stages]
        return _visit_stages(request, [(ledger, trials) for ledger, trials in chosen if trials])
    ledger, trials = Ledger(request, opened.folder), opened.sweeps_trials()
    return _visit(ledger, {trial.name: trial for trial in map(ledger.recognise, trials)})


def _visit_stages(request: Request, stages: Sequence[tuple[Ledger, dict[str, Trial]]]) -> Result:
    if request.mode == "predict":
        raise UsageError("--mode=predict takes one run, or one stage with folds. Name its directory with --run_dir.")
    return {
        f"{ledger.folder.path.name}/{key}": value
        for ledger, trials in stages
        if any(ledger.run(name).exists() for name in trials or [entry.name for entry in ledger.record.current()])
        for key, value in _visit(ledger, trials).items()
    }


def _visit(ledger: Ledger, trials: dict[str, Trial]) -> Result:
    """Evaluates or exports `trials`. Given none, it takes each recorded trial, with its own config and the bindings."""
    request, jobs = ledger.request, []
    if request.mode == "predict":
        return ensemble.predict(request, ledger, trials)
    expected = request.watches and ledger.folder.has_trainer()
    bindings = () if request.gin_files else tuple(request.bindings)
    for name in trials or [entry.name for entry in ledger.record.current() if entry.outcome != "pruned"]:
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
    with tempfile.TemporaryDirectory() as scratch:
        with pool.Pool(request.jobs, len(jobs)) as slots:
            slots.run_all(
                [
                    dataclasses.replace(j, result_file=Path(scratch, j.run_dir.name), format=request.format)
                    for j in jobs
                ],
                ledger.note_end,
            )
        ledger.results = {path.name: json.loads(path.read_bytes()) for path in Path(scratch).iterdir()}
    return ledger.conclude([job.run_dir.name for job in jobs])


def _check(planner: Planner) -> Result:
    """Tries the first run of each stage that needs no parent's weights."""
    result: Result = {}
    for stage in planner.stages:
        trials = [node.trial for node in stage.nodes or stage.examples]
        kind = "corners of the search" if stage.space else "trials" if stage.is_planned else "trials for each parent"
        own = _try(trials, f"{kind} in {stage.name}" if stage.name else kind, trains=not stage.needs)
        result |= {f"{stage.name}/{key}" if stage.name else key: value for key, value in own.items()}
    return result


def _try(trials: list[Trial], kind: str, trains: bool = True) -> Result:
    rows = {trial.name: "  ".join(f"{key} = {text}" for key, text in trial.settings.items()) for trial in trials}
    console.show(f"{len(trials)} {kind}\n{console.columns(rows)}")
    for trial in trials:
        allocation.check(trial.spec)
    if not trains:
        log.info("Every config is valid. None is tried, since they need the runs of their parents.")
        return {}
    log.info("Every config is valid. Trying %s.", trials[0].name)
    first = trials[0].spec
    source = dataclasses.replace(syntax.read([], [first.text(defaults=False)]), code=first.stored_code)
    with spec.load(source, experiment.COMPONENT) as checked:
        return check(checked)
