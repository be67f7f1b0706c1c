"""Every shipped sweep and study plans the runs that it should, and its figures are those of its runs."""

import collections
from pathlib import Path

import numpy as np
import pytest

import expkit
from expkit.config.syntax import SHIPPED
from tests.data.tfds_fixture import write_config
from tests.runs_on_disk import csv_rows, exported, load, settings, trials
from tests.shrunk import BRIEF, NO_JITTER, ONE_LAYER, SHRUNK, adapting

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("workdir"), pytest.mark.bare("export")]

ACCURACY, TEST_ACCURACY = "eval/label_top_1_accuracy", "test/label_top_1_accuracy"
# Long enough, and scored on enough images, for settings to differ.
LEARNING = [
    *ONE_LAYER,
    NO_JITTER,
    "Experiment.train_steps=40",
    "Experiment.batch_size=32",
    "model.convnet.pooling='flatten'",
]


def score(run, metric):
    return load(run / "result.json")[metric]


def test_each_has_a_test():
    assert sorted(path.name for path in SHIPPED.glob("sweeps/*.gin")) == ["simclr_grid.gin", "simclr_search.gin"]
    assert sorted(path.name for path in SHIPPED.glob("studies/*.gin")) == sorted(STUDIES)


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("sweeps/simclr_grid.gin", {"": 8}),
        ("studies/simclr_paper.gin", {"pretrain": 6, "linear": 6, "finetune": 18, "scratch": 9}),
    ],
)
def test_at_full_size_it_plans_the_runs_that_the_manual_counts(monkeypatch, file, expected):
    monkeypatch.setattr("expkit.commands.status.of_plan", lambda plan: [node.name for node in plan.nodes])
    assert collections.Counter(name.rpartition("/")[0] for name in expkit.run(file, mode="status")) == expected


def test_the_grid_exports_and_tabulates_the_setting_with_the_best_mean():
    fewer = ["sweep.grid={'LEARNING_RATE': [1e-06, 0.02]}", "report.decimals=3"]
    results = expkit.run("sweeps/simclr_grid.gin", [*LEARNING, *fewer], run_dir="grid", jobs=2)
    runs = {
        (settings(run)["Experiment.learning_rate"], settings(run)["Experiment.seed"]): run for run in trials("grid")
    }
    assert sorted(runs) == [(rate, seed) for rate in ("0.02", "1e-06") for seed in "01"]
    for run in runs.values():
        assert (results[f"{run.name}/global_step"], results[f"{run.name}/{ACCURACY}"]) == (40, score(run, ACCURACY))

    best, other = ([runs[rate, seed] for seed in "01"] for rate in ("0.02", "1e-06"))
    assert min(score(run, ACCURACY) for run in best) > max(score(run, ACCURACY) for run in other)
    assert exported("grid") == best
    percent = [100 * score(run, TEST_ACCURACY) for run in best]
    assert f"**{np.mean(percent):.3f} ± {np.std(percent, ddof=1):.3f}**" in Path("grid/table.md").read_text("utf-8")


def test_the_search_draws_within_its_ranges_and_exports_its_best_trial():
    expkit.run("sweeps/simclr_search.gin", [*LEARNING, "sweep.trials=2"], run_dir="search", jobs=2)
    worse, better = runs = sorted(trials("search"), key=lambda run: score(run, ACCURACY))
    for drawn in map(settings, runs):
        assert 0.001 <= float(drawn["Experiment.learning_rate"]) <= 0.1
        assert 0.1 <= float(drawn["task.simclr.temperature"]) <= 1
        assert drawn["Experiment.optimizer"] in ("@optimizer.adam", "@optimizer.adamw")
    assert score(worse, ACCURACY) < score(better, ACCURACY)
    assert exported("search") == [better]


def everywhere(*bindings):
    return [f"*:{binding}" for binding in bindings]


def imagenet_and_subset(folder):
    bindings = SHRUNK["simclr_imagenet.gin"].data(folder)
    write_config(next(folder.glob("imagenet2012/*")), folder, "imagenet2012_subset", "1pct", "5.0.0")
    return bindings


TINY = [*ONE_LAYER, NO_JITTER]
FOR_A_RESNET = ["task.simclr.encoder=@model.convnet", *TINY, "augment.simclr_views.blur_probability=0.0"]
# The bindings that leave one small run in each stage, and each stage's parent.
STUDIES = {
    "simclr_paper.gin": (
        lambda folder: [
            *everywhere(*TINY, "sweep.seeds=1"),
            *(f"{stage}:sweep.grid=None" for stage in ("pretrain", "finetune", "scratch")),
        ],
        {"pretrain": None, "linear": "pretrain", "finetune": "pretrain", "scratch": None},
    ),
    "mt3_gain.gin": (
        lambda folder: [
            "choose:sweep.grid=None",
            "meta:Experiment.train_steps=0",
            "baseline:task.classification.encoder=@model.mlp",
            *everywhere("sweep.seeds=1", *SHRUNK["mt3_fashion_mnist.gin"].model, *adapting("joint")[::2]),
            *everywhere(*SHRUNK["mt3_fashion_mnist.gin"].data(folder)),
        ],
        {"choose": None, "meta": "choose", "joint": None, "baseline": None},
    ),
    "simclr_cifar10_protocol.gin": (
        lambda folder: everywhere(*FOR_A_RESNET, *SHRUNK["simclr_cifar10.gin"].data(folder)),
        {"simclr_cifar10": None, "cifar10_linear": "simclr_cifar10"},
    ),
    "simclr_imagenet_protocol.gin": (
        lambda folder: everywhere(*FOR_A_RESNET, "task.simclr.image_size=40", *imagenet_and_subset(folder)),
        {"simclr_imagenet": None, "imagenet_linear": "simclr_imagenet", "imagenet_one_percent": "simclr_imagenet"},
    ),
    "fashion_mnist_one_percent.gin": (
        lambda folder: everywhere(*TINY, "sweep.grid={'SEED': [1]}", *SHRUNK["simclr_fashion_mnist.gin"].data(folder)),
        {"simclr_fashion_mnist": None, "finetune": "simclr_fashion_mnist", "scratch": None},
    ),
}


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_builds_on_its_parents_and_reports_its_runs_scores(workdir, name):
    shrink, parents = STUDIES[name]
    bindings = [*everywhere(*BRIEF), *shrink(workdir), "report.decimals=3"]
    results = expkit.run(f"studies/{name}", bindings, run_dir="study", jobs=2)
    assert sorted(load("study/study.json")["stages"]) == sorted(parents)
    runs = {stage: run for stage in parents for (run,) in [trials(f"study/{stage}")]}
    reported, table = (
        {row["run"]: row for row in csv_rows("study/report.csv")},
        Path("study/table.md").read_text("utf-8"),
    )
    for stage, run in runs.items():
        result, key = load(run / "result.json"), f"{stage}/{run.name}"
        assert result["global_step"] == (0 if stage == "meta" else 2)
        assert {metric: results[f"{key}/{metric}"] for metric in result} == result
        parent = load(run / "run.json")["attempts"][0]["parent"]
        assert (parent and parent["run_id"]) == (parents[stage] and load(runs[parents[stage]] / "run.json")["id"])
        metric = next(own for own in (TEST_ACCURACY, ACCURACY, "corrupted/accuracy_after_1") if own in result)
        assert float(reported[key][metric]) == pytest.approx(result[metric])
        if stage not in parents.values():
            assert f"{100 * result[metric]:.3f}" in table
    assert exported("study") == sorted(run for stage, run in runs.items() if stage not in parents.values())
