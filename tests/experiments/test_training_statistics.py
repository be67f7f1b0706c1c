"""What the session hands to a task: the examples that it trains on."""

import numpy as np
import pytest

import expkit
from expkit.data.folds import cross_validation
from expkit.data.hdf5.source import hdf5
from expkit.data.source import examples_of
from tests.runs_on_disk import bits
from tests.shrunk import BRIEF, ONE_LAYER, UNTRACED, scans

pytestmark = pytest.mark.bare


@pytest.mark.slow
def test_the_class_counts_of_hdf5_folds_are_their_own(tmp_path):
    scans(tmp_path)
    part = cross_validation(lambda: hdf5(tmp_path / "scans"), 3)
    for name, facts in part.info.facts["labels"].items():
        values = [example[f"label/{name}"] for example in examples_of(part, part.info.examples)]
        assert facts["counts"] == np.bincount(np.ravel(values).astype(int)).tolist()


@pytest.mark.slow
def test_a_run_on_folds_balances_their_classes(workdir):
    small = [*BRIEF, *ONE_LAYER, UNTRACED, "task.classification.augment = None"]
    folds = ["Experiment.train_data = @dataset.cross_validation", "cross_validation.source = @train/dataset.digits"]
    for name, weights in {"balanced": "'balanced'", "named": "@train/dataset.digits", "plain": "None"}.items():
        expkit.run("classify.gin", [*small, *folds, f"classification.class_weights = {weights}"], "train", name)
    assert bits("named") == bits("balanced") != bits("plain")
