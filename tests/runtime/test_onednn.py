import keras
import numpy as np
import pytest
import tensorflow as tf

import expkit
from expkit.data import ArraySource
from expkit.models.layers import convolve
from tests.config.configs import write
from tests.runs_on_disk import tensors

IMAGES = np.random.default_rng(0).normal(size=(8, 8, 8, 3)).astype("float32")


@pytest.mark.parametrize("shape", [(2, 4, 4), (2, 8, 8), (8, 8, 8), (2, 16, 16), (8, 16, 7), (2, 5, 8, 8)])
def test_a_strided_pointwise_convolution_has_the_right_gradient(shape):
    inputs = keras.Input((*shape[1:], 4))
    model = keras.Model(inputs, convolve(inputs, 8, 1, 2, "conv"))
    x = np.random.default_rng(0).normal(size=(*shape, 4)).astype("float32")
    with tf.GradientTape() as tape:
        loss = tf.nn.l2_loss(model(x))
    pixels = x[:, *[np.s_[::2]] * len(shape[1:])].reshape(-1, 4)
    expected = pixels.T @ pixels @ model.weights[0].numpy().reshape(4, 8)
    np.testing.assert_allclose(np.reshape(tape.gradient(loss, model.weights), (4, 8)), expected, atol=0.01)


@expkit.register("dataset")
def pointwise_images():
    return ArraySource({"x": IMAGES})


@expkit.register("task", "pointwise")
class Pointwise(expkit.Task):
    def __init__(self, raw: bool = False):
        self.raw = raw

    def build(self, data):
        layer = keras.layers.Conv2D(8, 1, 2, "same", use_bias=False, kernel_initializer="ones", name="conv")
        return keras.Sequential([keras.Input((8, 8, 3)), layer], name="model")

    def loss(self, model, batch, step):
        return tf.nn.l2_loss(
            tf.nn.conv2d(batch["x"], model.weights[0], 2, "SAME") if self.raw else model(batch["x"])
        ), {}


CONFIG = """
Experiment.task = @task.pointwise
Experiment.train_data = @dataset.pointwise_images
Experiment.optimizer = @optimizer.sgd
Experiment.batch_size = 8
"""


@pytest.mark.slow
@pytest.mark.parametrize("raw", [False, True], ids=["layer", "raw op"])
def test_so_has_that_of_a_users_model(workdir, capsys, raw):
    expkit.run(write("own.gin", CONFIG), [f"task.pointwise.raw = {raw}"], "train", "run")
    pixels = IMAGES[:, ::2, ::2].reshape(-1, 3)
    (kernel,) = (value for name, value in tensors("run").items() if name.startswith("model:"))
    np.testing.assert_allclose(kernel[0, 0], 1 - 0.001 * pixels.T @ pixels @ np.ones((3, 8)), atol=1e-4)
    assert "oneDNN" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_raw_op_without_the_patches_is_refused(workdir):
    with pytest.raises(expkit.UsageError, match="oneDNN can give wrong gradients"):
        expkit.run(write("own.gin", CONFIG), ["task.pointwise.raw = True", "Experiment.patches = []"], "train", "run")
