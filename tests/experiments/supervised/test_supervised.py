"""`task.supervised` against `model.fit` and `model.evaluate` on the same model and data."""

import functools
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import expkit
from tests import once
from tests.runs_on_disk import BLANK, TWO_REPLICAS, assert_resumes_exactly, load, weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("workdir")]

rng = np.random.default_rng(0)
X, Z = rng.normal(size=(2, 24, 3)).astype("float32")
CLASS, AMOUNT, WEIGHT = X.argmax(1), X.sum(1) + Z[:, 0], rng.uniform(0, 2, 24).astype("float32")
TOKENS = rng.integers(1, 5, (24, 6)) * (np.arange(6) < rng.integers(1, 7, (24, 1)))
WORDS = np.array(["good film", "bad film", "très good", "bad bad"] * 6)
builds = itertools.count()


def dense(units, activation=None, name=None):
    return layers.Dense(units, activation, kernel_initializer=keras.initializers.RandomNormal(0, 0.5, 1), name=name)


def classifier():
    return keras.Sequential([dense(4, "tanh"), dense(3, "softmax")])


def two_ways():
    x, z = keras.Input((3,), name="x"), keras.Input((3,), name="z")
    hidden = dense(4, "tanh", "features")(layers.Concatenate()([x, z]))
    return keras.Model({"x": x, "z": z}, {"kind": dense(3)(hidden), "amount": dense(1)(hidden)})


def in_order():
    x, z = keras.Input((3,)), keras.Input((3,))
    return keras.Model([x, z], [dense(1, "sigmoid", "sign")(x), dense(1, name="amount")(layers.Subtract()([x, z]))])


def tagger():
    embedding = layers.Embedding(5, 3, keras.initializers.RandomNormal(seed=1), mask_zero=True)
    return keras.Sequential([keras.Input((6,), dtype="int64"), embedding, dense(5, "softmax")])


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.head = dense(1)

    def call(self, x):
        return self.head(x)


def reader():
    words = layers.TextVectorization(output_mode="multi_hot")
    words.adapt(WORDS)
    return keras.Sequential([keras.Input((), dtype="string"), words, dense(1, "sigmoid")])


def adapted():
    """Sees other data in every build, as a model does that adapts to a sample."""
    normalization = layers.Normalization()
    normalization.adapt(X + next(builds))
    return keras.Sequential([keras.Input((3,)), normalization, dense(1)])


@expkit.register("loss")
def root_of_mean(y_true, y_pred):
    return tf.sqrt(tf.reduce_mean(tf.square(y_true - y_pred)))


SPARSE = "sparse_categorical_crossentropy"
LOGITS = "keras.losses.SparseCategoricalCrossentropy"
# A model, its data, the arguments of `compile`, and the bindings that mean the same.
CASES = {
    "names": (classifier, (X, CLASS), {"loss": SPARSE, "metrics": ["accuracy"]}, []),
    "weighted": (
        classifier,
        (X, np.eye(3)[CLASS], WEIGHT),
        {"loss": "categorical_crossentropy", "metrics": ["accuracy"]},
        [],
    ),
    "dicts": (
        two_ways,
        ({"x": X, "z": Z}, {"kind": CLASS, "amount": AMOUNT}),
        {
            "loss": {"kind": keras.losses.SparseCategoricalCrossentropy(True), "amount": keras.losses.Huber(0.5)},
            "loss_weights": {"kind": 1.0, "amount": 0.3},
            "metrics": {"kind": ["accuracy"], "amount": ["mae"]},
        },
        [
            f"supervised.loss = {{'kind': @{LOGITS}, 'amount': @keras.losses.Huber()}}",
            f"{LOGITS}.from_logits = True",
            "keras.losses.Huber.delta = 0.5",
        ],
    ),
    "lists": (in_order, ((X, Z), (AMOUNT > 0, AMOUNT)), {"loss": ["binary_crossentropy", "mse"]}, []),
    "masked": (tagger, (TOKENS, TOKENS % 3), {"loss": SPARSE, "metrics": ["accuracy"]}, []),
    "scalar": (Subclassed, (X, AMOUNT), {"loss": root_of_mean}, ["supervised.loss = @loss.root_of_mean"]),
    "text": (
        reader,
        (WORDS, np.arange(24) % 2),
        {"loss": "binary_crossentropy", "metrics": [keras.metrics.AUC(7, name="auc")]},
        ["supervised.metrics = [@keras.metrics.AUC]", "keras.metrics.AUC.num_thresholds = 7"],
    ),
    "adapted": (adapted, (X, AMOUNT), {"loss": "mse"}, []),
}


@expkit.register("model")
def case_model(case: str):
    return CASES[case][0]()


@expkit.register("dataset")
def case_data(case: str):
    return tf.data.Dataset.from_tensor_slices(CASES[case][1]).batch(24)


def config(case):
    _, _, arguments, bindings = CASES[case]
    literal = [f"supervised.{name} = {value!r}" for name, value in arguments.items() if "<" not in repr(value)]
    return [
        "Experiment.task = @task.supervised",
        "supervised.model = @model.case_model",
        f"case_model.case = {case!r}",
        f"case_data.case = {case!r}",
        "from_tf_data.function = @dataset.case_data",
        "Experiment.train_data = @dataset.from_tf_data",
        "Experiment.eval_data = {'eval': @dataset.from_tf_data}",
        "Experiment.score_seen = 'all'",
        "Experiment.batch_size = 24",
        "Experiment.eval_batch_size = 10",
        "Experiment.train_steps = 10",
        "Experiment.learning_rate = 0.05",
        *literal,
        *bindings,
    ]


def finished(case, bindings=()):
    """Returns the run, which tests share."""
    name = "-".join(["supervised", case, *(binding.split()[0] for binding in bindings)])
    return once.made(name, lambda folder: expkit.run(BLANK, [*config(case), *bindings], run_dir=folder / "run")) / "run"


@functools.cache
def fitted(case):
    """Returns the weights and the scores that Keras reaches."""
    make, _, arguments, _ = CASES[case]
    model = make()
    model.compile(keras.optimizers.Adam(0.05), run_eagerly=True, **arguments)
    model.fit(case_data(case).repeat(), steps_per_epoch=10, verbose=0, shuffle=False)
    if case == "scalar":  # It is scored one example at a time.
        return model.get_weights(), {"loss": np.abs(model(X)[:, 0] - AMOUNT).mean()}
    return model.get_weights(), model.evaluate(case_data(case), verbose=0, return_dict=True)


@pytest.mark.parametrize(
    ("case", "bindings"),
    [
        *((case, []) for case in ("names", "dicts", "weighted", "lists", "masked", "scalar", "text")),
        *((case, TWO_REPLICAS) for case in ("dicts", "masked", "scalar", "text")),
        ("weighted", ["Experiment.accumulation_steps = 3"]),
    ],
    ids=str,
)
def test_it_trains_and_scores_as_keras_does(case, bindings):
    run, (reached, expected) = finished(case, bindings), fitted(case)
    for own, other in zip(weights(run), reached, strict=True):
        np.testing.assert_allclose(own, other, atol=3e-5)
    scores = load(run / "result.json")
    found = {name.removeprefix("eval/").replace("/", "_"): scores[name] for name in scores if name.startswith("eval/")}
    assert found == pytest.approx({**expected, "examples": 24, "left_out": 0, "seen": 24}, abs=1e-4)


def test_mixed_precision_resumes_exactly():
    assert_resumes_exactly([*config("dicts"), "Experiment.precision = 'mixed_float16'", *TWO_REPLICAS])


@pytest.mark.parametrize("case", ["masked", "scalar"])
def test_accumulation_is_refused_where_it_would_change_the_loss(case):
    with pytest.raises(expkit.UsageError, match="accumulation_steps would change the loss"):
        expkit.run(BLANK, [*config(case), "Experiment.accumulation_steps = 2"], "check")


def test_the_export_has_the_vocabulary_and_gives_probabilities():
    run = finished("text")
    served = tf.saved_model.load(run / "export/saved_model").signatures["serving_default"](input=tf.constant(WORDS[:4]))
    assert served["class_id"].numpy().tolist() == [0, 1, 0, 1]
    np.testing.assert_allclose(served["probabilities"][:, 1:], expkit.load(run).predict(input=WORDS[:4])["output"])


def test_adapted_statistics_stay_those_that_were_trained_with():
    scores = expkit.run(BLANK, config("adapted"), run_dir="run")
    served = tf.saved_model.load("run/export/saved_model").signatures["serving_default"](input=tf.constant(X))
    for outputs in (served, expkit.load("run").predict(input=X)):
        assert np.square(outputs["output"][:, 0] - AMOUNT).mean() == pytest.approx(scores["eval/loss"], rel=1e-5)


def test_a_stored_config_with_keras_references_runs_again():
    run = finished("dicts")
    assert expkit.run(run / "operative_config.gin", run_dir="again") == load(run / "result.json")


@pytest.mark.parametrize(
    ("case", "bindings", "message"),
    [
        ("names", ["supervised.loss = 'crossentropy'"], "Keras has no loss 'crossentropy'"),
        ("names", ["supervised.metrics = ['acuracy']"], "Keras has no metric 'acuracy'"),
        ("names", ["supervised.loss = @keras.losses.Hubert"], "keras.losses has no Hubert. Did you mean"),
        ("names", [f"supervised.loss = @{LOGITS}", f"{LOGITS}.reduction = 'sum'"], "reduction 'sum'"),
        ("names", ["keras.losses.Huber.delta = 2"], "no effect"),
        ("names", ["supervised.inputs = 'x'"], "no feature 'x', only input, label"),
        ("names", ["supervised.metrics = [@metric.knn]"], "belongs in Experiment.metrics"),
        ("names", ["case_data.case = 'dicts'", "case_model.case = 'lists'"], "unclear which of the features"),
        ("dicts", ["supervised.loss_weights = {'kinds': 2}"], "no output 'kinds'"),
        ("lists", ["supervised.loss = ['mse']"], "an item for each of the outputs sign, amount"),
    ],
)
def test_a_mistake_is_named(case, bindings, message):
    with pytest.raises(expkit.UsageError, match=message):
        expkit.run(BLANK, [*config(case), *bindings], "check")
