"""What the session hands to a task: the examples that it trains on, and the seed."""

import numpy as np
import pytest
import tensorflow as tf

import expkit
from expkit.data.folds import cross_validation
from expkit.data.hdf5.source import hdf5
from expkit.data.source import examples_of
from tests.experiments.mt3 import tiny
from tests.runs_on_disk import bits
from tests.shrunk import BRIEF, CONVNET, SHRUNK, scans


def test_the_class_counts_of_hdf5_folds_are_their_own(tmp_path):
    scans(tmp_path)
    part = cross_validation(lambda: hdf5(tmp_path / "scans"), 3)
    for name, facts in part.info.facts["labels"].items():
        values = [example[f"label/{name}"] for example in examples_of(part, part.info.examples)]
        assert facts["counts"] == np.bincount(np.ravel(values).astype(int)).tolist()


@pytest.mark.slow
def test_a_run_on_folds_balances_their_classes(workdir):
    folds = ["Experiment.train_data = @dataset.cross_validation", "cross_validation.source = @train/dataset.digits"]
    for name, weights in {"balanced": "'balanced'", "named": "@train/dataset.digits", "plain": "None"}.items():
        expkit.run(
            "classify.gin", [*BRIEF, *CONVNET, *folds, f"classification.class_weights = {weights}"], "train", name
        )
    assert bits("named") == bits("balanced") != bits("plain")


@pytest.mark.slow
def test_an_export_follows_the_seed_and_a_change_of_adaptation(workdir):
    images, found = tiny.IMAGES[..., :1], []
    for rate in (0.1, 0.9):
        own = ["Experiment.seed = 3", f"task.mt3.adapt_rate = {rate}"]
        expkit.run("mt3.gin", [*SHRUNK["mt3.gin"].bindings(workdir), *own], run_dir="run")
        exported, trained = tf.saved_model.load("run/export/saved_model"), expkit.load("run")
        found.append(exported.serve(image=images)["logits"].numpy())
        np.testing.assert_allclose(found[-1], trained.predict(image=images)["logits"], atol=1e-4)
    assert trained.task.experiment_seed == 3
    assert not np.allclose(*found, atol=1e-3)
