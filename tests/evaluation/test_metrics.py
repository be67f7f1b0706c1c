"""Metrics that know their set, their direction and a reference set."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from sklearn.neighbors import KNeighborsClassifier

import expkit
from expkit.data import ArraySource
from tests.runs_on_disk import TOY, TWO_REPLICAS, rows
from tests.toy import Toy, blobs
from tests.training.short_runs import EAGER

pytestmark = [pytest.mark.usefixtures("workdir"), pytest.mark.bare]
seen = []


def arrays(source: ArraySource):
    return {name: values.numpy() for name, values in source.load(tf.range(source.info.examples)).items()}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    expkit.run(TOY, EAGER, "train", folder)
    return folder


@pytest.mark.parametrize(
    ("bindings", "reference", "options"),
    [
        (["knn.k = 5"], blobs(), {"n_neighbors": 5, "metric": "cosine"}),
        (
            ["knn.k = 8", "knn.distance = 'euclidean'", "Experiment.eval_batch_size = 10", *TWO_REPLICAS],
            blobs(),
            {"n_neighbors": 8},
        ),
        (
            [
                "knn.temperature = 0.01",
                "knn.reference = 'bank'",
                "Experiment.reference_data = {'bank': @bank/dataset.blobs}",
                "bank/dataset.blobs.seed = 7",
            ],
            blobs(seed=7),
            {"n_neighbors": 20, "metric": "cosine", "weights": lambda distances: np.exp(-distances / 0.01)},
        ),
    ],
)
@pytest.mark.slow
def test_knn_agrees_with_scikit_learn(trained, bindings, reference, options):
    more = ["Experiment.metrics = [@metric.knn]", "eval/dataset.blobs.examples = 501"]
    scores = expkit.run(TOY, [*more, *bindings], "eval", shutil.copytree(trained, "run"), checkpoint="latest")
    model, known, held_out = expkit.load("run").model, arrays(reference), arrays(blobs(501, seed=1))
    classifier = KNeighborsClassifier(**options).fit(model(known["point"]).numpy().astype(float), known["label"])
    expected = classifier.score(model(held_out["point"]).numpy().astype(float), held_out["label"])
    assert scores["eval/knn_accuracy"] == pytest.approx(expected)
    assert 0.5 < expected < 0.95


class Surprise(expkit.Metric):
    inputs, higher_is_better = ("loss",), False

    def __init__(self):
        self.largest = 0.0

    def update(self, results):
        self.largest = max(self.largest, results["loss"].max())

    def result(self):
        seen.append(self.evaluation_set)
        return {"surprise": self.largest}


@expkit.register("task", "surprised")
class Surprised(Toy):
    def metrics(self):
        return [Surprise()]


@pytest.mark.slow
def test_sets_are_scored_as_listed_by_metrics_that_know_their_set():
    sets = "Experiment.eval_data = {'zebra': @eval/dataset.blobs, 'ant': @eval/dataset.blobs}"
    expkit.run(TOY, ["Experiment.task = @task.surprised", sets, EAGER, "Experiment.train_steps = 0"], run_dir="run")
    assert seen[-2:] == ["zebra", "ant"]


@pytest.mark.slow
def test_keep_best_takes_its_direction_from_the_metric(workdir):
    best = [
        "Experiment.actions = [@action.keep_best]",
        "keep_best.metric = 'eval/surprise'",
        "Experiment.eval_every = 5",
    ]
    expkit.run(TOY, ["Experiment.task = @task.surprised", EAGER, *best], run_dir="run")
    results = [row for row in rows(workdir / "run") if "eval/surprise" in row]
    assert len({result["eval/surprise"] for result in results}) == 4
    assert expkit.load("run", "best").step == min(results, key=lambda result: result["eval/surprise"])["step"]


@pytest.mark.slow
def test_a_reference_set_that_no_metric_reads_is_refused():
    with pytest.raises(expkit.UsageError, match="no metric reads 'bank'"):
        expkit.run(TOY, "Experiment.reference_data = {'bank': @dataset.blobs}", "check")
