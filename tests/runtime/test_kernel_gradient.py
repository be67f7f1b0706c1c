import numpy as np
import pytest
import tensorflow as tf

from expkit.runtime import internals, machine, patches, process_state

RNG = np.random.default_rng(0)


def gradients(shape, outputs, size=3, dtype=tf.float32, chosen=("kernel_gradient",), **options):
    x, kernel = (RNG.normal(size=own).astype(dtype.as_numpy_dtype) for own in (shape, (size, size, shape[-1], outputs)))

    @tf.function(autograph=False)
    def traced(x, kernel):
        with tf.GradientTape() as tape:
            tape.watch([x, kernel])
            y = tf.nn.conv2d(x, kernel, **{"strides": 1, "padding": "SAME"} | options)
        upstream = tf.cast(tf.random.stateless_normal(y.shape, [0, 0]), dtype)
        return upstream, *tape.gradient(y, [x, kernel], upstream)

    arguments = [tf.constant(values) for values in (x, kernel)]
    with process_state.restored():
        patches.apply_to_tensorflow(chosen)
        function = traced.get_concrete_function(*arguments)
    is_used = "Conv2DBackpropFilter" not in str(function.graph.as_graph_def())
    return is_used, *(values.numpy().astype("float64") for values in (*arguments, *function(*arguments)))


@pytest.mark.parametrize(
    ("shape", "dtype", "has_amx"),
    [
        *((shape, tf.float32, True) for shape in [(32, 4, 4, 128), (15, 7, 5, 130), (2, 16, 16, 128), (5, 9, 14, 128)]),
        ((15, 7, 5, 130), tf.bfloat16, True),
        ((15, 7, 5, 130), tf.bfloat16, False),
    ],
)
def test_both_gradients_match_numpy(shape, dtype, has_amx, monkeypatch):
    if dtype == tf.bfloat16 and not internals.onednn_takes_bfloat16():
        pytest.skip("Without oneDNN's kernels, TensorFlow's sums in bfloat16 round differently.")
    monkeypatch.setattr(machine, "has_matrix_unit", lambda: has_amx)
    is_used, x, kernel, upstream, of_x, of_kernel = gradients(shape, 129, dtype=dtype)
    _, height, width, _ = shape
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    expected_x, expected_kernel = np.zeros_like(padded), np.zeros_like(kernel)
    for row, column in np.ndindex(3, 3):
        window = np.s_[:, row : row + height, column : column + width]
        expected_kernel[row, column] = np.tensordot(padded[window], upstream, ([0, 1, 2], [0, 1, 2]))
        expected_x[window] += upstream @ kernel[row, column].T
    assert is_used
    tolerance = 1e-5 if dtype == tf.float32 else 2**-7
    for found, expected in ((of_kernel, expected_kernel), (of_x, expected_x[:, 1:-1, 1:-1])):
        np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("options", [{"strides": 2}, {"padding": "VALID"}, {"size": 1}, {"outputs": 64}])
def test_other_convolutions_are_left_to_tensorflow(options):
    assert not gradients((8, 8, 8, 128), **{"outputs": 128} | options)[0]


@pytest.mark.parametrize("chosen", [(), patches.ALL_PATCHES])
def test_it_is_one_of_the_patches(chosen):
    assert gradients((32, 4, 4, 128), 128, chosen=chosen)[0] == bool(chosen)
