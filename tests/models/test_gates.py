"""Selective kernels, squeeze-and-excitation and stochastic depth."""

import keras
import numpy as np
import pytest
from scipy.special import expit, softmax

from expkit.errors import UsageError
from expkit.models import wiring
from expkit.models.layers import dropped_path
from expkit.models.resnet import resnet, selective_kernel, squeeze_and_excite
from expkit.models.vit import vit

MAPS = np.random.default_rng(0).normal(size=(3, 5, 5, 4)).astype("float32")


def model_of(layers):
    maps = keras.Input(MAPS.shape[1:])
    model = keras.Model(maps, layers(maps))
    return model, {weight.path: weight.numpy().squeeze() for weight in model.weights}


@pytest.mark.slow
@pytest.mark.parametrize(("depth", "width", "millions"), [(50, 1, 35), (50, 2, 140), (101, 1, 65)])
def test_selective_kernels_give_the_published_sizes(depth, width, millions):
    with keras.StatelessScope(initialize_variables=False):
        model = resnet((224, 224, 3), depth, width, sk_ratio=0.0625)
    assert round(sum(np.prod(weight.shape) for weight in model.trainable_weights) / 1e6) == millions
    assert model.get_layer("initial_max_pool").output.shape[1:] == (56, 56, 64 * width)
    assert model.get_layer("block_group4").output.shape[1:3] == (7, 7)


def test_a_selective_kernel_is_a_softmax_over_two_streams():
    model, weights = model_of(lambda x: selective_kernel(x, 6, 1, 0.0625, "sk"))
    streams = np.stack(np.split(keras.Model(model.input, model.get_layer("sk_relu").output)(MAPS).numpy(), 2, -1))
    hidden = np.maximum(streams.sum(0).mean((1, 2)) @ weights["sk_reduce/kernel"] / np.sqrt(1 + 1e-5), 0)
    shares = softmax(np.stack(np.split(hidden @ weights["sk_expand/kernel"], 2, -1)), 0)
    assert hidden.shape == (3, 32)
    np.testing.assert_allclose(model(MAPS), (streams * shares[:, :, None, None]).sum(0), atol=1e-5)


def test_squeeze_and_excitation_gates_each_channel():
    model, weights = model_of(lambda x: squeeze_and_excite(x, 3, "se"))
    gate = expit(np.maximum(MAPS.mean((1, 2)) @ weights["se_reduce/kernel"], 0) @ weights["se_expand/kernel"])
    np.testing.assert_allclose(model(MAPS), MAPS * gate[:, None, None], atol=1e-6)


@pytest.mark.slow
def test_a_gated_resnet_takes_odd_sizes_and_round_trips(tmp_path):
    model = resnet((40, 40, 3), 50, 1 / 16, sk_ratio=0.0625, se_ratio=0.25, drop_path=0.3)
    assert model.get_layer("group4_block1_se_reduce").units == 8
    assert model.get_layer("group4_block3_drop").rate == pytest.approx(0.3)
    assert wiring.resized(model, (35, 45))(np.ones([2, 35, 45, 3])).shape == (2, 128)
    model.save(tmp_path / "model.keras")
    images = np.random.default_rng(0).random([2, 40, 40, 3])
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "model.keras")(images), model(images))
    with pytest.raises(UsageError, match="needs bottleneck blocks"):
        resnet((40, 40, 3), 18, sk_ratio=0.0625)


@pytest.mark.slow
def test_stochastic_depth_drops_whole_examples_more_often_with_depth():
    keras.utils.set_random_seed(0)
    model, _ = model_of(lambda x: dropped_path(x, 0.25, "drop"))
    kept = model(np.ones([2000, 5, 5, 4]), training=True).numpy().reshape(2000, -1)
    assert (kept == kept[:, :1]).all() and (kept == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert kept.max() == pytest.approx(4 / 3)
    rates = {
        layer.name: layer.rate for layer in vit((8, 8, 1), 4, 4, 3, 1, drop_path=0.2).layers if "drop" in layer.name
    }
    assert rates == {"block2_drop1": 0.1, "block2_drop2": 0.1, "block3_drop1": 0.2, "block3_drop2": 0.2}
