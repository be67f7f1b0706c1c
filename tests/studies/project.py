"""A study of lines, whose right results NumPy knows. Each child starts from its parent's weights."""

from pathlib import Path

import pytest

from benchmarks.histories.project import Project, error, weights_after
from tests.runs.line import START
from tests.runs_on_disk import load

TUNING = """
from pathlib import Path

import expkit
from line_task import Line


@expkit.register("task", "tune")
class Tune(Line):
    def __init__(self, parent: Path):
        super().__init__()
        self.parent = parent

    def initialize(self, model):
        model.set_weights(expkit.load(self.parent).model.get_weights())
"""

WAITING = """
import time
from pathlib import Path

import expkit
from expkit.runtime import signals


@expkit.register("action", "hold", operating=True)
class Hold(expkit.Action):
    def __call__(self, results, control):
        while Path(f"hold-{control.run.path.name}").exists() and not signals.received():
            time.sleep(0.01)
        if Path(f"fail-{control.run.path.name}").exists():
            raise ValueError("Told to fail.")
"""

FILES = {
    "holding.py": WAITING,
    "tuning.py": TUNING,
    "common.gin": "include 'line.gin'\nimport holding\nExperiment.actions = [@action.hold]\n",
    "first.gin": """include 'common.gin'
sweep.grid = {'LEARNING_RATE': [0.01, 0.02]}
sweep.metric = 'error'
sweep.direction = 'max'  # So that the best is not the first.
""",
    "child.gin": """include 'common.gin'
import tuning
Experiment.task = @task.tune
task.tune.parent = %PARENT
""",
    "second.gin": "include 'child.gin'\nLEARNING_RATE = 0.03\nstudy.after = {'PARENT': 'first.gin'}\n",
    "final.gin": "include 'child.gin'\nstudy.after_best = {'PARENT': 'first.gin'}\n",
    "paper.gin": "study.parts = ['second.gin', 'final.gin']\n",
}


def write():
    START.write()
    for name, text in FILES.items():
        Path(name).write_text(text)


def replace(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def exact_error(*rates):
    """Returns the error after six steps at each of these rates in turn."""
    lineage = [Project(rate=rate) for rate in rates for _ in range(6)]
    return error(weights_after(lineage), START.evaluation, 1)


def expected(*rates):
    return pytest.approx(exact_error(*rates), rel=1e-4)


def attempts(folder="runs/paper"):
    """Returns how often each run has been started, by its path in the study."""
    records = sorted(Path(folder).glob("*/*/run.json"))
    return {path.parent.relative_to(folder).as_posix(): len(load(path)["attempts"]) for path in records}
