import numpy as np
import pytest
import tensorflow as tf

from expkit.losses import Cox


@pytest.mark.slow
def test_compiled_it_has_the_same_values_and_gradients():
    rng = np.random.default_rng(0)
    target = tf.constant(np.stack([rng.integers(-1, 2, 12), rng.integers(0, 5, 12)], axis=1), tf.float32)

    def terms(risks):
        with tf.GradientTape() as tape:
            tape.watch(risks)
            values = Cox()(target, risks).values
        return values, tf.convert_to_tensor(tape.gradient(values, risks))

    risks = tf.constant(rng.normal(0, 3, (12, 1)), tf.float32)
    for compiled, plain in zip(tf.function(terms, jit_compile=True)(risks), terms(risks), strict=True):
        np.testing.assert_allclose(compiled, plain, atol=1e-5)
