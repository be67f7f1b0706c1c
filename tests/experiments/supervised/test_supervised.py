"""`task.supervised` against `model.fit` and `model.evaluate` on the same model and data."""

import functools
import itertools
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import expkit
from expkit.statistics.predicted import STANDARD
from tests import once
from tests.runs_on_disk import BLANK, TWO_REPLICAS, assert_resumes_exactly, load, weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("workdir"), pytest.mark.bare]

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


class Penalty(layers.Layer):
    """Its terms are a mean, a statistic of the whole batch, and a vector."""

    def call(self, x):
        self.add_loss(0.1 * tf.reduce_mean(tf.square(x - 1)))
        self.add_loss(0.2 * tf.math.reduce_variance(x))
        self.add_loss(0.01 * tf.reduce_mean(x, axis=0))
        return x


def penalised():
    first = dense(4, "tanh")
    first.kernel_regularizer, first.activity_regularizer = keras.regularizers.L2(0.02), keras.regularizers.L1(0.03)
    return keras.Sequential([keras.Input((3,)), keras.Sequential([first, Penalty()]), dense(1)])


def regularised():
    model = Subclassed()
    model.head.kernel_regularizer = keras.regularizers.L2(0.5)
    return model


def active():
    return keras.Sequential([keras.Input((3,)), dense(2), layers.ActivityRegularization(l2=0.3), dense(1)])


def sequence_model(masks, *top):
    embedding = layers.Embedding(5, 3, keras.initializers.RandomNormal(seed=1), mask_zero=masks)
    return keras.Sequential([keras.Input((None,), dtype="int64"), embedding, *top])


def pooled(masks=True):
    return sequence_model(masks, layers.GlobalAveragePooling1D(), dense(1))


def signal_model():
    return keras.Sequential([keras.Input((None, 1)), layers.Masking(-1.0), layers.GlobalAveragePooling1D(), dense(1)])


def sequences(per_token=False):
    def trim(tokens, amount):
        tokens = tokens[tokens > 0]
        return tokens, tokens % 3 if per_token else amount

    order = np.argsort((TOKENS > 0).sum(1) + 2 * Z[:, 1], kind="stable")
    return tf.data.Dataset.from_tensor_slices((TOKENS[order], AMOUNT[order])).map(trim)


def signals():
    return sequences().map(lambda x, y: (tf.cast(x, tf.float32)[:, None], y))


def stateful():
    inner = layers.Bidirectional(layers.LSTM(2, stateful=True))
    return keras.Sequential([keras.Input(batch_shape=(24, 3)), layers.Reshape((3, 1)), keras.Sequential([inner])])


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
    "penalised": (penalised, (X, AMOUNT), {"loss": "mse"}, []),
    "regularised": (regularised, (X, AMOUNT), {"loss": "mse"}, []),
    "active": (active, (X, AMOUNT), {"loss": "mse"}, []),
    "odd": (active, (X[:7], AMOUNT[:7]), {"loss": "mse"}, []),
    "no loss": (penalised, X, {"loss": None}, []),
    "one loss": (
        in_order,
        ((X, Z), (AMOUNT > 0, AMOUNT)),
        {"loss": [None, "mse"], "metrics": {"sign": ["accuracy"]}},
        [],
    ),
    "stateful": (stateful, (X, AMOUNT), {"loss": "mse"}, []),
    # These have a function for the pipeline that Keras gets.
    "padded": (pooled, lambda: sequences().padded_batch(4), {"loss": "mse", "metrics": ["mae"]}, []),
    "ragged": (pooled, lambda: sequences().padded_batch(4), {"loss": "mse"}, []),
    "buckets": (
        pooled,
        lambda: sequences().bucket_by_sequence_length(lambda x, y: tf.size(x), [4], [5, 3]),
        {"loss": "mse"},
        [],
    ),
    "tags": (
        lambda: sequence_model(True, dense(3, "softmax")),
        lambda: sequences(per_token=True).padded_batch(4),
        {"loss": SPARSE, "metrics": ["accuracy"]},
        [],
    ),
    "unmasked": (
        lambda: sequence_model(False, dense(3, "softmax")),
        lambda: sequences(per_token=True).padded_batch(4),
        {"loss": SPARSE},
        ["Experiment.batch_size = 4"],
    ),
    "minus one": (signal_model, lambda: signals().padded_batch(4, padding_values=(-1.0, 0.0)), {"loss": "mse"}, []),
    "unpadded": (functools.partial(pooled, False), sequences, {"loss": "mse"}, []),
}


@expkit.register("model")
def case_model(case: str):
    return CASES[case][0]()


@expkit.register("dataset")
def case_data(case: str):
    if case == "ragged":
        return sequences().ragged_batch(4)
    data = CASES[case][1]
    return data() if callable(data) else tf.data.Dataset.from_tensor_slices(data).batch(24)


def as_one_batch(case):
    """Returns the examples of a case that has a mask, padded to one length."""
    batches = CASES[case][1]()
    return batches.unbatch().padded_batch(24, padding_values=(-1.0, 0.0) if case == "minus one" else None)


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
    """Returns the run. Without `bindings`, tests share it, and it has an export."""
    if bindings:
        expkit.run(BLANK, [*config(case), *bindings], run_dir="run")
        return Path("run")
    name = f"supervised-{case.replace(' ', '_')}"
    return once.made(name, lambda folder: expkit.run(BLANK, config(case), run_dir=folder / "run")) / "run"


@functools.cache
def fitted(case):
    """Returns the weights and the scores that Keras reaches."""
    make, _, arguments, _ = CASES[case]
    model = make()
    model.compile(keras.optimizers.Adam(0.05), run_eagerly=True, **arguments)
    data = as_one_batch(case) if callable(CASES[case][1]) and case != "unmasked" else case_data(case)
    model.fit(data.repeat(), steps_per_epoch=10, verbose=0, shuffle=False)
    if case == "scalar":  # It is scored one example at a time.
        return model.get_weights(), {"loss": np.abs(model(X)[:, 0] - AMOUNT).mean()}
    if make is penalised:  # Its terms depend on the batch.
        data = data.rebatch(10)
    elif case in ("padded", "buckets", "minus one"):
        data = case_data(case)
    return model.get_weights(), model.evaluate(data, verbose=0, return_dict=True)


@pytest.mark.parametrize(
    ("case", "bindings"),
    [
        *((case, []) for case in ("names", "dicts", "weighted", "lists", "masked", "scalar", "text")),
        *((case, TWO_REPLICAS) for case in ("dicts", "masked", "scalar", "text")),
        *((case, []) for case in ("penalised", "regularised", "no loss", "one loss")),
        *((case, []) for case in ("padded", "ragged", "tags", "unmasked", "minus one")),
        *((case, TWO_REPLICAS) for case in ("buckets", "tags")),
        ("active", TWO_REPLICAS),
        ("minus one", ["Experiment.accumulation_steps = 2"]),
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
    found = {name: found[name] for name in found if name in expected or not any(own in name for own in STANDARD)}
    assert found == pytest.approx({**expected, "examples": 24, "left_out": 0, "seen": 24}, abs=1e-4)


@pytest.mark.bare("export")
def test_mixed_precision_resumes_exactly():
    assert_resumes_exactly([*config("dicts"), "Experiment.precision = 'mixed_float16'", *TWO_REPLICAS])


def test_the_copy_that_evens_out_the_replicas_is_in_no_added_loss():
    source = ["Experiment.eval_data = {'eval': @eval/dataset.from_tf_data}", "eval/case_data.case = 'odd'"]
    run = finished("active", [*source, *TWO_REPLICAS])
    (model := active()).compile(loss="mse")
    model.set_weights(weights(run))
    assert load(run / "result.json")["eval/loss"] == pytest.approx(model.evaluate(X[:7], AMOUNT[:7], verbose=0), 1e-5)


def test_batches_of_varying_length_resume_exactly():
    assert_resumes_exactly([*config("tags"), "Experiment.batch_size = 5"])


@pytest.mark.parametrize("case", ["masked", "scalar"])
def test_accumulation_is_refused_where_it_would_change_the_loss(case):
    with pytest.raises(expkit.UsageError, match="accumulation_steps would change the loss"):
        expkit.run(BLANK, [*config(case), "Experiment.accumulation_steps = 2"], "check")


def test_the_export_has_the_vocabulary_and_gives_probabilities():
    run = finished("text")
    served = tf.saved_model.load(run / "export/saved_model").signatures["serving_default"](input=tf.constant(WORDS[:4]))
    assert served["class_id"].numpy().tolist() == [0, 1, 0, 1]
    np.testing.assert_allclose(served["probabilities"][:, 1:], expkit.load(run).predict(input=WORDS[:4])["output"])


@pytest.mark.bare("export")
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
        ("names", ["supervised.loss = None", "supervised.metrics = []"], "no layer calls `add_loss`"),
        ("stateful", [], r"\(Bidirectional\) is stateful"),
        ("unpadded", [], "use `padded_batch`"),
        ("lists", ["supervised.loss = ['mse']"], "an item for each of the outputs sign, amount"),
    ],
)
def test_a_mistake_is_named(case, bindings, message):
    with pytest.raises(expkit.UsageError, match=message):
        expkit.run(BLANK, [*config(case), *bindings], "check")
