"""The gradient of max pooling under XLA with op determinism, which XLA refuses on a CPU as on a GPU."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from expkit.runtime import internals, patches, process_state


@pytest.fixture(autouse=True)
def deterministic():
    internals.set_op_determinism(True)


def gradient(images, upstream, window, stride, padding, **options):
    @tf.function(autograph=False, **options)
    def differentiate(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            pooled = tf.nn.max_pool(x, window, stride, padding)
        return tape.gradient(pooled, x, tf.cast(upstream, x.dtype))

    return differentiate(tf.constant(images)).numpy()


def reference(images, upstream, window, stride):
    """Each window's gradient goes to its first maximum."""
    result, sides, counts = np.zeros_like(images), images.shape[1:-1], upstream.shape[1:-1]
    before = [max((count - 1) * stride + window - side, 0) // 2 for count, side in zip(counts, sides, strict=True)]
    for example, *place, channel in itertools.product(*map(range, upstream.shape)):
        starts = [index * stride - margin for index, margin in zip(place, before, strict=True)]
        box = (example, *(slice(max(start, 0), start + window) for start in starts), channel)
        result[box][np.unravel_index(images[box].argmax(), images[box].shape)] += upstream[(example, *place, channel)]
    return result


@pytest.mark.parametrize(
    ("sides", "window", "stride", "padding"),
    [
        ((8, 7), 3, 2, "SAME"),
        ((8, 7), 3, 2, "VALID"),
        ((5, 6), 2, 3, "SAME"),
        ((4, 5, 3), 2, 2, "SAME"),
        ((6,), 3, 1, "SAME"),
    ],
)
def test_it_compiles_and_has_tensorflows_values(sides, window, stride, padding):
    rng = np.random.default_rng(0)
    images = rng.integers(-3, 0, (2, *sides, 2)).astype("float32")  # With many ties, and below any padding of zeros.
    upstream = rng.integers(1, 99, tf.nn.max_pool(images, window, stride, padding).shape).astype("float32")
    patches.apply_to_tensorflow(["max_pool_gradient"])
    found = gradient(images, upstream, window, stride, padding, jit_compile=True)
    np.testing.assert_array_equal(found, reference(images, upstream, window, stride))
    np.testing.assert_array_equal(found, gradient(images, upstream, window, stride, padding))


def test_after_the_run_tensorflow_has_its_own_again_and_still_refuses_it():
    with process_state.restored():
        patches.apply_to_tensorflow(["max_pool_gradient"])
    with pytest.raises(tf.errors.UnimplementedError, match="deterministic XLA"):
        gradient(np.ones([1, 2, 2, 1], "float32"), np.ones([1, 1, 1, 1]), 2, 2, "SAME", jit_compile=True)
