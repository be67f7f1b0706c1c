"""Kills a study's command, one of its runs, or all at once, at random moments, and checks that nothing is lost."""

import collections
import contextlib
import itertools
import os
import random
import signal
import time
from pathlib import Path

from tests.processes import Process
from tests.runs_on_disk import TOY, assert_same_run, load, trials

_TUNING = """
from pathlib import Path

import expkit
from tests.toy import Toy


@expkit.register("task", "tune")
class Tune(Toy):
    def __init__(self, parent: Path):
        super().__init__()
        self.parent = parent

    def initialize(self, model):
        model.set_weights(expkit.load(self.parent).model.get_weights())
"""
_COMMON = f"include {str(TOY)!r}\nExperiment.train_steps = 90\nExperiment.keep_checkpoints = 1\n"
_FILES = {
    "tuning.py": _TUNING,
    "first.gin": _COMMON + "sweep.grid = {'LEARNING_RATE': [0.002, 0.02]}\nsweep.seeds = 2\n"
    "sweep.metric = 'loss'\nsweep.direction = 'min'\n",
    "second.gin": _COMMON + "import tuning\nExperiment.task = @task.tune\ntask.tune.parent = %PARENT\n"
    "study.after_best = {'PARENT': 'first.gin'}\n",
}
_SEARCH = """include 'classify.gin'
task.classification.encoder = @model.mlp
task.classification.augment = None
Experiment.train_steps = 900
Experiment.checkpoint_every_epochs = 10
sweep.search = {'LEARNING_RATE': ('log', 1e-4, 1.0)}
sweep.metric = 'loss'
sweep.trials = 18
sweep.pruning = True
"""


def survive(folder: Path, kills: int, seed: int) -> dict[str, int]:
    """Runs a study of six runs again and again, until it has been killed so often. Returns the count of each kind.

    Raises:
        AssertionError: One ended unlike the study that was left alone, or trained a finished run again.
    """
    for name, text in _FILES.items():
        (folder / name).write_text(text)
    whole, started = _start(folder, "whole"), time.monotonic()
    whole.wait(0)
    patience, chance = (time.monotonic() - started) / 2, random.Random(seed)
    tally: collections.Counter[str] = collections.Counter()
    for number in itertools.count(1):
        study, finished = folder / str(number), {}
        while (command := _start(folder, study.name)) and tally.total() < kills:
            time.sleep(chance.uniform(0, patience))
            if not (kind := _kill(command, chance)):
                break
            tally[kind] += 1
            _require_unchanged(finished, study)
        command.wait(0)
        _require_unchanged(finished, study)
        _compare(study, folder / "whole")
        if tally.total() == kills:
            break
    return {**tally, "studies": number}


def survive_search(folder: Path, kills: int, seed: int) -> dict[str, int]:
    """Kills a search with halving so often, and compares it with the same search on one job, left alone."""
    (folder / "search.gin").write_text(_SEARCH)

    def start(name: str, jobs: int) -> Process:
        flags = "--gin_file=search.gin", f"--jobs={jobs}", f"--run_dir={name}"
        return Process(*flags, cwd=folder, environment={"TF_NUM_INTRAOP_THREADS": "1"})

    started = time.monotonic()
    whole = start("whole", 1).wait(0)
    patience, chance = (time.monotonic() - started) / 4, random.Random(seed)
    tally: collections.Counter[str] = collections.Counter()
    for number in itertools.count(1):
        while (command := start(str(number), 2)) and tally.total() < kills:
            time.sleep(chance.uniform(0, patience))
            if not (kind := _kill(command, chance)):
                break
            tally[kind] += 1
        command.wait(0)
        tables = [own.stdout.rpartition("Trials: ")[2].partition("\nFiles")[0] for own in (command, whole)]
        assert tables[0] == tables[1], tables
        for run in trials(folder / "whole"):
            assert_same_run(folder / str(number) / run.name, run)
        if tally.total() == kills:
            break
    return {**tally, "searches": number}


def _start(folder: Path, name: str) -> Process:
    return Process("--gin_file=second.gin", "--mode=train_then_eval", "--jobs=2", f"--run_dir={name}", cwd=folder)


def _kill(command: Process, chance: random.Random) -> str | None:
    """Returns whom it has killed, or None if the command has ended by itself."""
    try:
        command.send(signal.SIGSTOP)  # So that it neither starts nor collects a run meanwhile.
        children = Path(f"/proc/{command.pid}/task/{command.pid}/children").read_text().split()
    except (ProcessLookupError, FileNotFoundError):
        return None
    kind = chance.choice(["the command", "one run", "everything"]) if children else "the command"
    for child in {"the command": [], "one run": chance.sample(children, bool(children)), "everything": children}[kind]:
        os.kill(int(child), signal.SIGKILL)
    if kind == "one run":  # It would go on with the others, and then exit with 1.
        command.send(signal.SIGCONT)
        time.sleep(0.2)
        with contextlib.suppress(ProcessLookupError):
            command.send(signal.SIGTERM)
        command.wait()
        return kind
    command.kill()
    return kind if command.code else None


def _require_unchanged(finished: dict[Path, int], study: Path) -> None:
    """Adds the last checkpoint and the result of each run that has one to `finished`, with their times."""
    for result in study.glob("*/*/result_90.json"):
        for file in (result, result.with_name("checkpoints") / "ckpt-90/manifest.json"):
            assert finished.setdefault(file, file.stat().st_mtime_ns) == file.stat().st_mtime_ns, file


def _compare(study: Path, whole: Path) -> None:
    runs, expected = ({file.parent.relative_to(root) for file in root.glob("*/*/run.json")} for root in (study, whole))
    assert runs == expected and len(runs) == 6, runs
    for run in runs:
        assert_same_run(study / run, whole / run)
        assert load(study / run / "result.json") == load(whole / run / "result.json"), run
    assert next(study.rglob("table.md")).read_text() == next(whole.rglob("table.md")).read_text()
