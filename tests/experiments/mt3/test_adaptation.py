import logging

import numpy as np
import pytest
import tensorflow as tf

from expkit.experiments.mt3 import Meta, adaptation
from tests.experiments.mt3.tiny import IMAGES, batch, build, descend, streams

SETTINGS = {"adapt_rate": 0.2, "adapt_steps": 3, "adapt_pairs": 2}


@pytest.fixture(scope="module")
def adapted():
    """A task, its model, and a function from row numbers to logits by step."""
    task, model = build(Meta, **SETTINGS)

    @tf.function(input_signature=[tf.TensorSpec([None, 6, 6, 3], tf.uint8)], autograph=False)
    def logits(images):
        return task.logits_by_step(model, images, streams([0]))

    return task, model, lambda rows: logits(IMAGES[rows]).numpy()


@pytest.mark.slow
def test_it_matches_plain_steps_on_a_copy_and_leaves_the_model_alone(adapted):
    task, model, logits = adapted
    start = model.get_weights()
    found = logits([0, 1])
    assert [weight.tobytes() for weight in model.get_weights()] == [weight.tobytes() for weight in start]
    _, copy = build(Meta)
    for row in (0, 1):
        copy.set_weights(start)
        views = task.adaptation_views(tf.constant(IMAGES[row]), streams([0]))
        assert len(np.unique(views, axis=0)) == 4
        for step in range(4):
            np.testing.assert_allclose(found[row, step], copy(IMAGES[row : row + 1] / 255)["logits"][0], atol=1e-3)
            descend(copy, views, model(views)["projection"], 0.2)
    assert np.abs(np.diff(found, axis=1)).max(axis=(0, 2)).min() > 0.1


@pytest.mark.slow
def test_an_images_result_does_not_depend_on_its_place_or_its_neighbours(adapted):
    *_, logits = adapted
    np.testing.assert_array_equal(logits([5, 2, 7, 0])[[3, 1], 1:], logits([0, 2])[:, 1:])


def test_scores_count_hits_and_treat_divergence_as_a_miss(monkeypatch, caplog):
    task, model = build(Meta, adapt_steps=1)
    logits = [[[1, 0, 0], [0, 1, 0]], [[1, 0, 0], [0, 1, 0]], [[0, 0, 1], [0, 0, np.inf]]]
    monkeypatch.setattr(task, "logits_by_step", lambda *_: tf.constant(logits, tf.float32))
    results = {name: rows.numpy().tolist() for name, rows in task.evaluate(model, batch([0, 1, 2]), None).items()}
    assert results["accuracy_after_0"] == results["label_top_1_accuracy"] == [1, 0, 1]
    assert results["accuracy_after_1"] == [0, 1, 0]
    with caplog.at_level(logging.WARNING):
        task.summarize({f"eval/{name}": np.mean(rows) for name, rows in results.items()} | {"eval/examples": 3})
    assert "Lower task.mt3.adapt_rate" in caplog.text


def test_small_gradients_survive_float16():
    views = tf.constant(IMAGES[:4] / 255, tf.float32)

    def change(policy):
        _, model = build(Meta, policy)
        model.get_layer("predictor_output").bias.assign(tf.fill([4], 1e6))  # The gradient shrinks in proportion.
        before = adaptation.read(model)
        return (adaptation.adapt(model, before, views, 1e4)[0][0] - before[0]).numpy()

    expected = change("float32")
    assert np.linalg.norm(change("mixed_float16") - expected) < 0.03 * np.linalg.norm(expected)
