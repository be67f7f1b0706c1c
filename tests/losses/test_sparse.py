import numpy as np
import scipy.special
import tensorflow as tf

from expkit.losses.standard import sparse_cross_entropy
from expkit.runtime import internals


def test_compiled_it_has_the_usual_values_and_no_scatter():
    logits = np.random.default_rng(0).normal(size=(5, 4)).astype("float32")
    logits[0, 1] = -np.inf
    labels = np.array([0, 3, 2, 2, 4])

    @tf.function(jit_compile=True, autograph=False)
    def both(logits, labels):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            losses = sparse_cross_entropy(labels, logits)
        return losses, tape.gradient(losses, logits)

    internals.set_op_determinism(True)
    tf.random.set_seed(0)
    arguments = tf.constant(logits), tf.constant(labels)
    losses, gradients = both(*arguments)
    assert "scatter" not in both.experimental_get_compiler_ir(*arguments)("stablehlo")
    chances = scipy.special.softmax(logits[:4], axis=1)
    np.testing.assert_allclose(losses[:4], -np.log(chances[range(4), labels[:4]]), rtol=1e-5)
    np.testing.assert_allclose(gradients[:4], chances - np.eye(4)[labels[:4]], atol=1e-6)
    assert np.isnan(losses[4])
