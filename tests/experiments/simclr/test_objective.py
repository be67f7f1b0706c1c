import numpy as np
import pytest
import tensorflow as tf
from scipy.special import logsumexp

from expkit.experiments.simclr import nt_xent
from expkit.experiments.simclr.objective import contrast
from expkit.vision.classifier import top_k_hits

# Computed with google-research/simclr.
REFERENCE = [
    {
        "temperature": 0.1,
        "view_a": [[0.126, -0.132, 0.64], [0.105, -0.536, 0.362]],
        "view_b": [[1.43, 0.815, -0.064], [-1.16, -1.159, 0.403]],
        "loss": 4.3280811,
        "contrast_acc": 0.5,
        "contrast_entropy": 0.1764724,
        "grad_view_a": [[-6.6329174, -13.1840916, -1.413363], [6.2503347, 6.8040972, 8.2616348]],
        "grad_view_b": [[-0.4678284, 0.5874732, -2.9719367], [-1.3447876, 1.026403, -0.9189887]],
    },
    {
        "temperature": 0.5,
        "view_a": [[-2.325, -0.219, -1.246], [-0.732, -0.544, -0.316], [0.412, 1.043, -0.129], [1.366, -0.665, 0.352]],
        "view_b": [[-1.422, -0.125, -1.989], [-1.654, -1.002, -0.096], [-0.598, 0.834, -0.288], [1.907, -0.45, 0.707]],
        "loss": 1.7336657,
        "contrast_acc": 1.0,
        "contrast_entropy": 0.8995926,
        "grad_view_a": [
            [-0.0705271, -0.0290912, 0.1367146],
            [-0.011806, 0.2438418, -0.39243],
            [0.5549461, -0.2069569, 0.0990835],
            [0.0085143, -0.0038779, -0.0403676],
        ],
        "grad_view_b": [
            [0.0221474, 0.0100459, -0.0164652],
            [-0.0690394, 0.1188931, -0.051456],
            [-0.6768038, -0.5651922, -0.2313946],
            [0.0212663, 0.0848284, -0.0033693],
        ],
    },
    {
        "temperature": 1.0,
        "view_a": [
            [-0.654, -0.13, 0.784, 1.493],
            [-1.259, 1.514, 1.346, 0.781],
            [0.264, -0.314, 1.458, 1.96],
            [1.802, 1.315, 0.357, -1.208],
            [-0.004, 0.656, -1.288, 0.395],
        ],
        "view_b": [
            [-0.224, 0.566, -0.4, 0.831],
            [-1.695, 0.344, 3.085, 0.285],
            [0.593, -0.573, 3.041, 3.28],
            [2.435, -0.889, 0.409, -0.524],
            [1.0, 0.038, 0.534, -0.925],
        ],
        "loss": 3.7946713,
        "contrast_acc": 0.4,
        "contrast_entropy": 1.4855262,
        "grad_view_a": [
            [0.0405707, -0.0743071, 0.1607421, -0.0731068],
            [0.041574, 0.0460173, -0.0523497, 0.0680336],
            [-0.0128843, 0.0328684, -0.0014224, 0.0080592],
            [-0.0623264, 0.0932667, 0.0183341, 0.0139725],
            [-0.1634234, -0.0103928, 0.0586929, 0.2069886],
        ],
        "grad_view_b": [
            [0.1137172, 0.1334348, -0.1199699, -0.1179776],
            [0.0356314, -0.0453883, 0.0236492, 0.0107056],
            [-0.0032231, 0.0175588, 0.0098703, -0.005501],
            [-0.0161073, -0.0707789, 0.0273614, 0.066588],
            [-0.050563, -0.0891403, 0.225789, 0.0720228],
        ],
    },
]


@pytest.mark.parametrize("case", REFERENCE)
def test_loss_metrics_and_gradients_match_the_reference(case):
    views = [tf.constant(case["view_a"]), tf.constant(case["view_b"])]
    with tf.GradientTape() as tape:
        tape.watch(views)
        loss = nt_xent(*views, case["temperature"])
    np.testing.assert_allclose(loss, case["loss"], rtol=1e-5)
    np.testing.assert_allclose(tape.gradient(loss, views), [case["grad_view_a"], case["grad_view_b"]], atol=2e-5)
    expected = [case["loss"], case["contrast_acc"], case["contrast_entropy"]]
    np.testing.assert_allclose(contrast(*views, case["temperature"]), expected, rtol=1e-5)


def test_without_normalisation_it_matches_the_papers_equation_doubled():
    views = np.random.default_rng(0).normal(size=(8, 3))
    similarity = views @ views.T / 0.7
    losses = [logsumexp(np.delete(row, i)) - row[(i + 4) % 8] for i, row in enumerate(similarity)]
    np.testing.assert_allclose(nt_xent(views[:4], views[4:], 0.7, normalize=False), 2 * np.mean(losses), rtol=1e-5)


def test_collapsed_projections_score_chance():
    collapsed = tf.ones([4, 3])
    np.testing.assert_allclose(contrast(collapsed, collapsed, 0.1), [2 * np.log(7), 1 / 4, np.log(4)], rtol=1e-5)


@pytest.mark.parametrize(("rows", "temperature"), [(3, 0.1), (4, 0.0)])
def test_bad_arguments_are_refused(rows, temperature):
    with pytest.raises(ValueError, match="must"):
        nt_xent(tf.ones([4, 3]), tf.ones([rows, 3]), temperature)


@pytest.mark.parametrize("k", [1, 5])
@pytest.mark.parametrize("classes", [3, 10])
def test_top_k_matches_a_stable_sort_where_logits_tie(k, classes):
    generator = np.random.default_rng(0)
    logits, labels = generator.integers(3, size=(200, classes)).astype("float32"), generator.integers(classes, size=200)
    expected = (np.argsort(-logits, kind="stable")[:, :k] == labels[:, None]).any(axis=1)
    np.testing.assert_array_equal(top_k_hits(logits, labels, k), expected)


def test_nan_logits_are_never_hits():
    np.testing.assert_array_equal(top_k_hits(tf.constant([[np.nan, 0.0], [1.0, np.nan]]), [0, 0], 5), [0, 0])
