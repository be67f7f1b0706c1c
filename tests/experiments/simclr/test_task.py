import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.special import log_softmax

from expkit.data.source import DataInfo
from expkit.errors import UsageError
from expkit.experiments.simclr import SimCLR, nt_xent
from expkit.models.resnet import resnet
from expkit.models.small import convnet
from expkit.randomness import Random
from expkit.session import builder
from expkit.task import Step

pytestmark = pytest.mark.bare

ENCODER = functools.partial(convnet, widths=[6], strides=[2])
BATCH = {
    "image": tf.constant(np.random.default_rng(0).integers(256, size=(8, 20, 22, 3), dtype="uint8")),
    "label": tf.range(8) % 3,
}


def info(shape=(20, 22, 3), classes=3, dtype=tf.uint8):
    label = {"label": tf.TensorSpec([], tf.int32)} if classes else {}
    return DataInfo(8, {"image": tf.TensorSpec(shape, dtype)} | label, tuple(map(str, range(classes))))


def build(data=None, **settings):
    keras.utils.set_random_seed(0)
    task = SimCLR(**{"encoder": ENCODER, "projection_width": 4} | settings)
    return task, task.build(data or info())


def step(positions=range(8)):
    return Step(tf.constant(0, tf.int64), 1, Random(0, tf.convert_to_tensor(positions)))


@pytest.mark.slow
def test_resnet18_parameter_counts_match_the_reference():
    # Counted in google-research/simclr.
    model = SimCLR(functools.partial(resnet, depth=18)).build(info((32, 32, 3), 10))
    counts = dict.fromkeys(["encoder", "projection", "classifier"], 0)
    for variable in model.trainable_variables:
        counts[next(filter(variable.path.startswith, counts), "encoder")] += np.prod(variable.shape)
    assert counts == {"encoder": 11_173_056, "projection": 592_000, "classifier": 5130}
    first, second = (model.get_layer(f"projection{index}_dense").kernel.numpy() for index in (1, 2))
    assert first.std() == pytest.approx(0.01, rel=0.02) and not np.array_equal(first, second)


@pytest.mark.parametrize("decayed", ["classifier", "all_but_norm"])
@pytest.mark.bare("description")
def test_the_loss_is_contrast_plus_probe_plus_decay(decayed):
    task, model = build(temperature=0.3, weight_decay=0.5, decayed=decayed)
    model.get_layer("classifier").bias.assign([1.0, 0.0, -1.0])
    loss, logs = task.loss(model, BATCH, step())

    views = task.preview(BATCH, step())
    assert not np.allclose(views["view_a"], views["view_b"])
    outputs = model(np.concatenate([views["view_a"], views["view_b"]]), training=True)
    labels, logits = np.tile(BATCH["label"], 2), outputs["logits"].numpy()
    variables = {variable.path: variable.numpy() for variable in model.variables}
    paths = ["classifier/kernel"] if decayed == "classifier" else [path for path in variables if "_bn/" not in path]
    parts = {
        "contrast_loss": nt_xent(outputs["projection"][:8], outputs["projection"][8:], 0.3).numpy(),
        "supervised_loss": -log_softmax(logits, axis=1)[np.arange(16), labels].mean(),
        "weight_decay": 0.5 * sum(np.sum(variables[path] ** 2) for path in paths) / 2,
    }
    assert set(logs) == {*parts, "contrast_acc", "contrast_entropy", "supervised_acc"}
    assert {name: logs[name].numpy() for name in parts} == pytest.approx(parts, rel=1e-5)
    assert loss.numpy() == pytest.approx(sum(parts.values()), rel=1e-5)
    assert logs["supervised_acc"] == np.mean(logits.argmax(axis=1) == labels)
    regularization = task.evaluate(model, BATCH, step().random)["regularization_loss"]
    np.testing.assert_allclose(regularization, np.full(8, parts["weight_decay"]), rtol=1e-5)


@pytest.mark.parametrize(("feature_layer", "width"), [(0, 6), (1, 5), (-1, 4)])
def test_the_probe_sends_no_gradient_to_the_encoder(feature_layer, width):
    task, model = build(feature_layer=feature_layer, projection_hidden_width=5)
    with tf.GradientTape() as tape:
        _, logs = task.loss(model, BATCH, step())
    gradients = tape.gradient(logs["supervised_loss"], model.trainable_variables)
    reached = [v.path for v, gradient in zip(model.trainable_variables, gradients, strict=True) if gradient is not None]
    assert reached == ["classifier/kernel", "classifier/bias"]
    assert task.serve(model, BATCH)["features"].shape == (8, width)


def loss_and_gradients(task, model, batch, positions):
    with tf.GradientTape() as tape:
        loss, logs = task.loss(model, batch, step(positions))
    return loss, logs, tape.gradient(loss, model.trainable_variables)


def assert_same(actual, expected):
    tf.nest.map_structure(functools.partial(np.testing.assert_allclose, rtol=2e-3, atol=2e-4), actual, expected)


@pytest.mark.slow
def test_two_replicas_equal_one():
    task, single = build(weight_decay=0.1)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())
    with strategy.scope():
        _, mirrored = build(weight_decay=0.1)
    mirrored.set_weights(single.get_weights())
    for layer in [*mirrored.layers, *mirrored.get_layer("convnet").layers]:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.synchronized = True

    def replica():
        positions = tf.range(4) + 4 * tf.distribute.get_replica_context().replica_id_in_sync_group
        return loss_and_gradients(task, mirrored, {k: tf.gather(v, positions) for k, v in BATCH.items()}, positions)

    results = tf.function(lambda: strategy.run(replica), autograph=False)()
    means = tf.nest.map_structure(lambda value: strategy.reduce("MEAN", value, axis=None), results)
    assert_same(means, loss_and_gradients(task, single, BATCH, range(8)))


@pytest.mark.slow
def test_xla_equals_eager():
    compute = functools.partial(loss_and_gradients, *build())
    compiled = tf.function(compute, jit_compile=True, autograph=False)
    assert_same(compiled(BATCH, tf.range(8)), compute(BATCH, tf.range(8)))


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_keeps_losses_and_outputs_in_float32(policy):
    task, model = build(feature_layer=1, temperature=1.0)
    expected, _ = task.loss(model, BATCH, step())
    with builder.policy(policy):
        task, mixed = build(feature_layer=1, temperature=1.0)
    loss, logs, gradients = loss_and_gradients(task, mixed, BATCH, range(8))
    served = task.serve(mixed, BATCH)
    assert {value.dtype for value in [loss, *logs.values(), *gradients, served["features"], served["logits"]]} == {
        tf.float32
    }
    assert loss.numpy() == pytest.approx(expected.numpy(), rel=0.02)


@pytest.mark.slow
@pytest.mark.bare("export")
def test_images_of_varying_size_train_and_the_export_equals_evaluation():
    data = info((None, None, 3))
    task, model = build(data, image_size=(36, 34))
    images = [np.random.default_rng(0).integers(256, size=(*size, 3), dtype="uint8") for size in [(50, 70), (20, 9)]]
    examples = tf.data.Dataset.from_generator(
        lambda: ({"image": image, "label": 1} for image in images), output_signature=data.features
    )

    def batch(training):
        prepare = tf.autograph.experimental.do_not_convert(lambda x: task.prepare(x, Random(0, [0]), training))
        return next(iter(examples.map(prepare).batch(2)))

    assert np.isfinite(task.loss(model, batch(True), step([0, 1]))[0])
    serve = tf.function(lambda inputs: task.serve(model, inputs), [task.serving_inputs(data)], autograph=False)
    served = [serve({"image": image[None]}) for image in images]
    evaluated = batch(False)
    features = model(evaluated["evaluation_crop"].numpy() / 255)["features"]
    np.testing.assert_allclose([outputs["features"][0] for outputs in served], features, atol=1e-4)
    hits = task.evaluate(model, evaluated, step([0, 1]).random)["label_top_1_accuracy"]
    np.testing.assert_array_equal(hits, [outputs["class_id"][0] == 1 for outputs in served])


@pytest.mark.bare("export")
def test_evaluation_scores_what_the_export_predicts_and_changes_nothing():
    task, model = build()
    before = model.get_weights()
    served = task.serve(model, BATCH)
    results = task.evaluate(model, BATCH, step().random)
    np.testing.assert_array_equal(results["label_top_1_accuracy"], served["class_id"] == BATCH["label"])
    assert "label_top_5_accuracy" not in results  # With so few classes it could not fail.
    np.testing.assert_allclose(served["probabilities"], np.exp(log_softmax(served["logits"], axis=1)), rtol=1e-5)
    tf.nest.map_structure(np.testing.assert_array_equal, model.get_weights(), before)
    with pytest.raises(UsageError, match="without labels"):
        task.evaluate(model, {"image": BATCH["image"]}, step().random)


@pytest.mark.parametrize(("classes", "probe"), [(0, True), (3, False)])
def test_without_a_probe(classes, probe):
    task, model = build(info(classes=classes), probe=probe)
    batch = {"image": BATCH["image"]}
    assert set(task.loss(model, batch, step())[1]) == {
        "contrast_loss",
        "contrast_acc",
        "contrast_entropy",
        "weight_decay",
    }
    assert set(task.serve(model, batch)) == {"features"}


@pytest.mark.parametrize(
    ("data", "settings", "key"),
    [
        (info((None, None, 3)), {}, "image_size"),
        (info(dtype=tf.float32), {}, "uint8"),
        (info(), {"feature_layer": 4}, "feature_layer"),
        (info(), {"projection_layers": 1, "projection_hidden_width": 4}, "projection_hidden_width"),
        (info(), {"probe": False, "weight_decay": 0.1}, "weight_decay"),
        (info(), {"encoder": lambda shape: keras.layers.Identity()}, "encoder"),
        (info(), {"augment": object}, "augment"),
    ],
)
def test_unsuitable_settings_are_refused(data, settings, key):
    with pytest.raises(UsageError, match=key):
        build(data, **settings)


def test_a_batch_without_negatives_is_refused():
    task, model = build()
    with pytest.raises(UsageError, match="batch_size"):
        task.loss(model, {name: value[:1] for name, value in BATCH.items()}, step([0]))
