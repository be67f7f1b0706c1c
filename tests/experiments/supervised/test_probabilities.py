"""What `task.supervised` serves and scores as probabilities, against SciPy, for every way of giving a loss."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import losses, metrics
from scipy.special import expit, softmax
from sklearn import metrics as reference

import expkit
from expkit.evaluation.scores import Auc
from expkit.experiments.supervised import Supervised
from expkit.losses import CrossEntropy
from expkit.session.builder import policy
from tests.config.configs import loading

pytestmark = pytest.mark.bare

rng = np.random.default_rng(0)
LOGITS = rng.normal(0, 3, (200, 4)).astype("float32")
CLASS = (LOGITS + rng.gumbel(size=LOGITS.shape)).argmax(1).astype("int32")
LABELS = (rng.random(LOGITS.shape) < expit(LOGITS)).astype("float32")
# The outputs before any activation, and their targets.
DATA = {
    "sparse": (LOGITS, CLASS),
    "column": (LOGITS, CLASS[:, None]),
    "one_hot": (LOGITS, np.eye(4, dtype="float32")[CLASS]),
    "binary": (LOGITS[:, :1], LABELS[:, 0].astype("int32")),
    "flat": (LOGITS[:, 0], LABELS[:, 0]),
    "labels": (LOGITS, LABELS),
    "pixels": (LOGITS[:, :, None], LABELS[:, :, None]),
}


def built(data, loss, activation=None, wanted=()):
    """Returns the task, a model that only applies `activation` to its input, and a batch."""
    batch = dict(zip(("input", "label"), map(tf.constant, DATA[data]), strict=True))
    x = keras.Input(batch["input"].shape[1:])
    task = Supervised(lambda: keras.Model(x, keras.layers.Activation(activation)(x)), loss, wanted)
    features = {name: tf.TensorSpec(values.shape[1:], values.dtype) for name, values in batch.items()}
    return task, task.build(expkit.DataInfo(200, features)), batch


def served(*arguments):
    task, model, batch = built(*arguments)
    return {name: values.numpy() for name, values in task.serve(model, batch).items()}


def score(data, loss, activation, metric):
    task, model, batch = built(data, loss, activation, [metric])
    _, made = task.metrics()
    made.update({name: values.numpy() for name, values in task.evaluate(model, batch, None).items()})
    return next(iter(made.result().values()))


def assert_probabilities(outputs, data, atol=1e-6):
    if data == "labels":
        expected = expit(LOGITS)
        np.testing.assert_array_equal(outputs["present"], LOGITS > 0)
    else:
        is_binary = data in ("binary", "flat")
        expected = expit(LOGITS[:, :1] * [-1, 1]) if is_binary else softmax(LOGITS, axis=1)
        np.testing.assert_array_equal(outputs["class_id"], outputs["probabilities"].argmax(1))
    np.testing.assert_allclose(outputs["probabilities"], expected, atol=atol)


ENTROPIES = [
    *((name, "sparse") for name in ("SparseCategoricalCrossentropy", "SparseCategoricalFocalCrossentropy")),
    ("SparseCategoricalCrossentropy", "column"),
    *((name, "one_hot") for name in ("CategoricalCrossentropy", "CategoricalFocalCrossentropy")),
    *((name, data) for name in ("BinaryCrossentropy", "BinaryFocalCrossentropy") for data in ("binary", "labels")),
    ("BinaryCrossentropy", "flat"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "data"), ENTROPIES)
def test_each_cross_entropy_of_keras_in_each_form(name, data):
    kind = getattr(losses, name)
    function, activation = kind().fn, "sigmoid" if "Binary" in name else "softmax"
    of_logits = (
        kind(from_logits=True),
        functools.partial(function, from_logits=True),
        lambda y_true, y_pred: 3 * function(y_true, y_pred, from_logits=True),
    )
    for loss in of_logits:
        assert_probabilities(served(data, loss), data)
    for loss in (name, function.__name__, kind, function, kind(from_logits=True)):
        assert_probabilities(served(data, loss, activation), data)


class Wrapped(losses.Loss):
    def call(self, y_true, y_pred):
        return losses.sparse_categorical_crossentropy(y_true, y_pred, from_logits=True)


def by_hand(y_true, y_pred):
    return tf.reduce_mean(tf.reduce_logsumexp(y_pred, 1) - tf.reduce_sum(y_true * y_pred, 1))


@pytest.mark.parametrize(
    ("data", "loss", "activation"),
    [
        ("sparse", Wrapped, None),
        ("sparse", CrossEntropy, None),
        ("sparse", losses.SparseCategoricalCrossentropy(True, ignore_class=0), None),
        ("sparse", losses.SparseCategoricalCrossentropy(True), "log_softmax"),
        ("sparse", "sparse_categorical_crossentropy", "exponential"),
        ("sparse", "sparse_categorical_crossentropy", lambda x: tf.nn.softmax(x) / 2 + tf.nn.softmax(x) / 2),
        ("sparse", losses.CategoricalGeneralizedCrossEntropy, "softmax"),
        ("one_hot", by_hand, None),
        ("one_hot", losses.CategoricalCrossentropy(True, label_smoothing=0.6), None),
        ("one_hot", losses.CategoricalFocalCrossentropy(gamma=5.0, from_logits=True), None),
        ("one_hot", "kl_divergence", "softmax"),
        ("one_hot", "mse", tf.nn.softmax),
        ("binary", losses.BinaryCrossentropy(True, label_smoothing=0.6), None),
        ("binary", losses.BinaryFocalCrossentropy(True, gamma=5.0, from_logits=True), None),
        ("binary", lambda y_true, y_pred: tf.nn.weighted_cross_entropy_with_logits(y_true, y_pred, 9.0), None),
        ("binary", "mse", "sigmoid"),
    ],
)
def test_other_losses_and_activations(data, loss, activation):
    assert_probabilities(served(data, loss, activation), data)


def test_keras_trains_the_softmax_of_what_precedes_a_sigmoid():
    assert_probabilities(served("sparse", "sparse_categorical_crossentropy", "sigmoid"), "sparse", atol=1e-3)


def test_a_softmax_in_half_precision_is_not_applied_twice():
    with policy("mixed_float16"):
        outputs = served("sparse", losses.SparseCategoricalCrossentropy(True), "softmax")
    assert_probabilities(outputs, "sparse", atol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("data", ["flat", "binary", "one_hot"])
def test_regressions_and_margins_give_no_probabilities(data):
    others = "mse mae mape msle huber log_cosh poisson cosine_similarity hinge squared_hinge categorical_hinge dice"
    for loss in [*others.split(), losses.Tversky, losses.Huber(3.0), tf.nn.log_poisson_loss]:
        assert served(data, loss).keys() == {"output"}, loss


def test_a_sigmoid_that_bounds_a_regression_gives_no_probabilities():
    assert served("flat", "mse", "sigmoid").keys() == {"output"}


TRUE, CHANCE = LABELS[:, 0], expit(LOGITS[:, 0])


@pytest.mark.parametrize("activation", [None, "sigmoid"])
@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("accuracy", reference.accuracy_score(TRUE, CHANCE > 0.5)),
        ("binary_accuracy", reference.accuracy_score(TRUE, CHANCE > 0.5)),
        (metrics.binary_accuracy, reference.accuracy_score(TRUE, CHANCE > 0.5)),
        (lambda: metrics.BinaryAccuracy(threshold=0.0), reference.accuracy_score(TRUE, CHANCE > 0.5)),
        ("Precision", reference.precision_score(TRUE, CHANCE > 0.5)),
        (lambda: metrics.Recall(0.9), reference.recall_score(TRUE, CHANCE > 0.9)),
        (lambda: metrics.AUC(20_000), reference.roc_auc_score(TRUE, CHANCE)),
        (lambda: metrics.AUC(20_000, from_logits=True), reference.roc_auc_score(TRUE, CHANCE)),
        ("binary_crossentropy", reference.log_loss(TRUE, CHANCE)),
        (losses.BinaryCrossentropy, reference.log_loss(TRUE, CHANCE)),
        (lambda: metrics.BinaryCrossentropy(from_logits=True), reference.log_loss(TRUE, CHANCE)),
    ],
)
def test_keras_metrics_get_what_they_take(metric, expected, activation):
    loss = losses.BinaryCrossentropy(from_logits=not activation)
    assert score("binary", loss, activation, metric) == pytest.approx(expected, abs=2e-4)


@pytest.mark.slow
def test_functions_whose_from_logits_is_bound_in_gin():
    bindings = [
        "Experiment.task = @task.supervised",
        "supervised.model = @model.mlp",
        "supervised.loss = @keras.losses.binary_crossentropy",
        "supervised.metrics = [@keras.metrics.binary_focal_crossentropy]",
        "keras.losses.binary_crossentropy.from_logits = True",
        "keras.metrics.binary_focal_crossentropy.from_logits = True",
        "keras.metrics.binary_focal_crossentropy.gamma = 0.0",
    ]
    with loading(*bindings, files=["classify.gin"]) as spec:
        loss, (metric,) = (spec.root().task.arguments[name].value for name in ("loss", "metrics"))
        assert_probabilities(served("binary", loss), "binary")
        assert score("binary", loss, None, metric) == pytest.approx(reference.log_loss(TRUE, CHANCE), abs=2e-4)


def test_a_metric_of_each_pixel_gets_probabilities():
    found = score("pixels", losses.BinaryCrossentropy(True), None, "Precision")
    assert found == pytest.approx(reference.precision_score(LABELS.ravel(), LOGITS.ravel() > 0))


def test_a_metric_of_your_own_gets_the_output():
    def binary_mean(y_true, y_pred):
        return y_pred

    found = score("binary", losses.BinaryCrossentropy(True), None, binary_mean)
    assert found == pytest.approx(LOGITS[:, 0].mean(), abs=1e-5)


@pytest.mark.parametrize("activation", [None, "softmax"])
def test_expkit_s_scores_get_logits(activation):
    expected = reference.roc_auc_score(CLASS, softmax(LOGITS.astype(float), axis=1), multi_class="ovr")
    loss = losses.SparseCategoricalCrossentropy(from_logits=not activation)
    assert score("sparse", loss, activation, Auc) == pytest.approx(expected, abs=1e-6)
