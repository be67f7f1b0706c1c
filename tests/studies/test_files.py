"""What a study's files expand to, and what is refused before anything starts."""

import re
from pathlib import Path

import pytest

import expkit
from expkit.runs.options import Options
from expkit.studies import files, plan
from tests.studies import fakes, project
from tests.studies.project import replace


@pytest.fixture(autouse=True)
def written(world):
    fakes.write()
    project.write()


def planned(*bindings, file="paper.gin"):
    with plan.imported(files.read([file], bindings), fakes.Adding) as planner:
        return {node.name: node for node in planner.plan(Options(), planner.default_folder()).nodes}


def value(node, key):
    return node.trial.spec.settings[key]["value"]


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("second.gin", "'first.gin'", "'frist.gin'", "second.gin:3: there is no gin file 'frist.gin'"),
        (
            "second.gin",
            "'first.gin'",
            "'second.gin'",
            "second.gin:3: these files need each other: second.gin -> second.gin",
        ),
        (
            "first.gin",
            "sweep.metric",
            "study.after = {'X': 'final.gin'}\nsweep.metric",
            "first.gin -> final.gin -> first.gin",
        ),
        ("second.gin", "'first.gin'", "'first.gin', 'SPARE': 'first.gin'", "second.gin:3: SPARE has no effect"),
        (
            "first.gin",
            "sweep.metric = 'error'\nsweep.direction = 'max'",
            "",
            "final.gin:2: study.after_best needs sweep.metric",
        ),
        ("final.gin", "study.", "Experiment.batch_size = 0\nstudy.", "final.gin:2: Experiment.batch_size"),
        ("final.gin", "after_best", "after_bset", "final.gin:2: study has no parameter 'after_bset'"),
        (
            "paper.gin",
            "study.",
            "LEARNING_RATE = 1\nstudy.",
            "paper.gin:1: LEARNING_RATE has no effect, since paper.gin only",
        ),
        ("paper.gin", "['second.gin', 'final.gin']", "'second.gin'", "paper.gin:1: study.parts"),
        ("second.gin", "study.", "sweep.grid = {'PARENT': ['a']}\nstudy.", "second.gin:4: PARENT is swept too"),
    ],
)
def test_a_mistake_is_refused_with_its_file_and_line(file, old, new, message):
    replace(file, old, new)
    with pytest.raises(expkit.UsageError, match=re.escape(message)):
        expkit.run("paper.gin")
    assert not list(Path().glob("runs/*"))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("secnod:LEARNING_RATE=1", "no stage 'secnod'. Did you mean 'second'?"),
        ("*:SPARE=1", "SPARE has no effect in any stage"),
        ("*:sweep.folds=3", "no stage sets it"),
        ("second:PARENT='x'", "PARENT has no effect, since"),
        ("first:LEARNING_RATE=1", "sweeps it"),
        ("LEARNING_RATE=1", '"*:LEARNING_RATE=..." for all'),
    ],
)
def test_a_binding_for_a_stage_takes_effect_or_fails(flag, message):
    with pytest.raises(expkit.UsageError, match=re.escape(message)):
        planned(flag)


def test_a_binding_reaches_its_stage_or_every_stage_in_which_it_takes_effect():
    nodes = planned("*:LEARNING_RATE=0.5", "*:task.line.gain=2", "second:Experiment.batch_size=4")
    first, second = nodes["first/LEARNING_RATE=0.01"], nodes["second/LEARNING_RATE=0.01"]
    assert [value(node, "Experiment.learning_rate") for node in (first, second)] == ["0.01", "0.5"]
    assert [value(node, "Experiment.batch_size") for node in (first, second)] == ["8", "4"]
    assert value(first, "task.line.gain") == "2.0"
    assert value(second, "task.tune.parent") == repr(str(Path("runs/paper/first/LEARNING_RATE=0.01").absolute()))
    with pytest.raises(expkit.UsageError, match="this config is no study"):
        expkit.run("first.gin", "first:LEARNING_RATE=1")


def test_a_stage_with_its_own_seeds_does_not_inherit_one():
    nodes = planned("first:sweep.seeds=[5]", "second:sweep.seeds=2", "first:sweep.grid=None")
    assert {name: value(node, "Experiment.seed") for name, node in nodes.items() if "second" in name} == {
        f"second/first.Experiment.seed=5,Experiment.seed={seed}": str(seed) for seed in (0, 1)
    }


def test_runs_of_two_parents_pair_up_by_ancestors_seed_and_fold():
    replace("tuning.py", "parent: Path)", "parent: Path, other: Path | None = None)")
    both = "task.tune.other = %OTHER\nstudy.after = {'PARENT': 'first.gin', 'OTHER': 'second.gin'}\nsweep.folds = 2"
    Path("both.gin").write_text(f"include 'child.gin'\n{both}")
    flags = ("first:sweep.seeds=2", "first:sweep.folds=2", "second:sweep.folds=2")
    children = [node for node in planned(*flags, file="both.gin").values() if node.stage.name == "both"]
    assert len(children) == 8
    for node in children:
        first, second = node.parents
        assert second.parents == (first,)
        for key in ("Experiment.seed", "dataset.cross_validation.fold"):
            assert value(node, key) == value(first, key) == value(second, key)
    with pytest.raises(expkit.UsageError, match="has other folds"):
        planned("first:sweep.folds=3", file="both.gin")


def test_a_case_has_a_name_and_includes_a_file():
    Path("adam.gin").write_text("Experiment.optimizer = @optimizer.adam\noptimizer.adam.beta_1 = 0.5\n")
    cases = "[{'name': 'plain', 'Experiment.batch_size': 4}, {'include': 'adam.gin'}, {'name': 'logs', 'line.gain': 3}]"
    Path("cases.gin").write_text(f"include 'line.gin'\nsweep.cases = {cases}\n")
    nodes = planned(file="cases.gin")
    assert [name.partition("-")[0] for name in nodes] == ["plain", "adam", "logs"]
    assert "logs" not in nodes
    assert (value(nodes["adam"], "optimizer.adam.beta_1"), value(nodes["plain"], "Experiment.batch_size")) == (
        "0.5",
        "4",
    )
    replace("adam.gin", "adam.beta_1", "adamw.beta_1")
    with pytest.raises(expkit.UsageError, match=r"adam.gin:2: optimizer.adamw.beta_1 has no effect"):
        planned(file="cases.gin")


def test_a_macro_called_name_is_still_swept_as_one():
    Path("cases.gin").write_text("include 'line.gin'\nname = 1\nline.gain = %name\nsweep.cases = [{'name': 2}]\n")
    assert value(planned(file="cases.gin")["name=2"], "task.line.gain") == "2.0"
