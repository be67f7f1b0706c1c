import keras
import numpy as np
import pytest
import tensorflow as tf

from expkit.models.resnet import resnet
from expkit.runtime.fused_norm import fuse

RNG = np.random.default_rng(0)


def fused_layer(shape, in_bfloat16=False, **settings):
    layer = keras.layers.BatchNormalization(momentum=0.9, epsilon=1e-6, **settings)
    layer.build(shape)
    layer.set_weights([RNG.uniform(0.5, 2, weight.shape) for weight in layer.weights])
    fuse(layer, in_bfloat16)
    return layer


def is_fused(function, *arguments):
    return "FusedBatchNorm" in str(function.get_concrete_function(*arguments).graph.as_graph_def())


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        *(
            (shape, "float32")
            for shape in [(2, 1, 1, 8), (1, 1, 1, 9), (3, 5, 7, 17), (16, 8, 8, 64), (2, 3, 4, 5, 12)]
        ),
        ((16, 8, 8, 64), "bfloat16"),
    ],
)
def test_outputs_gradients_and_averages_match_numpy(shape, dtype):
    layer = fused_layer(shape, in_bfloat16=True, dtype="float32" if dtype == "float32" else "mixed_bfloat16")
    gamma, beta, old_mean, old_variance = layer.get_weights()
    x, upstream = RNG.normal(3, 2, shape).astype(dtype), RNG.normal(size=shape).astype(dtype)

    @tf.function(autograph=False)
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.nn.relu(layer(x, training=True))  # Grappler merges the two.
        return y, *tape.gradient(y, [x, layer.gamma, layer.beta], tf.constant(upstream))

    rows = x.reshape(-1, shape[-1]).astype("float64")
    deviation = np.sqrt(rows.var(0) + 1e-6)
    normal = (rows - rows.mean(0)) / deviation
    y = np.maximum(normal * gamma + beta, 0)
    dy = upstream.reshape(rows.shape).astype("float64") * (y > 0)
    dx = gamma / deviation * (dy - dy.mean(0) - normal * (dy * normal).mean(0))
    for found, expected in zip(step(x), (y, dx, (dy * normal).sum(0), dy.sum(0)), strict=True):
        rounding = 0 if found.dtype == tf.float32 else 2**-8
        np.testing.assert_allclose(np.reshape(tf.cast(found, tf.float32), expected.shape), expected, rounding, 5e-4)
    np.testing.assert_allclose(layer.moving_mean, 0.9 * old_mean + 0.1 * rows.mean(0), rtol=1e-5)
    np.testing.assert_allclose(layer.moving_variance, 0.9 * old_variance + 0.1 * rows.var(0), rtol=1e-5)
    assert is_fused(step, x)


@pytest.mark.parametrize("settings", [{}, {"center": False, "scale": False}])
def test_second_derivatives_are_those_of_keras(settings):
    x, upstream = (tf.constant(RNG.normal(size=(4, 3, 3, 8)), tf.float32) for _ in range(2))
    layer = fused_layer(x.shape, **settings)

    def curvature():
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                loss = tf.reduce_sum(tf.sin(layer(x, training=True)) * upstream)
            length = tf.nn.l2_loss(inner.gradient(loss, x))
        return outer.gradient(length, x)

    fused = curvature()
    del layer.call
    np.testing.assert_allclose(fused, curvature(), atol=1e-4)


@pytest.mark.slow
def test_a_resnet_learns_the_same_with_and_without():
    model, x = resnet((8, 8, 3), depth=18, width_multiplier=0.14), tf.constant(RNG.normal(size=(8, 8, 8, 3)), "float32")
    model.set_weights([weight + 0.5 * (weight.ndim == 1) for weight in model.get_weights()])  # No block is silent.

    def gradients():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.sin(model(x, training=True)))
        return tf.concat([tf.reshape(part, [-1]) for part in tape.gradient(loss, model.trainable_variables)], 0)

    expected = gradients()
    for layer in model.layers:
        fuse(layer)
    traced = tf.function(gradients, autograph=False)
    np.testing.assert_allclose(traced(), expected, atol=1e-4 * np.abs(expected).max())
    assert is_fused(traced)


@pytest.mark.parametrize(
    ("settings", "arguments"),
    [
        ({}, {"training": False}),
        ({}, {}),
        ({}, {"training": True, "mask": np.ones((2, 8, 8), bool)}),
        ({"trainable": False}, {"training": True}),
        ({"axis": 1}, {"training": True}),
        ({"synchronized": True}, {"training": True}),
        ({"renorm": True}, {"training": True}),
        ({"dtype": "mixed_bfloat16"}, {"training": True}),
    ],
)
def test_every_other_use_is_left_to_keras(settings, arguments):
    layer = fused_layer((2, 8, 8, 8), **settings)
    assert not is_fused(tf.function(lambda: layer(tf.ones([2, 8, 8, 8]), **arguments), autograph=False))


def test_instance_normalisation_of_volumes_matches_numpy():
    x = RNG.normal(3, 2, (2, 3, 4, 5, 8)).astype("float32")
    layer = keras.layers.GroupNormalization(-1, epsilon=1e-5)
    layer.build(x.shape)
    layer.set_weights([RNG.uniform(0.5, 2, 8), RNG.normal(size=8)])
    fuse(layer)
    gamma, beta = layer.get_weights()
    standard = (x - x.mean((1, 2, 3), keepdims=True)) / np.sqrt(x.var((1, 2, 3), keepdims=True) + 1e-5)
    assert is_fused(tf.function(layer, autograph=False), x)
    np.testing.assert_allclose(layer(x), standard * gamma + beta, atol=1e-5)
