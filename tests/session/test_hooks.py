"""The hooks of a task that are not part of every step."""

import numpy as np
import pytest
import tensorflow as tf

import expkit
from expkit.session.session import Session
from tests.config.configs import loading
from tests.runs_on_disk import TOY
from tests.training.linear import Linear


@expkit.register("task", "shifted")
class Shifted(Linear):
    def __init__(self, always_prepare: bool):
        super().__init__()
        self.always_prepare = always_prepare

    def prepare(self, example, rng, training):
        return {"point": example["point"] + (100 if training else -100)}

    def ensemble(self, outputs):
        return super().ensemble(outputs) | {"members": len(outputs)}


@pytest.mark.parametrize("always_prepare", [False, True])
def test_an_overridden_prepare_runs_on_examples_of_one_shape(always_prepare):
    with loading("Experiment.task = @task.shifted", f"shifted.always_prepare = {always_prepare}", files=[TOY]) as spec:
        datasets, context = Session.of(spec).datasets, tf.distribute.InputContext()
        training = datasets.training_batches(0, context)
        evaluation = datasets.evaluation_batches(datasets.evaluation["eval"], 16, 16, context)
    means = [np.mean(next(iter(batches))["point"]) for batches in (training, evaluation)]
    assert means == pytest.approx([100.25, -99.75], abs=0.3)


def test_an_override_can_build_on_the_default():
    outputs = [
        {"score": np.array([value]), "class": np.array([vote])} for value, vote in ((1.0, 2), (2.0, 5), (6.0, 5))
    ]
    assert Shifted(False).ensemble(outputs) == {"score": [3.0], "class": [5], "members": 3}
