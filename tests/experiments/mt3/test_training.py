import math

import keras
import numpy as np
import pytest
import tensorflow as tf

from expkit import UsageError
from expkit.experiments.mt3 import Joint, Meta, byol_loss
from expkit.models.small import convnet
from tests.experiments.mt3.tiny import batch, build, descend, naive_byol, step, streams

ROWS = [0, 1, 2, 3]
INNER = {"task_size": 2, "inner_steps": 2, "inner_rate": 0.3, "inner_clip_norm": 1.0, "byol_weight": 0.5}


def loss_and_gradient(task, model, scale=1.0, traced=False):
    def differentiate():
        with tf.GradientTape() as tape:
            loss, logs = task.loss(model, batch(ROWS), step(ROWS))
            scaled = scale * loss
        return loss, logs, tape.gradient(scaled, model.trainable_variables)

    tf.config.run_functions_eagerly(not traced)  # Tracing second derivatives takes seconds.
    try:
        loss, logs, gradients = tf.function(differentiate, autograph=False)()
    finally:
        tf.config.run_functions_eagerly(False)
    return loss, logs, np.concatenate([np.ravel(gradient) for gradient in gradients]) / scale


def cross_entropy(model, images, labels):
    return -np.mean(tf.nn.log_softmax(model(images)["logits"]).numpy()[np.arange(len(labels)), labels])


def test_byol_loss():
    predictions, targets = tf.unstack(tf.random.stateless_normal([2, 6, 5], [0, 1]))
    with tf.GradientTape() as tape:
        tape.watch(targets)
        loss = byol_loss(predictions, targets)
    assert float(loss) == pytest.approx(float(naive_byol(predictions, targets)), rel=1e-5)
    assert tape.gradient(loss, targets) is None
    assert float(byol_loss(predictions, -3 * tf.roll(predictions, 3, axis=0))) == pytest.approx(8)


@pytest.fixture(scope="module")
def reference():
    """The meta-loss by plain steps on variables, and its slopes along random directions by central differences."""
    task, model = build(Meta, "float64", **INNER)
    (first, second, supervised), labels = task.training_inputs(batch(ROWS), streams(ROWS))
    start = model.get_weights()
    targets = {}  # The loss treats them as constants, so they are held at their unperturbed values.

    def meta_loss(shift):
        parts = np.split(shift, np.cumsum([weight.size for weight in start])[:-1])
        losses = []
        for at in (0, 2):
            model.set_weights([w + part.reshape(w.shape) for w, part in zip(start, parts, strict=True)])
            views = tf.concat([first[at : at + 2], second[at : at + 2]], axis=0)
            for turn in range(3):
                if (at, turn) not in targets:
                    targets[at, turn] = model(views)["projection"]
                if turn < 2:
                    descend(model, views, targets[at, turn], 0.3, clip_norm=1.0)
            byol = naive_byol(model(views)["prediction"], targets[at, 2])
            losses.append(cross_entropy(model, supervised[at : at + 2], labels[at : at + 2]) + 0.5 * float(byol))
        return np.mean(losses)

    directions = np.random.default_rng(0).normal(size=(2, model.count_params()))
    loss = meta_loss(0 * directions[0])
    return loss, directions, [(meta_loss(1e-7 * d) - meta_loss(-1e-7 * d)) / 2e-7 for d in directions]


@pytest.mark.slow
def test_the_meta_gradient_matches_finite_differences(reference):
    expected, directions, slopes = reference
    task, model = build(Meta, "float64", **INNER)
    inputs = task.training_inputs(batch(ROWS), streams(ROWS))
    task.training_inputs = lambda *_: inputs  # They are float32, which a graph rounds differently.
    loss, _, gradient = loss_and_gradient(task, model, traced=True)
    assert float(loss) == pytest.approx(expected, rel=1e-10)
    np.testing.assert_allclose(directions @ gradient, slopes, rtol=1e-5)


@pytest.mark.slow
def test_first_order_has_the_same_loss_and_another_gradient(reference):
    expected, directions, slopes = reference
    loss, _, gradient = loss_and_gradient(*build(Meta, "float64", second_order=False, **INNER))
    assert float(loss) == pytest.approx(expected, rel=1e-10)
    assert not np.allclose(directions @ gradient, slopes, rtol=0.05)


@pytest.mark.slow
def test_mixed_precision_follows_float32():
    settings = {"task_size": 4, "inner_rate": 0.02, "inner_clip_norm": 1.0}
    expected, logs, direction = loss_and_gradient(*build(Meta, **settings))
    assert set(logs) == {"supervised_loss", "byol_loss", "accuracy_before", "accuracy_after"}
    for policy, tolerance in (("mixed_float16", 0.02), ("mixed_bfloat16", 0.15)):
        loss, _, gradient = loss_and_gradient(*build(Meta, policy, **settings), scale=1024.0)
        assert loss.dtype == tf.float32 and float(loss) == pytest.approx(float(expected), rel=tolerance)
        assert np.linalg.norm(gradient - direction) < tolerance * np.linalg.norm(direction)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"), [(Meta, {"task_size": 2}), (Meta, {"task_size": 3, "repeat_image": True}), (Joint, {})]
)
def test_inputs_do_not_depend_on_how_replicas_divide_the_batch(kind, settings):
    task, _ = build(kind, **settings)
    whole, *halves = (task.training_inputs(batch(rows), streams(rows))[0] for rows in (ROWS, ROWS[:2], ROWS[2:]))
    np.testing.assert_allclose(np.concatenate(halves, axis=1), whole, atol=1e-6)


@pytest.mark.slow
def test_a_task_shares_one_draw_of_the_batch_augmentation():
    grey = {"image": tf.fill([4, 6, 6, 3], np.uint8(128)), "label": tf.range(4)}

    def levels(kind, **settings):
        inputs, labels = build(kind, **settings)[0].training_inputs(grey, streams(ROWS))
        return inputs[2].numpy()[:, 1:-1, 1:-1].mean(axis=(1, 2, 3)), labels.numpy().tolist()

    for (found, labels), size, expected in [
        (levels(Meta, task_size=2), 2, ROWS),
        (levels(Meta, task_size=3, repeat_image=True), 3, np.repeat(ROWS, 3).tolist()),
    ]:
        tasks = found.reshape(-1, size)
        assert labels == expected and np.ptp(tasks, axis=1).max() < 0.01 < np.ptp(tasks[:, 0])
    assert np.ptp(levels(Joint)[0]) < 0.01


def test_the_joint_loss_predicts_the_target_network():
    task, model = build(Joint, byol_weight=0.5)
    (first, second, supervised), labels = task.training_inputs(batch(ROWS), streams(ROWS))
    views = tf.concat([first, second], axis=0)
    byol = float(naive_byol(model(views)["prediction"], model.target(views)))
    loss, _, _ = loss_and_gradient(task, model)
    assert float(loss) == pytest.approx(cross_entropy(model, supervised, labels) + 0.5 * byol, rel=1e-5)


def test_the_target_starts_apart_and_follows_on_a_cosine():
    task, model = build(Joint, target_momentum=0.6)
    before = {variable.path: variable.numpy() for variable in model.variables}
    assert len(before) == len(model.variables)
    assert not np.allclose(before["target/conv/kernel"], before["conv/kernel"])
    task.after_update(model, step(ROWS, number=3, total=10))
    momentum = 1 - 0.4 * (1 + math.cos(math.pi * 0.3)) / 2
    assert len(model.non_trainable_variables) == 8
    for variable in model.non_trainable_variables:
        expected = momentum * before[variable.path] + (1 - momentum) * before[variable.path.removeprefix("target/")]
        np.testing.assert_allclose(variable, expected, atol=1e-6)


def test_refusals():
    with pytest.raises(UsageError, match="do not divide into tasks of 3"):
        loss_and_gradient(*build(Meta, task_size=3))
    with pytest.raises(UsageError, match="instead of batch normalisation"):
        build(Joint, encoder=convnet)
    with pytest.raises(UsageError, match="batch_augment must be a subclass"):
        build(Meta, batch_augment=keras.layers.Identity)
