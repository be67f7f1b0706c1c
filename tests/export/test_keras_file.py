"""model.keras is written only if it loads and computes what the model does."""

import logging

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from expkit.export.keras_file import KerasFile

X = np.arange(6, dtype="float32").reshape(2, 3)


class Scale(layers.Layer):
    def __init__(self, factor=1.0, **options):
        super().__init__(**options)
        self.factor = factor

    def call(self, x):
        return self.factor * x


class Forgetful(Scale):
    def get_config(self):
        return {"name": self.name}


class Whole(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.head = layers.Dense(1)

    def call(self, x):
        return self.head(x)


def halve(x):
    return x / 2


def around(layer):
    return keras.Sequential([keras.Input((3,)), layers.Dense(2), layer])


def write(model, path):
    model(X)
    return KerasFile(model, {"input": tf.TensorSpec([None, 3])}).write(path)


@pytest.mark.parametrize(
    ("make", "options", "said"),
    [
        (lambda: around(layers.ReLU()), {}, ""),
        (lambda: around(layers.Lambda(lambda x: x * 2)), {"safe_mode": False}, "(path, safe_mode=False)"),
        (lambda: around(Scale(3.0)), {"custom_objects": {"Scale": Scale}}, "custom_objects={'Scale': Scale}"),
        (lambda: around(layers.Dense(1, halve)), {"custom_objects": {"halve": halve}}, "{'halve': halve}"),
        (Whole, {"custom_objects": {"Whole": Whole}}, "{'Whole': Whole}"),
    ],
)
def test_the_log_has_the_call_that_loads_it(tmp_path, caplog, make, options, said):
    caplog.set_level(logging.INFO, "expkit")
    model = make()
    assert write(model, tmp_path / "model.keras")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "model.keras", **options)(X), model(X))
    assert said in caplog.text and bool(said) == ("model.keras" in caplog.text)


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: layers.Lambda(lambda x: tf.nn.relu(x)), "A Lambda layer loses"),
        (lambda: layers.Lambda(lambda x: tf.nn.relu(x), output_shape=(2,)), "name 'tf' is not defined"),
        (lambda: Forgetful(3.0), "computes other outputs"),
    ],
)
def test_a_file_that_would_fail_is_left_out_with_its_predecessor(tmp_path, caplog, make, said):
    (path := tmp_path / "model.keras").write_text("earlier weights")
    assert not write(around(make()), path) and not path.exists()
    assert "model.keras is left out" in caplog.text and said in caplog.text
