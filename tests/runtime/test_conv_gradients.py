import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from expkit.runtime import internals, onednn, patches, process_state

pytestmark = pytest.mark.skipif(not internals.uses_onednn(), reason="Without oneDNN, TensorFlow's own ops are used.")

# The shapes of the input and the kernel, the strides, the padding and the dilation.
CASES = {
    "padded_depth": ((2, 4, 5, 6, 9), (3, 3, 3, 9, 5), (1, 1, 1), "SAME", 1),
    "strided_volume": ((2, 4, 5, 6, 1), (3, 3, 3, 1, 8), (2, 2, 2), "SAME", 1),
    "even_kernel": ((1, 3, 4, 5, 2), (2, 2, 2, 2, 3), (1, 2, 1), "SAME", 1),
    "one_voxel": ((3, 1, 1, 1, 6), (3, 3, 3, 6, 4), (2, 2, 2), "SAME", 1),
    "pointwise": ((2, 4, 5, 6, 3), (1, 1, 1, 3, 4), (2, 1, 2), "SAME", 1),
    "large_volume": ((1, 16, 16, 16, 32), (3, 1, 2, 32, 2), (2, 2, 2), "SAME", 1),
    "small_map": ((3, 2, 3, 5), (7, 7, 5, 4), (1, 2), "SAME", 1),
    "patches": ((2, 33, 37, 3), (16, 16, 3, 4), (16, 16), "VALID", 1),
    "wide": ((2, 1, 40, 5), (1, 31, 5, 4), (1, 3), "SAME", 1),
    "gaps": ((2, 9, 11, 2), (2, 2, 2, 4), (3, 4), "VALID", 1),
    "dilated": ((2, 7, 3, 3), (3, 3, 3, 4), (1, 1), "SAME", 3),
    "dilated_and_strided": ((2, 7, 9, 3), (3, 3, 3, 4), (2, 2), "SAME", 2),
    "explicit": ((2, 2, 6, 3), (3, 3, 3, 4), (1, 2), [[0, 0], [2, 1], [0, 3], [0, 0]], 1),
    "single_image": ((1, 6, 7, 5), (3, 3, 5, 4), (2, 1), "SAME", 1),
    "depthwise": ((2, 9, 8, 5), (7, 7, 5, 2), (2, 2), "SAME", 1),
    "depthwise_small_map": ((2, 1, 2, 8), (3, 3, 8, 1), (1, 1), "SAME", 1),
}


def by_numpy(name, x, kernel, upstream=None):
    """Returns the output, and the gradients of its product with `upstream`, one tap at a time."""
    *_, strides, padding, dilation = CASES[name]
    window, sides = np.array(kernel.shape[:-2]), np.array(x.shape[1:-1])
    reach = (window - 1) * dilation + 1
    if isinstance(padding, str):
        total = np.maximum((-(-sides // strides) - 1) * strides + reach - sides, 0) * (padding == "SAME")
        padding = [(0, 0), *zip(total // 2, total - total // 2, strict=True), (0, 0)]
    padded = np.pad(x.astype("float64"), padding)
    counts = (padded.shape[1:-1] - reach) // strides + 1
    y, of_padded, of_kernel = 0, np.zeros_like(padded), np.zeros(kernel.shape)
    for tap in np.ndindex(*window):
        starts = np.array(tap) * dilation
        under = (slice(None), *map(slice, starts, starts + (counts - 1) * strides + 1, strides))
        rows = padded[under].reshape(-1, x.shape[-1])
        # A depthwise kernel is a full one that is zero between different channels.
        spread = np.eye(x.shape[-1])[:, :, None] if "depthwise" in name else np.ones((1, 1, 1))
        matrix = (spread * kernel[tap][:, None]).reshape(x.shape[-1], -1)
        y = y + (rows @ matrix).reshape(len(x), *counts, -1)
        if upstream is not None:
            flat = upstream.reshape(len(rows), -1)
            of_padded[under] += (flat @ matrix.T).reshape(padded[under].shape)
            of_kernel[tap] = (spread * (rows.T @ flat).reshape(x.shape[-1], -1, kernel.shape[-1])).sum(1)
    inner = (slice(before, before + side) for (before, _), side in zip(padding, x.shape, strict=True))
    return y, of_padded[*inner], of_kernel


def convolve(name, x, kernel):
    *_, strides, padding, dilation = CASES[name]
    if "depthwise" in name:
        return tf.nn.depthwise_conv2d(x, kernel, [1, *strides, 1], padding)
    op = tf.nn.conv2d if len(strides) == 2 else tf.nn.conv3d
    return op(x, kernel, [1, *strides, 1], padding, dilations=[1, *[dilation] * len(strides), 1])


def arrays(name):
    rng = np.random.default_rng(0)
    x, kernel = (rng.normal(size=shape).astype("float32") for shape in CASES[name][:2])
    return x, kernel, rng.normal(size=by_numpy(name, x, kernel)[0].shape).astype("float32")


def differentiated(function, values, mode="static"):
    """Returns `function(x, kernel)` and both gradients of its product with `upstream`, for those three `values`."""

    def step(x, kernel, upstream):
        with tf.GradientTape() as tape:
            tape.watch([x, kernel])
            y = function(x, kernel)
        return y, *tape.gradient(y, [x, kernel], upstream)

    if mode != "eager":
        x, kernel, upstream = (own.shape for own in values)
        if mode == "open":
            x, upstream = ([*[None] * (len(shape) - 1), shape[-1]] for shape in (x, upstream))
        specs = [tf.TensorSpec(shape) for shape in (x, kernel, upstream)]
        step = tf.function(step, specs, autograph=False, jit_compile=mode == "xla")
    with process_state.restored():
        patches.apply_to_tensorflow(patches.ALL_PATCHES)
        return step(*map(tf.constant, values))


def assert_close(found, expected):
    for own, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(own, wanted, atol=1e-5 * np.abs(wanted).max())
        assert own.shape == wanted.shape


@pytest.mark.parametrize(
    ("name", "mode"), [*itertools.product(CASES, ["static", "open", "eager"]), ("strided_volume", "xla")]
)
def test_the_output_and_both_gradients_match_numpy(name, mode):
    values = arrays(name)
    assert_close(differentiated(lambda x, kernel: convolve(name, x, kernel), values, mode), by_numpy(name, *values))


@pytest.mark.parametrize("mode", ["static", "open", "eager"])
@pytest.mark.parametrize("name", ["padded_depth", "strided_volume", "small_map", "patches", "single_image"])
def test_so_do_those_of_a_transposed_convolution(name, mode):
    x, kernel, y = arrays(name)
    _, _, strides, padding, _ = CASES[name]
    found = differentiated(lambda y, k: tf.nn.conv_transpose(y, k, x.shape, strides, padding), (y, kernel, x), mode)
    of_y, transposed, of_kernel = by_numpy(name, x, kernel, y)
    assert_close(found, (transposed, of_y, of_kernel))


@pytest.mark.parametrize("name", ["strided_volume", "small_map"])
def test_the_gradients_can_be_differentiated_again(name):
    x, kernel, upstream = arrays(name)

    def of_kernel(x, upstream):
        with tf.GradientTape() as tape:
            tape.watch(weights := tf.constant(kernel))
            y = convolve(name, x, weights)
        return tape.gradient(y, weights, upstream)

    y, of_x, expected = by_numpy(name, x, kernel, upstream)
    assert_close(differentiated(of_kernel, (x, upstream, kernel)), (expected, of_x, y))


def test_a_single_image_is_a_volume_only_in_a_run_and_never_in_an_export():
    def ops():
        traced = tf.function(lambda x: tf.nn.conv2d(x, tf.ones([3, 3, 2, 2]), 1, "SAME"), autograph=False)
        graph = traced.get_concrete_function(tf.TensorSpec([1, 4, 4, 2])).graph
        return [op.type for op in graph.get_operations() if op.type.startswith("Conv")]

    with process_state.restored():
        patches.apply_to_tensorflow(["onednn_convolutions"])
        assert ops() == ["Conv3D"]
        with onednn.exporting():
            assert ops() == ["Conv2D"]
    assert ops() == ["Conv2D"]


def test_a_loaded_models_layer_takes_a_single_image_as_a_volume_when_called_eagerly(monkeypatch):
    x, kernel, _ = arrays("single_image")
    layer, calls, conv3d = keras.layers.Conv2D(4, 3, (2, 1), "same", use_bias=False), [], tf.nn.conv3d
    layer.build(x.shape)
    layer.kernel.assign(kernel)
    onednn.mend_for_good(layer)
    monkeypatch.setattr(tf.nn, "conv3d", lambda *arguments: calls.append(1) or conv3d(*arguments))
    assert_close([layer(x), tf.function(layer)(x)], [by_numpy("single_image", x, kernel)[0]] * 2)
    assert len(calls) == 1
