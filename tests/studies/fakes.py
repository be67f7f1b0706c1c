"""A job that adds numbers where a real one would train, and engines that run it in this process.

The job stores real records, origins and results, so everything above it works as it does on real runs.
"""

import dataclasses
import json
import math
import pickle
import random
import re
from pathlib import Path

import optuna
import pytest

from expkit import RunError, experiment, report
from expkit.commands import study
from expkit.config import spec
from expkit.engines import slurm
from expkit.engines.engine import Ended, Handle
from expkit.errors import Diverged, ExpkitError
from expkit.jobs.job import Data, Job, isolated
from expkit.runs import checkpoints, continuing, history, origin, out_of_fold, rungs, set_aside
from expkit.runs.files import Files
from expkit.runs.mirror import Mirror
from expkit.runs.record import Record
from expkit.runs.results import Results
from expkit.storage import atomic
from expkit.studies import hparams, search

METHOD = """
from pathlib import Path

import expkit

GAIN = {gain}


@expkit.register("dataset")
def number(path: Path):
    return float(path.read_text())


@expkit.register("task")
def adding(parent: Path | None = None):
    return GAIN
"""

BASE = """import method
Experiment.task = @task.adding
Experiment.train_data = @train/dataset.number
train/dataset.number.path = 'train.txt'
Experiment.eval_data = {'eval': @eval/dataset.number}
eval/dataset.number.path = 'eval.txt'
RATE = 1
Experiment.learning_rate = %RATE
Experiment.train_steps = 2
"""


def write(gain=1.0, data=1.0, target=5.0, **gin_files):
    """Writes the project. Each of `gin_files` includes base.gin, unless it lists parts."""
    Path("method.py").write_text(METHOD.format(gain=gain))
    Path("train.txt").write_text(str(data))
    Path("eval.txt").write_text(str(target))
    Path("base.gin").write_text(BASE)
    for name, text in gin_files.items():
        Path(f"{name}.gin").write_text(text if "study.parts" in text else f"include 'base.gin'\n{text}\n")


def weight_after(rate, parent=0.0, steps=2, seed=0, gain=1.0, data=1.0):
    """What `Adding` must arrive at. Its `eval/loss` is the distance from the number in eval.txt."""
    return parent + seed / 100 + steps * rate * gain * data


def weight_of(run):
    folder = max(Path(run, "checkpoints").glob("ckpt-*"), key=checkpoints.step_of)
    return json.loads((folder / "variables.json").read_text())


class Killed(BaseException):
    """Ends a command as SIGKILL would: no handler of errors sees it."""


class _Signalled(ExpkitError):
    exit_code = -9


@dataclasses.dataclass
class World:
    """What the fakes share with a test.

    Attributes:
        fails: Says whether the job in a directory is to fail after its first step.
        dies: Says whether it is to be killed there, and to leave no word of that.
        steps: The directory of each step that any job has trained, in order.
        submitted: Each `sbatch` call's settings and number of jobs.
    """

    chance: random.Random = dataclasses.field(default_factory=lambda: random.Random(0))
    fails: object = lambda path: False
    dies: object = lambda path: False
    steps: list = dataclasses.field(default_factory=list)
    most_running: int = 0
    most_queued: float = math.inf
    submitted: list = dataclasses.field(default_factory=list)
    queue: dict = dataclasses.field(default_factory=dict)
    codes: dict = dataclasses.field(default_factory=dict)
    databases: dict = dataclasses.field(default_factory=dict)

    def database(self, folder, name):
        if not (path := folder.path / name).exists():
            path.write_text(str(len(self.databases)))
        return self.databases.setdefault(path.read_text(), optuna.storages.InMemoryStorage())

    def trained(self):
        """Returns the runs that have trained since the last call, each by its last two folders."""
        names, self.steps = ["/".join(path.parts[-2:]) for path in dict.fromkeys(self.steps)], []
        return names

    def sbatch(self, settings, work, output, name, at_once=None):
        if len(self.queue) + len(work) > self.most_queued:
            raise slurm._TooMany("Slurm refused the job: QOSMaxSubmitJobPerUserLimit")
        self.submitted.append((settings, len(work)))
        ids = [f"{len(self.submitted)}_{index}" for index in range(len(work))]
        dependency = (settings.options or {}).get("dependency", "")
        self.queue |= {own: (dependency, pickle.dumps(job)) for own, job in zip(ids, work, strict=True)}
        return ids

    def drain(self):
        """Runs the queue in any order that its dependencies allow. Returns the error of the last job, if any."""
        error = None
        while self.queue:
            waiting = {*self.queue, *(own.partition("_")[0] for own in self.queue)}
            free = [own for own, (after, _) in self.queue.items() if not waiting & set(re.split("[:,]", after))]
            after, work = self.queue.pop(own := self.chance.choice(free))
            self.codes[own], error = 1, None
            if not (after.startswith("afterok") and any(map(self.codes.get, after.partition(",")[0].split(":")))):
                try:
                    pickle.loads(work)()
                    self.codes[own] = 0
                except ExpkitError as raised:
                    error = raised
        return error


_world = World()


class Adding(Job):
    @classmethod
    def root(cls):
        return experiment.COMPONENT

    @classmethod
    def data_of(cls, specs, divided_by, known):
        return [_data(checked) for checked in specs]

    @classmethod
    def check(cls, spec):
        pass

    def __call__(self):
        with isolated():
            return self.run()

    def run(self):
        if self.options.mode == "export":
            self.directory.saved_model.mkdir(parents=True)
            return {}
        with spec.load(self.source(), self.root()) as checked, self.directory.locked():
            self._train(checked)
            if mirror := Mirror.of(checked, self.directory):
                mirror.push()
        return {}

    def _train(self, checked):
        run, settings = self.directory, checked.root()
        record = Record.read(run) if run.exists() else Record()
        parents = {key: entry for key, entry in Files(checked).inputs().items() if origin.is_parent(entry)}
        inputs = origin.of_config(checked) | _data(checked).inputs | parents
        weights, changes = record.training, []
        if record.step:
            has_steps_left = record.step < settings.train_steps
            changes = continuing.accepted_changes(
                run, record, weights, inputs, has_steps_left, self.options.allow_changes
            )
        weights = weights.continued(record.step, inputs, changes, "")
        set_aside.other_evaluations(Results(run), origin.for_evaluation(inputs), record)
        record.begin_attempt(record.step, {"pid": len(_world.steps)})
        record.settings, record.origin, record.total_steps = checked.settings, weights.as_json(), settings.train_steps
        for config in (run.config, run.operative_config):
            atomic.write_text(config, checked.text(defaults=False))
        record.write(run)

        parent = settings.task.arguments["parent"].value
        weight = weight_of(run.path) if record.step else (weight_of(parent) if parent else 0) + settings.seed / 100
        data, target = (float(Path(name).read_text()) for name in ("train.txt", "eval.txt"))
        history.drop_from(run, record.step + 1)
        while record.step < rungs.step_at(self.options.share, record.total_steps):
            if settings.learning_rate >= 10_000:
                record.end_attempt("failed", "The loss is nan.", Diverged())
                record.write(run)
                raise Diverged("The loss is nan.")
            weight, record.step = weight + settings.learning_rate * settings.task() * data, record.step + 1
            weight = weight if weight < 1000 else math.nan
            history.append(run, record.step, {"eval/loss": abs(weight - target)})
            atomic.write_json(checkpoints.path(run, record.step) / checkpoints.MANIFEST, {"origin": record.origin})
            atomic.write_json(checkpoints.path(run, record.step) / "variables.json", weight)
            record.write(run)
            _world.steps.append(run.path)
            if _world.dies(run.path):
                raise _Signalled("it was killed")
            if _world.fails(run.path):
                record.end_attempt("failed", "Told to fail.")
                record.write(run)
                raise RunError("Told to fail.")
        record.end_attempt("completed" if record.step == record.total_steps else "paused")
        record.write(run)
        if self.options.mode == "train_then_eval":
            made_by = {"weights": record.origin, "evaluation": inputs}
            Results(run).write(record.step, {"eval/loss": abs(weight - target)}, {}, made_by)
        if self.fold is not None and record.status == "completed":
            folds = int(checked.settings["dataset.cross_validation.folds"]["value"])
            out_of_fold.store(run, folds, [self.fold], {"fold": [str(self.fold)]})


def _data(checked):
    try:
        training, evaluation = (Path(name).read_text() for name in ("train.txt", "eval.txt"))
    except OSError as error:
        return Data({}, [f"The training data cannot be read: {error}"])
    inputs = origin.of_data(None, 1, training, training) | origin.of_data("eval", 1, evaluation, evaluation)
    origin.mark_set(inputs, "eval", False)
    return Data(inputs, [])


class Engine:
    """Ends one of its jobs at each poll, in any order."""

    is_queue = False

    def __init__(self, width):
        self.width, self._running = width, []

    def has_room(self):
        return len(self._running) < self.width

    def submit(self, job, resources, after=()):
        assert self.has_room() and not after
        assert job.directory.path not in [own.job.directory.path for own in self._running]
        self._running.append(handle := Handle(pickle.loads(pickle.dumps(job))))
        _world.most_running = max(_world.most_running, len(self._running))
        return handle

    def poll(self):
        self._running.remove(handle := _world.chance.choice(self._running))
        try:
            return [Ended(handle, 0, handle.job())]
        except ExpkitError as error:
            return [Ended(handle, error.exit_code, {}, str(error))]

    def cancel(self, handles):
        self._running = [own for own in self._running if own not in handles]

    def close(self):
        pass


@pytest.fixture
def world(workdir, monkeypatch):
    """Has sweeps and studies run `Adding` on `Engine`, or through the Slurm engine on `World.sbatch`."""
    monkeypatch.setitem(globals(), "_world", own := World())
    monkeypatch.setattr(study, "ExperimentJob", Adding)
    monkeypatch.setattr(study, "LocalEngine", Engine)
    monkeypatch.setattr(slurm, "_sbatch", own.sbatch)
    monkeypatch.setattr(slurm, "require_sbatch", lambda: None)
    # The slow parts, which tests of real runs cover.
    monkeypatch.setattr(search, "_storage", own.database)
    monkeypatch.setattr(atomic, "write_json", lambda path, value: atomic.write_text(path, f"{json.dumps(value)}\n"))
    monkeypatch.setattr(report, "refresh", lambda folder: folder / "report.html")
    monkeypatch.setattr(hparams, "describe_all", lambda *arguments: None)
    monkeypatch.setattr(hparams, "write_alone", lambda *arguments: None)
    return own
