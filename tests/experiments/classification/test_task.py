import csv
import functools
import io
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from scipy.special import log_softmax
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight

from expkit import DataInfo, Random, Step, UsageError
from expkit.data import ArraySource
from expkit.data.folds import cross_validation
from expkit.data.subset import subset
from expkit.experiments.classification import Classification, ClassReport, confusion
from expkit.models.resnet import resnet
from expkit.models.small import convnet
from expkit.runtime import console

NAMES = tuple("abcdefg")
IMAGES = np.random.default_rng(0).integers(256, size=(12, 10, 8, 3), dtype="uint8")
LABELS = np.array([0, 0, 0, 0, 1, 1, 2, 3, 4, 5, 6, 6], "int32")
BATCH = {"image": tf.constant(IMAGES), "label": tf.constant(LABELS)}
STEP = Step(tf.constant(0, tf.int64), 1, Random(0, tf.range(12)))


def build(names=NAMES, shape=(10, 8, 3), **settings):
    keras.utils.set_random_seed(0)
    task = Classification(**{"encoder": functools.partial(convnet, widths=[6], strides=[2])} | settings)
    features = {"image": tf.TensorSpec(shape, tf.uint8), "label": tf.TensorSpec([], tf.int32)}
    return task, task.build(DataInfo(12, features, names))


def source(rows=slice(None)):
    return ArraySource({"image": IMAGES[rows], "label": LABELS[rows]}, NAMES)


def balanced(labels):
    """Returns scikit-learn's weights, and 1 for a class without examples."""
    weights = np.ones(7)
    weights[np.unique(labels)] = compute_class_weight("balanced", classes=np.unique(labels), y=labels)
    return weights


@pytest.mark.parametrize(
    ("setting", "weights"),
    [
        (None, np.ones(7)),
        ({"g": 0.0, "b": 3.0}, np.array([1, 3, 1, 1, 1, 1, 0])),
        ("balanced", balanced(LABELS)),
        (lambda: source(np.arange(3, 12)), balanced(LABELS[3:])),
    ],
)
def test_the_loss_is_a_plain_mean_of_weighted_smoothed_cross_entropy(setting, weights):
    task, model = build(label_smoothing=0.2, class_weights=setting)
    task.take_statistics(source())
    loss, logs = tf.function(lambda: task.loss(model, BATCH, STEP), autograph=False)()
    logits = model(IMAGES / 255, training=True)["logits"].numpy()
    chances = log_softmax(logits, axis=1)
    each = -0.8 * chances[np.arange(12), LABELS] - 0.2 * chances.mean(axis=1)
    assert loss.numpy() == pytest.approx(np.mean(weights[LABELS] * each), rel=1e-5)
    assert logs["accuracy"].numpy() == pytest.approx(np.mean(logits.argmax(axis=1) == LABELS))


@pytest.mark.parametrize("setting", ["balanced", source])
@pytest.mark.parametrize("part", [lambda: cross_validation(source, 3), lambda: subset(source, 0.5)])
def test_class_weights_count_only_the_folds_or_the_subset_that_train(setting, part):
    training = part()
    task, model = build(class_weights=setting)
    task.take_statistics(training)
    each = -log_softmax(model(IMAGES / 255, training=True)["logits"], axis=1)[np.arange(12), LABELS]
    expected = np.mean(balanced(training.labels())[LABELS] * each)
    assert expected != pytest.approx(np.mean(balanced(LABELS)[LABELS] * each), rel=1e-3)
    assert task.loss(model, BATCH, STEP)[0].numpy() == pytest.approx(expected, rel=1e-5)


def test_evaluation_scores_what_the_export_gives_without_smoothing_weights_or_dropout():
    task, model = build(label_smoothing=0.2, class_weights={"a": 5.0}, dropout=0.5)
    results, served = task.evaluate(model, BATCH, STEP.random), task.serve(model, BATCH)
    assert sorted(served) == ["class_id", "features", "logits", "probabilities"]
    chances = served["probabilities"].numpy()
    assert np.mean(results["loss"]) == pytest.approx(metrics.log_loss(LABELS, chances), rel=1e-5)
    for k in (1, 5):
        expected = metrics.top_k_accuracy_score(LABELS, chances, k=k)
        assert np.mean(results[f"label_top_{k}_accuracy"]) == pytest.approx(expected)
    np.testing.assert_array_equal(results["class_id"], served["class_id"])


def test_a_diverged_model_scores_nothing():
    task, model = build()
    model.get_layer("classifier").bias.assign(np.full(7, np.nan))
    (report,) = task.metrics()
    report.update({name: values.numpy() for name, values in task.evaluate(model, BATCH, STEP.random).items()})
    assert (report.result()["recall/a"], report.result()["support/a"]) == (0, 4)


def test_the_report_equals_scikit_learns():
    rng = np.random.default_rng(0)
    # One class is never predicted, one never a label, and one neither.
    labels, guesses = rng.choice([0, 1, 2, 3, 4], 103), rng.choice([0, 1, 2, 3, 5], 103)
    report = ClassReport(NAMES)
    for part in np.array_split(np.arange(103), 4):
        report.update({"label": labels[part], "class_id": guesses[part]})
    score = functools.partial(metrics.precision_recall_fscore_support, labels, guesses, zero_division=0)
    figures = ("precision", "recall", "f1", "support")
    expected = {f"macro_{name}": value for name, value in zip(figures[:3], score(average="macro"), strict=False)}
    for figure, values in zip(figures, score(labels=range(7)), strict=True):
        expected |= {f"{figure}/{name}": value for name, value in zip(NAMES, values, strict=True)}
    with warnings.catch_warnings(action="ignore"):
        expected["balanced_accuracy"] = metrics.balanced_accuracy_score(labels, guesses)
    assert report.result() == pytest.approx(expected)

    matrix = np.zeros((7, 7))
    for row in csv.DictReader(io.StringIO(report.files()["confusion_matrix.csv"].decode("utf-8-sig"))):
        matrix[NAMES.index(row["label"]), NAMES.index(row["prediction"])] = row["examples"]
    np.testing.assert_array_equal(matrix, metrics.confusion_matrix(labels, guesses, labels=range(7)))


@pytest.mark.filterwarnings("error")
def test_awkward_names_stay_text():
    names = ["$\\nonsense$", "=1+1", "_hidden", "größe, 猫", "x" * 300]
    report = ClassReport(names)
    report.update({"label": np.arange(5), "class_id": np.array([0, 2, 2, -1, 4])})
    files = report.files()
    rows = csv.DictReader(io.StringIO(files["per_class.csv"].decode("utf-8-sig")))
    assert [row["class"] for row in rows] == [names[0], "'=1+1", *names[2:]]
    assert max(Image.open(io.BytesIO(report.pictures()["confusion_matrix.png"])).size) < 900


def test_of_many_classes_the_most_confused_are_drawn_with_all_their_examples():
    pairs = {(index, index): 9 for index in range(3000)} | {(index, index + 1000): index for index in range(1, 99)}
    counts, shown = confusion.condense(pairs, 3000)
    assert shown == [*range(86, 99), *range(1087, 1099)]
    assert counts.sum(axis=1).tolist() == [9 + index * (index < 99) for index in shown]
    assert (counts[12, 24], counts[0, 25]) == (98, 86)


@pytest.mark.parametrize(
    ("freeze", "learning"),
    [(0, "group1 group2 group3 group4"), (2, "group3 group4"), ("block_group3", "group4"), (4, ""), ("all", "")],
)
def test_frozen_layers_get_no_gradient_and_keep_their_statistics(freeze, learning):
    task, model = build(encoder=functools.partial(resnet, depth=18, width_multiplier=1 / 32), freeze=freeze)
    before = model.get_weights()
    task.loss(model, BATCH, STEP)
    moved = [v for v, old in zip(model.weights, before, strict=True) if not np.array_equal(v, old)]
    for variables in (moved, model.trainable_weights[:-2]):
        assert {variable.path.partition("_")[0] for variable in variables} == set(learning.split())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"names": ()}, "no labels"),
        ({"names": ("cat",)}, "only 'cat'"),
        ({"shape": (None, None, 3)}, "image_size"),
        ({"class_weights": {"A": 2.0}}, "Did you mean 'a'"),
        ({"class_weights": dict.fromkeys(NAMES, 0.0)}, "all 0"),
        ({"freeze": 2}, r"blocks \(1\)"),
        ({"freeze": "image"}, "no effect"),
        ({"classifier": "parent"}, "from_run"),
        ({"pretrained": object}, "must supply weights"),
    ],
)
def test_unsuitable_settings_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        build(**settings)


def test_a_suite_gets_its_mean_unless_a_set_has_that_name():
    sets = {"c.fog": (0.25, 4), "c.snow": (0.75, 12), "test": (0.5, 9), "test.hard": (0.1, 3)}
    scores = {
        f"{name}/{key}": value
        for name, row in sets.items()
        for key, value in zip(("hits", "examples"), row, strict=True)
    }
    means, _ = build()[0].summarize(scores)
    assert means == {"c/hits": 0.5, "c/examples": 16}
    assert [name for name in console.headline(scores | means) if "hits" in name] == [
        "test/hits",
        "test.hard/hits",
        "c/hits",
    ]


@pytest.mark.parametrize(
    ("last", "is_named"),
    [(lambda: keras.layers.Dense(7, "softmax"), True), (keras.layers.Softmax, True), (keras.layers.ReLU, False)],
)
def test_an_encoder_that_is_a_classifier_already_is_named(caplog, last, is_named):
    build(encoder=lambda shape: keras.Sequential([keras.Input(shape), keras.layers.Flatten(), last()]))
    assert ("ends in a softmax" in caplog.text) == is_named
