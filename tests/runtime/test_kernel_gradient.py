import json

import numpy as np
import pytest
import tensorflow as tf

import expkit
from expkit.runtime import internals, kernel_gradient, machine, process_state, winograd
from tests.shrunk import BRIEF

RNG = np.random.default_rng(0)


def gradients(shape, outputs, size=3, dtype=tf.float32, **options):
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
        kernel_gradient.use_matrix_products()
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


@pytest.mark.slow
def test_a_run_keeps_the_arithmetic_that_it_began_with(workdir, monkeypatch):
    calls, original = [], winograd.kernel_gradient
    monkeypatch.setattr(winograd, "kernel_gradient", lambda *both: calls.append(1) or original(*both))
    wide = [*BRIEF, "model.convnet.widths=[128, 128]", "model.convnet.strides=[1, 1]", "Experiment.batch_size=8"]

    def uses_it(folder, steps):
        calls.clear()
        expkit.run("classify.gin", [*wide, f"Experiment.train_steps={steps}"], "train", folder, allow_changes=True)
        return bool(calls)

    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("expkit.session.build_facts.of_new_run", dict)
        assert not uses_it("old", 1)
    assert json.loads((workdir / "old/checkpoints/ckpt-1/manifest.json").read_text()).get("memory", {}) == {}
    assert [uses_it("old", 2), uses_it("new", 1), uses_it("new", 2)] == [False, True, True]
