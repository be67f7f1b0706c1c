"""Batch norm on two replicas, which communicate through the collectives that GPUs use."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from expkit.runtime import batch_norm, gpu_ops, process_state, strategies


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.slow
def test_one_all_reduce_each_way_gives_the_whole_batchs_outputs_and_gradients(is_masked):
    rng, strategy = np.random.default_rng(0), strategies.mirrored(cpu_replicas=2)
    inputs, upstream = rng.normal(2, 3, (2, 6, 5, 3)).astype("float32")
    mask = rng.random((6, 5)) < (0.6 if is_masked else 1)
    with strategy.scope():
        model = keras.Sequential([keras.Input([5, 3]), layer := keras.layers.BatchNormalization(momentum=0.0)])

    def own_half():
        half = tf.distribute.get_replica_context().replica_id_in_sync_group * 3 + tf.range(3)
        x = tf.gather(inputs, half)
        with tf.GradientTape() as tape:
            tape.watch(x)
            outputs = layer(x, training=True, mask=tf.gather(mask, half) if is_masked else None)
        return outputs, tape.gradient(outputs, x, tf.gather(upstream * mask[..., None].astype("float32"), half))

    with process_state.restored():
        batch_norm.set_synchronized(model, True, packed=True)
        traced = tf.function(lambda: strategy.run(own_half), autograph=False).get_concrete_function()
    outputs, gradients = (np.concatenate(strategy.experimental_local_results(value))[mask] for value in traced())

    x, dy = inputs[mask].astype("float64"), upstream[mask]
    deviation = np.sqrt(x.var(0) + layer.epsilon)
    normal = (x - x.mean(0)) / deviation
    np.testing.assert_allclose(outputs, normal, atol=1e-5)
    np.testing.assert_allclose(gradients, (dy - dy.mean(0) - normal * (dy * normal).mean(0)) / deviation, atol=1e-5)
    np.testing.assert_allclose(layer.moving_variance.value.values, [x.var(0)] * 2, rtol=1e-5)
    assert sum(op.node.op.startswith("Collective") for op in gpu_ops.of_function(traced)) == 2 * 2  # On each replica.
