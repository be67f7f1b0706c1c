"""The `probabilities` of every shipped classifier are the softmax of its logits."""

from pathlib import Path

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from scipy.special import softmax

import expkit
from expkit.session.session import Session
from tests.config.configs import loading
from tests.runs_on_disk import csv_rows
from tests.shrunk import BRIEF, SHRUNK


@pytest.mark.parametrize("name", ["table.gin", "classify.gin", "simclr.gin", "mt3.gin", "medical.gin"])
def test_an_untrained_classifier_serves_a_softmax(workdir, name):
    with loading(*SHRUNK[name].bindings(workdir), files=[name]) as spec:
        session = Session.of(spec)
        task, model, source = session.task, session.model, session.datasets.training
        batch = next(iter(source.load_batches(source.ordered(4, 4), 4)))
    rng = np.random.default_rng(0)
    for variable in model.trainable_variables:  # A classifier that starts at zero would give equal logits.
        variable.assign_add(rng.normal(0, 0.1, variable.shape))
    inputs = task.raw_inputs(batch, source.info)
    served = task.serve(model, inputs)
    if name == "medical.gin":
        pairs = [(logits, served[f"{output}_probabilities"]) for output, logits in model(inputs).items()]
    else:
        pairs = [(served["logits"], served["probabilities"])]
    for logits, probabilities in pairs:
        assert np.ptp(logits, axis=-1).max() > 0.01
        np.testing.assert_allclose(probabilities, softmax(logits, axis=-1), atol=1e-6)


@pytest.mark.slow
def test_every_export_of_a_table_classifier_gives_the_softmax(workdir):
    x = np.random.default_rng(0).normal(size=60).astype("float32")
    rows = [f"{value},{'abc'[int(value > -0.5) + int(value > 0.5)]}" for value in x]
    Path("rows.csv").write_text("\n".join(["x,y", *rows]))
    expkit.run("table.gin", [*BRIEF, "TABLE='rows.csv'", "TARGET='y'"], "train", "run")
    for format in ("onnx", "litert"):
        expkit.run(mode="export", run_dir="run", format=format)
    expkit.run(mode="predict", run_dir="run", input="rows.csv", output="out.csv")
    expected = softmax(keras.saving.load_model("run/export/model.keras")({"x": tf.constant(x)})["logits"], axis=1)
    exported = tf.saved_model.load("run/export/saved_model")
    found = [
        expkit.load("run").predict(x=x)["probabilities"],
        exported.serve(x=tf.constant(x))["probabilities"],
        onnxruntime.InferenceSession("run/export/model.onnx").run(["probabilities"], {"x": x})[0],
        Interpreter("run/export/model.tflite").get_signature_runner()(x=x)["probabilities"],
        [[float(row[f"probability_{name}"]) for name in "abc"] for row in csv_rows("out.csv")],
    ]
    for probabilities in found:
        np.testing.assert_allclose(probabilities, expected, atol=1e-5)
