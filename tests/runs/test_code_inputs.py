"""Which edits of the user's code concern training, and which only evaluation. Nothing here trains."""

import importlib
import shutil
import sys
from pathlib import Path

import pytest

from expkit import experiment, registry
from expkit.config import spec, syntax
from expkit.runs import origin

OWN = """
import expkit
import reach_constants

TRAINED, SCORED, SHARED = 1, 2, 3
LIMIT = 4
BOTH = 5


def for_scores():
    return LIMIT + BOTH + 6


@expkit.register("dataset")
def reach_data():
    return 7


@expkit.register("dataset")
def reach_held_out():
    return 8


@expkit.register("metric", "reach_count")
class Count(expkit.Metric):
    def result(self):
        return for_scores() + 9


@expkit.register("task", "reach")
class Reach(expkit.Task):
    def loss(self, model, batch, step):
        return BOTH + reach_constants.WEIGHT + 10

    def evaluate(self, model, batch, rng):
        return reach_constants.SCALE + 11
"""
FILES = {"reach_own.py": OWN, "reach_constants.py": "WEIGHT = 12\nSCALE = 13\n"}
CONFIG = ["import reach_own", "Experiment.task = @task.reach", "Experiment.train_data = @dataset.reach_data"]
SCORED = ["Experiment.eval_data = {'eval': @dataset.reach_held_out}", "Experiment.metrics = [@metric.reach_count]"]


@pytest.fixture(autouse=True)
def files(workdir):
    write(FILES)
    yield
    forget("reach_own", "reach_tally", "reach_lab")


def forget(*modules):
    registry.forget(modules)
    for name in modules:
        sys.modules.pop(name, None)
    importlib.invalidate_caches()


def write(texts):
    for name, text in texts.items():
        Path(name).write_text(text)


def inputs(*bindings):
    with spec.load(syntax.read([], [*CONFIG, *bindings]), experiment.COMPONENT) as checked:
        return origin.of_config(checked)


def changed(before, after):
    return [change.key for change in origin.differences(before, after)]


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ("= 1,", "= 0,", "code of reach_own"),
        ("BOTH = 5", "BOTH = 0", "code of reach_own"),
        ("return 7", "return 0", "code of reach_own"),
        ("+ 10", "+ 0", "code of reach_own"),
        ("= 12", "= 0", "code of reach_constants"),
        ("LIMIT = 4", "LIMIT = 0", "evaluation code of reach_own"),
        ("+ 6", "+ 0", "evaluation code of reach_own"),
        ("return 8", "return 0", "evaluation code of reach_own"),
        ("+ 9", "+ np.pi\nimport numpy as np", "evaluation code of reach_own"),
        ("+ 11", "+ 0", "evaluation code of reach_own"),
        ("= 13", "= 0", "evaluation code of reach_constants"),
    ],
)
def test_an_edit_belongs_to_what_reaches_it(old, new, key):
    before = inputs(*SCORED)
    write({name: text.replace(old, new) for name, text in FILES.items()})
    assert changed(before, inputs(*SCORED)) == [key]


@pytest.mark.parametrize(
    "loss", ["self.evaluate(model, batch, step)", "getattr(self, 'eval' + 'uate')(model, batch, step)"]
)
def test_evaluation_code_that_training_may_call_counts_for_training(loss):
    write({"reach_own.py": (own := OWN.replace("+ 10", f"+ {loss}"))})
    before = inputs(*SCORED)
    write({"reach_own.py": own.replace("+ 11", "+ 0")})
    assert changed(before, inputs(*SCORED)) == ["code of reach_own"]


def test_scores_that_steer_make_their_code_a_training_input():
    steered = [*SCORED, "Experiment.actions = [@action.early_stopping]", "early_stopping.metric = 'count'"]
    before = origin.for_training(inputs(*steered))
    write({"reach_own.py": OWN.replace("+ 9", "+ 0")})
    assert changed(before, origin.for_training(inputs(*steered))) == ["evaluation code of reach_own"]


def test_adding_an_evaluation_or_a_module_of_metrics_changes_no_training_input():
    before = origin.for_training(inputs())
    tally = "import expkit\nONE = int('1')\n@expkit.register('metric')\ndef reach_tally():\n    return ONE\n"
    write({"reach_tally.py": tally})
    added = [SCORED[0], "import reach_tally", "Experiment.metrics = [@metric.reach_tally]"]
    first = inputs(*added)
    assert changed(before, origin.for_training(first)) == []
    write({"reach_tally.py": tally.replace("'1'", "'22'")})
    assert changed(first, inputs(*added)) == ["evaluation code of reach_tally"]


@pytest.mark.parametrize(
    ("kind", "binding", "key"),
    [
        ("optimizer", "Experiment.optimizer = @optimizer.reach_lab", "code of reach_lab"),
        ("metric", "Experiment.metrics = [@metric.reach_lab]", "evaluation code of reach_lab"),
    ],
)
def test_an_installed_package_counts_with_all_its_files(workdir, monkeypatch, kind, binding, key):
    def installed(table):
        shutil.rmtree(package := workdir / "site-packages/reach_lab", ignore_errors=True)
        package.mkdir(parents=True)
        source = f"import expkit\n@expkit.register({kind!r})\ndef reach_lab(rate=1):\n    return rate\n"
        write({package / "__init__.py": source, package / "table.txt": table})
        forget("reach_lab")
        return inputs("import reach_lab", binding)

    monkeypatch.syspath_prepend(workdir / "site-packages")
    first = installed("1")
    assert changed(first, installed("1")) == []
    assert changed(first, installed("2")) == [key]


def test_a_config_does_not_depend_on_where_expkit_defines_a_component():
    assert not syntax.read([], ["import expkit.data.corruptions"]).imports
