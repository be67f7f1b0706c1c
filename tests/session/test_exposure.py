"""What weights remember of their examples, through checkpoints, parents and teachers, and what may choose."""

import json
import shutil
from pathlib import Path

import pytest

import expkit
from expkit import UsageError, experiment
from expkit.config import spec, syntax
from expkit.runs import choosing, origin
from expkit.session.exposure import Exposure
from expkit.session.sources import Sources
from tests.runs_on_disk import csv_rows
from tests.training.short_runs import EAGER

pytestmark = pytest.mark.bare

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = [EAGER, "Experiment.train_steps = 2", "Experiment.batch_size = 4", "Experiment.eval_batch_size = 64"]
CONFIG = """
Experiment.task = @task.classification
task.classification.encoder = @model.mlp
model.mlp.widths = [4]
Experiment.train_data = @train/dataset.digits
Experiment.eval_data = {'eval': @eval/dataset.digits}
eval/dataset.digits.split = 'train[:100]'
"""


def run(name, split, *bindings, **options):
    Path("small.gin").write_text(CONFIG + "\n".join(SMALL))
    return expkit.run("small.gin", [f"train/dataset.digits.split = '{split}'", *bindings], run_dir=name, **options)


def child_of(parent):
    return [
        "classification.encoder = None",
        "classification.pretrained = @model.from_run",
        f"model.from_run.run_dir = '{parent}'",
    ]


def counts(result):
    return [result.get(f"eval/{name}") for name in ("examples", "left_out", "seen")]


@pytest.fixture(scope="module")
def ancestors(tmp_path_factory):
    """A grandparent that saw images 0 to 9 without labels, and its child, which saw 10 to 29 with them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root := tmp_path_factory.mktemp("ancestors"))
        own = ["train/dataset.digits.split = 'train[:10]'", "simclr.probe = False", "simclr.encoder = @model.mlp"]
        expkit.run("simclr.gin", [*SMALL, *own, "model.mlp.widths = [4]"], "train", "grandparent")
        assert counts(run("parent", "train[10:30]", *child_of("grandparent"))) == [70, 30, None]
        shutil.rmtree("grandparent")
    return root


@pytest.mark.slow
def test_a_child_leaves_out_what_every_ancestor_saw_even_once_they_are_gone(ancestors, workdir, capsys):
    shutil.copytree(ancestors / "parent", "parent")
    child = "child", "train[95:200]", *child_of("parent")
    assert counts(run(*child)) == [65, 35, None]
    listed = csv_rows("child/details/step-2/eval/left_out.csv")
    assert [int(row["example"]) for row in listed] == [*range(30), *range(95, 100)]
    assert "eval/left_out" in capsys.readouterr().out

    shutil.rmtree("parent")
    assert counts(run(*child, "Experiment.score_seen = 'unlabelled'")) == [75, 25, 10]
    assert counts(run(*child, "Experiment.score_seen = 'all'")) == [100, 0, 35]
    assert len(json.loads(Path("child/run.json").read_text())["attempts"]) == 1
    expkit.run(mode="report", run_dir="child")
    assert "counts 35 seen" in Path("child/table.tex").read_text()


@pytest.mark.slow
def test_a_student_leaves_out_what_its_teacher_saw(ancestors, workdir):
    splits = ["train/dataset.digits.split = 'train[200:300]'", "eval/dataset.digits.split = 'train[:100]'"]
    result = expkit.run(
        EXAMPLES / "distillation.gin", [*SMALL, *splits, f"TEACHER = '{ancestors}/parent'"], run_dir="s"
    )
    assert counts(result) == [70, 30, None]


@pytest.mark.slow
def test_weights_remember_the_data_from_before_a_change(workdir):
    run("run", "train[:20]", mode="train")
    assert counts(run("run", "train[50:60]", "Experiment.train_steps = 4", allow_changes=True)) == [70, 30, None]


@pytest.mark.slow
def test_a_lost_list_is_worked_out_again_or_else_the_score_is_marked(ancestors, workdir, capsys):
    run("plain", "train[:20]", mode="train")
    shutil.rmtree("plain/seen")
    assert counts(run("child", "train[200:300]", *child_of("plain"))) == [80, 20, None]

    shutil.copytree(ancestors / "parent", "orphan", ignore=shutil.ignore_patterns("seen"))
    result = run("other", "train[200:300]", *child_of("orphan"))
    assert counts(result) == pytest.approx([80, 20, float("nan")], nan_ok=True)
    assert "may count seen examples" in capsys.readouterr().out


@pytest.mark.slow
def test_a_reference_set_counts_as_seen(workdir):
    reference = [
        "Experiment.reference_data = {'bank': @bank/dataset.digits}",
        "bank/dataset.digits.split = 'train[:40]'",
    ]
    metric = ["Experiment.metrics = [@metric.knn]", "metric.knn.reference = 'bank'"]
    assert counts(run("run", "train[200:300]", *reference, *metric)) == [60, 40, None]


def test_a_set_of_which_nothing_is_left_is_refused_before_training(ancestors, workdir):
    with pytest.raises(UsageError, match=r"Nothing of the evaluation set 'eval'.*score_seen = 'all'"):
        run("run", "train", mode="train")
    with pytest.raises(UsageError, match=r"Nothing of the evaluation set 'eval'.*score_seen = 'unlabelled'"):
        run("run", "train[200:]", "eval/dataset.digits.split = 'train[:20]'", *child_of(ancestors / "parent"))
    assert not Path("run").exists()


OWN = """
import numpy as np
import expkit

@expkit.register("dataset")
def own(split: str = "train", file: __import__("pathlib").Path | None = None, is_test: bool = False):
    return expkit.data.ArraySource({"x": np.arange(4.0)}, is_test=is_test)
"""


@pytest.mark.parametrize(
    ("bindings", "is_test"),
    [
        (["eval/dataset.own.split = 'validation'"], False),
        (["eval/dataset.own.split = 'contest'"], False),
        (["eval/dataset.own.split = 'test[:10%]'"], True),
        (["eval/dataset.own.file = 'TestSet.csv'"], True),
        (["eval/dataset.own.file = 'test/validation.csv'"], False),
        (["dataset.own.file = 'blood_test.csv'"], False),
        (["eval/dataset.own.is_test = True"], True),
        (["SET = @dataset.subset", "subset.source = @dataset.digits", "digits.split = 'test'"], True),
        (["SET = @dataset.corruption_suite", "corruption_suite.source = @dataset.digits"], False),
        (["SET = @dataset.corruption_suite", "corruption_suite.source = @digits", "digits.split = 'test'"], True),
    ],
)
def test_a_set_is_a_test_split_whatever_it_is_called(workdir, bindings, is_test):
    Path("own.py").write_text(OWN)
    base = ["import own", "Experiment.task = @task.classification", "Experiment.train_data = @dataset.own"]
    Path("own.gin").write_text("\n".join([*base, "SET = @eval/dataset.own", "Experiment.eval_data = {'eval': %SET}"]))
    with spec.load(syntax.read(["own.gin"], bindings), experiment.COMPONENT) as checked:
        assert set(origin.sets_of(Sources(checked.root()).evaluation_inputs).values()) == {is_test}


def test_a_metric_belongs_to_its_set_its_suite_or_the_main_set():
    sets = {"eval": False, "final": True, "corrupted.fog": True, "shifted.fog": False}
    tests = ["final/loss", "test/loss", "corrupted/loss", "corrupted.fog/loss", "size=8-abc:test/loss"]
    others = ["loss", "eval/loss", "kind/accuracy", "shifted/loss", "train/loss"]
    assert [name for name in (*tests, *others) if choosing.is_test(name, sets)] == tests
    assert [name for name in others if choosing.is_test(name, sets | {"eval": True})] == others[:3]


ON_TEST = "eval/dataset.digits.split = 'test'"


@pytest.mark.parametrize("action", ["keep_best", "early_stopping", "reduce_on_plateau"])
def test_no_action_watches_a_test_split(workdir, action):
    bindings = [f"Experiment.actions = [@action.{action}]", f"{action}.metric = 'loss'", "Experiment.eval_every = 1"]
    with pytest.raises(UsageError, match=f"action.{action}.metric is 'loss', whose set is a test split"):
        run("run", "train[:20]", ON_TEST, *bindings)


@pytest.mark.slow
def test_an_action_that_can_steer_is_not_shown_test_scores(workdir):
    Path("peek.py").write_text(
        "import expkit\n@expkit.register('action', 'peek')\nclass Peek(expkit.Action):\n"
        "    def __call__(self, results, control):\n"
        "        if control.step and not any(name.startswith('eval/') for name in results): results['eval/loss']\n"
    )
    with pytest.raises(UsageError, match="'eval/loss', whose set is a test split"):
        run("run", "train[:20]", ON_TEST, "import peek", "Experiment.actions = [@peek]", "Experiment.eval_every = 1")


@pytest.mark.slow
@pytest.mark.parametrize(
    "how", ["sweep.grid = {'Experiment.seed': [0, 1]}", "sweep.search = {'Experiment.seed': [0, 1]}"]
)
def test_no_sweep_ranks_by_a_test_split(cli, how):
    Path("sweep.gin").write_text("\n".join([CONFIG, ON_TEST, how, "sweep.metric = 'loss'", "sweep.direction = 'min'"]))
    assert "sweep.metric is 'loss', whose set is a test split" in cli("--gin_file=sweep.gin", code=2).stderr
    assert not list(Path().rglob("run.json"))


def test_a_test_split_is_scored_without_the_examples_of_validation():
    sets = "Experiment.eval_data = {'eval': @eval/dataset.digits, 'test': @test/dataset.digits}"
    bindings = [CONFIG.replace("Experiment.eval_data", "#"), sets, "test/dataset.digits.split = 'train[90:120]'"]
    with spec.load(syntax.read([], bindings), experiment.COMPONENT) as checked:
        exposure = Exposure(checked, sources := Sources(checked.root()), "nothing")
        left_out = [exposure.scored(name, source).left_out.tolist() for name, source, _ in sources.evaluation]
    assert left_out == [[], list(range(10))]
