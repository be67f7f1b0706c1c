import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from expkit import DataInfo
from expkit.experiments.simclr import SimCLR
from expkit.export.saved_model import Exporter, Stamp
from expkit.models.resnet import _BLOCKS_PER_GROUP, resnet


@pytest.mark.slow
def test_the_export_is_callable_as_the_references_is(tmp_path, monkeypatch):
    monkeypatch.setitem(_BLOCKS_PER_GROUP, 18, (1, 1, 1, 1))
    keras.utils.set_random_seed(0)
    features = {"image": tf.TensorSpec([16, 16, 3], tf.uint8), "label": tf.TensorSpec([], tf.int32)}
    data = DataInfo(4, features, ("a", "b", "c"))
    encoder = functools.partial(resnet, depth=18, width_multiplier=1 / 16)
    task = SimCLR(encoder, projection_layers=2, feature_layer=1)
    model = task.build(data)
    Exporter(task, model, model, data, lambda step: Stamp("", {})).write(tmp_path / "saved_model", 0)
    loaded = tf.saved_model.load(tmp_path / "saved_model")
    images = np.random.default_rng(0).random((4, 16, 16, 3), "float32")

    def assert_equals_model(outputs, training):
        own = model(images, training=training)
        encoded = model.get_layer("resnet")(images, training=training)
        expected = {"logits_sup": own["logits"], "proj_head_output": own["projection"], "proj_head_input": encoded}
        for name, values in expected.items():
            np.testing.assert_allclose(outputs[name], values, rtol=1e-3, atol=1e-3 * np.abs(values).max())
        np.testing.assert_allclose(np.mean(outputs["block_group4"], (1, 2)), outputs["final_avg_pool"], atol=1e-5)

    frozen = loaded(images, trainable=False)
    assert_equals_model(frozen, False)
    np.testing.assert_allclose(
        keras.models.load_model(tmp_path / "model.keras")(images)["logits"], model(images)["logits"]
    )
    maps = {name: tuple(x.shape[1:]) for name, x in loaded(tf.zeros([1, 24, 32, 3]), False).items() if x.ndim == 4}
    assert maps == {
        "initial_conv": (24, 32, 4),
        "initial_max_pool": (24, 32, 4),
        "block_group1": (24, 32, 4),
        "block_group2": (12, 16, 8),
        "block_group3": (6, 8, 16),
        "block_group4": (3, 4, 32),
    }

    with tf.GradientTape() as tape:
        outputs = loaded(images, trainable=True)
        loss = tf.reduce_sum(outputs["proj_head_output"][0]) + tf.reduce_sum(outputs["logits_sup"])
    gradients = tape.gradient(loss, loaded.trainable_variables_list)
    assert len(gradients) == len(model.trainable_variables) and all(gradient is not None for gradient in gradients)
    assert_equals_model(outputs, True)
    assert not np.array_equal(loaded(images, trainable=False)["final_avg_pool"], frozen["final_avg_pool"])
