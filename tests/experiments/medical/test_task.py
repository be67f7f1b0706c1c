import csv
import json
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics

import expkit
from expkit import Random, Step, UsageError
from expkit.augment.aligned import Aligned
from expkit.data import hdf5
from expkit.experiments.medical import Medical, example
from expkit.experiments.medical.example import write_file
from expkit.experiments.medical.outputs import outputs_of
from expkit.losses import CrossEntropy, SoftDice
from expkit.models.unet import unet
from expkit.session.builder import policy
from tests.runs_on_disk import TWO_REPLICAS, assert_same_run, csv_rows, load, tensors

pytestmark = pytest.mark.bare

SPACE = (5, 5, 5)
STEP = Step(tf.constant(0, tf.int64), 1, Random(0, tf.range(12)))


def subject(number, patch):
    """Returns inputs and labels of every kind. Two heads have one shape, and some labels are missing."""
    own, random = np.random.default_rng(number), np.random.default_rng([number, patch, 1])
    inputs = {"T1-gd": random.random((*SPACE, 1), np.float32), "T2": random.random((*SPACE, 2), np.float32)}
    labels = {
        "z status": np.eye(2, dtype=np.int8)[number % 2] if number % 3 else [-1, -1],
        "a": 3 + number // 2 % 2,
        "mask": 4 * (inputs["T1-gd"] > 0.5) if number % 4 else np.full((*SPACE, 1), -1),
        "os": [number % 3 > 0, own.random()] if number % 5 else [-1, -1],
    }
    return inputs | {"age": np.float32(own.random())}, labels


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    root = tmp_path_factory.mktemp("Samples")
    for number, patch in np.ndindex(13, 2):
        path = root / ("train" if number < 6 else "validation") / f"s{number:02}_patch_{patch}.hdf5"
        write_file(path, f"=s{number:02}", *subject(number, patch), one_hot=["z status"])
    (root / "class_weights.json").write_text(json.dumps({"a": {"3": 0.5, "4": 2.0}, "os": None}))
    return root


def run(samples, folder, *bindings, mode="train"):
    settings = [
        f"DATA_DIR={str(samples)!r}",
        "task.medical.network=@model.unet",
        "model.unet.depth=1",
        "model.unet.width=2",
        "augment.aligned.flip_probability=0.5",
        "augment.aligned.crop_probability=0.5",
        "task.medical.loss_weights={'a': 3}",
        "task.medical.store_masks=True",
        "Experiment.optimizer=@optimizer.sgd",
        "LEARNING_RATE=0.1",
        "Experiment.batch_size=6",
        "Experiment.train_steps=4",
        "Experiment.checkpoint_every=2",
        "Experiment.log_every=1",
    ]
    return expkit.run("medical.gin", [*settings, *bindings], mode, folder)


@pytest.fixture(scope="module")
def trained(samples, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "run"
    run(samples, folder, mode="train_then_eval")
    return folder


@pytest.mark.slow
@pytest.mark.bare("export")
def test_scores_and_tables_agree_with_the_export(trained):
    inputs, labels = zip(*(subject(number, patch) for number in range(6, 13) for patch in (0, 1)), strict=True)
    serve = tf.saved_model.load(trained / "export/saved_model").signatures["serving_default"]
    served = serve(**{key.replace("-", "_"): tf.constant([one[key] for one in inputs]) for key in inputs[0]})
    served = {key: values.numpy() for key, values in served.items()}
    a, z, masks, survival = (np.array([one[key] for one in labels]) for key in ("a", "z status", "mask", "os"))
    result, details = load(trained / "result.json"), trained / "details/step-4/eval"

    known, p = z[:, 1] >= 0, served["z_status_probabilities"]
    masked = [(true.ravel(), own.ravel()) for true, own in zip(masks, served["mask_class"], strict=True)]
    (event, time), risk = survival[survival[:, 0] >= 0].T, served["os_log_risk"][survival[:, 0] >= 0]
    expected = {
        "examples": 14,
        "subjects": 7,
        "z status_labelled": 8,
        "z status_auc": metrics.roc_auc_score(z[known, 1], p[known, 1]),
        "z status_loss": metrics.log_loss(z[known, 1], p[known]),
        "a_accuracy": metrics.accuracy_score(a, served["a_class"]),
        "a_loss": np.mean(-np.where(a == 3, 0.5, 2) * np.log(served["a_probabilities"][range(14), a - 3])),
        "mask_dice": np.mean([metrics.f1_score(true, own, pos_label=4) for true, own in masked if true.min() >= 0]),
        "os_loss": np.mean(event * (np.log((time[None] >= time[:, None]) @ np.exp(risk)) - risk)),
    }
    expected["loss"] = (
        3 * expected["a_loss"] + expected["z status_loss"] + expected["os_loss"] + result["eval/mask_loss"]
    )
    assert {key: result[f"eval/{key}"] for key in expected} == pytest.approx(expected, rel=1e-4)

    patches, subjects = csv_rows(details / "patches.csv"), csv_rows(details / "subjects.csv")
    assert [float(row["z status_probability_1"]) for row in patches] == pytest.approx(p[:, 1], abs=1e-5)
    means = p[:, 1].reshape(7, 2).mean(axis=1)
    assert [float(row["z status_probability_1"]) for row in subjects] == pytest.approx(means, abs=1e-5)
    assert [(row["subject"], row["z status_true"], row["a_true"]) for row in subjects[:2]] == [
        ("'=s06", "", "4"),
        ("'=s07", "1", "4"),
    ]
    both = [np.concatenate(pair) for pair in zip(*masked[2:4], strict=True)]
    assert float(subjects[1]["mask_dice_4"]) == pytest.approx(metrics.f1_score(*both, pos_label=4))
    np.testing.assert_array_equal(np.load(details / "masks.npz")["s07_patch_1.hdf5/mask"], served["mask_class"][3])
    assert (details / "mask.png").exists()


@pytest.mark.slow
def test_a_resume_is_exact_without_the_cache_and_from_scratch_storage(samples, trained, tmp_path):
    copy = shutil.copytree(trained, tmp_path / "run")
    shutil.rmtree(copy / "checkpoints/ckpt-4")
    run(samples, copy, "dataset.hdf5.cache=False", f"dataset.hdf5.scratch={str(tmp_path)!r}")
    assert_same_run(copy, trained)


@pytest.mark.slow
def test_two_replicas_train_and_score_as_one(samples, trained, tmp_path):
    two = [*TWO_REPLICAS, "Experiment.eval_batch_size=6"]
    result = run(samples, tmp_path / "run", *two, mode="train_then_eval")
    assert result == pytest.approx(load(trained / "result.json"), rel=1e-4)
    reference = tensors(trained)
    for name, values in tensors(tmp_path / "run").items():
        np.testing.assert_allclose(values, reference[name], atol=1e-5, err_msg=name)


def everything(source):
    count = source.info.examples
    examples = [source.read(index) for index in range(count)]
    return {key: tf.cast(np.stack([one[key] for one in examples]), s.dtype) for key, s in source.info.features.items()}


def linear(inputs, outputs, activation=None):
    """A model of the user's own, which declares its heads in reverse order."""
    tensors = {name: keras.Input(shape, name=name) for name, shape in inputs.items()}
    row = keras.layers.Flatten()(tensors["T2"])
    heads = {
        name: keras.layers.Dense(shape[-1], activation if name == "a" else None)(tensors["T2"] if shape[:-1] else row)
        for name, shape in reversed(outputs.items())
    }
    return keras.Model(tensors, heads)


def test_a_model_of_ones_own_is_matched_by_name(samples):
    source = hdf5(samples)
    task, batch = Medical(model=linear, class_weights="none"), everything(source)
    model = task.build(source.info)
    logits = model({key[8:]: values for key, values in batch.items() if key.startswith("feature/")})
    expected = metrics.log_loss(batch["label/a"], tf.nn.softmax(logits["a"]).numpy())
    assert float(task.loss(model, batch, STEP)[1]["a_loss"]) == pytest.approx(expected, rel=1e-5)
    assert task.loss_spans_batch
    wrong = {
        "must give a dict": lambda inputs, outputs: linear(inputs, {"b": (2,)}),
        "must give logits": lambda inputs, outputs: linear(inputs, outputs, "softmax"),
    }
    for message, factory in wrong.items():
        task = Medical(model=factory)
        with pytest.raises(UsageError, match=message):
            task.loss(task.build(source.info), batch, STEP)


def test_padding_gives_no_label_to_a_missing_mask(samples):
    source = hdf5(samples)
    task = Medical(model=linear, augment=lambda: Aligned(crop_probability=1.0))
    task.build(source.info)
    masks = task._augmented(everything(source), STEP.random)[1]["mask"].numpy()
    assert (masks[:2] == -1).all() and (masks[2:4].sum(axis=-1) == 1).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"losses": {"musk": SoftDice}}, "no output 'musk'. Did you mean 'mask'"),
        ({"loss_weights": {"b": 1}}, "no output 'b'"),
        ({"metrics": {"b": []}}, "no output 'b'"),
        ({"losses": {"a": SoftDice}}, "does not suit a"),
        ({"kinds": {"a": "survival"}}, "It can be 'class' or 'values'"),
        ({"class_weights": {"a": [1, 2, 3]}}, "3 weights for a"),
        ({"class_weights": {"mask": [1, 2]}}, "no effect on 'mask'"),
        ({"network": lambda shape: keras.Sequential([keras.layers.Flatten()])}, "gives no maps"),
    ],
)
def test_settings_that_do_not_fit_the_data_are_refused(samples, settings, message):
    with pytest.raises(UsageError, match=message):
        Medical(**settings).build(hdf5(samples).info)


def info_of(root, labels, one_hot=()):
    for number, label in enumerate(labels):
        write_file(root / f"train/{number}.hdf5", str(number), {"T2": np.ones((2, 3, 1))}, {"label": label}, one_hot)
    return hdf5(root).info


@pytest.mark.parametrize(
    ("labels", "kind", "shape"),
    [
        ([2, 7, -1], "class", (2,)),
        ([[0.5], [1.0]], "values", (1,)),
        ([np.eye(2, 3), 255 * np.eye(2, 3)], "mask", (2, 3, 3)),
        ([np.full((2, 3, 2), 0.5)], "values", (2, 3, 2)),
        ([[1, 0.5], [0, 20]], "survival", (1,)),
        (range(30), None, "'class' or 'values'"),
        ([[1, 2], [0, 3]], None, "dataset.hdf5.separate"),
    ],
)
def test_the_kind_comes_from_the_data_unless_in_doubt(tmp_path, labels, kind, shape):
    if kind:
        (output,) = outputs_of(info_of(tmp_path, labels), {})
        assert (output.kind, output.shape) == (kind, shape)
    else:
        with pytest.raises(UsageError, match=shape):
            outputs_of(info_of(tmp_path, labels), {})


@pytest.mark.parametrize(
    ("setting", "expected"),
    [(None, [0.25, 5]), ("balanced", [2 / 3, 2]), ({"label": [1, 7]}, [1, 7]), ("none", None)],
)
def test_class_weights_come_from_the_config_or_else_the_file(tmp_path, setting, expected):
    (tmp_path / "class_weights.json").write_text('{"Label": {"10": 5, "9": 0.25}}')
    given = []

    class Noting(CrossEntropy):
        def weigh_classes(self, weights):
            given.append(weights)
            return True

    info = info_of(tmp_path, [[1, 0], [1, 0], [0, 1], [1, 0], [-1, -1]], ["label"])
    Medical(model=linear, losses={"label": Noting}, class_weights=setting).build(info)
    assert given == ([expected] if expected else [])


def test_a_class_that_training_never_had_is_refused(tmp_path):
    task = Medical(model=linear)
    model = task.build(info_of(tmp_path / "first", [1, 2]))
    info_of(tmp_path / "second", [1, 3])
    results = task.evaluate(model, everything(hdf5(tmp_path / "second")), STEP.random)
    with pytest.raises(UsageError, match=r"1\.hdf5: /label/label has a class that the model lacks"):
        task.metrics()[0].update({key: values.numpy() for key, values in results.items()})


@pytest.mark.bare("pictures")
def test_values_are_learnt_and_scored_where_they_are_known(tmp_path):
    task = Medical(model=linear)
    model = task.build(info_of(tmp_path, [0.5, -1, 2.5]))
    batch = everything(hdf5(tmp_path))
    errors = model({"T2": batch["feature/T2"]})["label"].numpy()[[0, 2], 0] - [0.5, 2.5]
    assert float(task.loss(model, batch, STEP)[0]) == pytest.approx(np.abs(errors).mean())
    results, figures = {key: values.numpy() for key, values in task.evaluate(model, batch, STEP.random).items()}, {}
    for metric in (made := task.metrics()):
        metric.update(results)
        figures |= metric.result()
    assert (figures["label_mse"], figures["label_labelled"]) == pytest.approx((np.square(errors).mean(), 2))
    assert [row["label_true"] for row in csv.DictReader(made[0].files()["patches.csv"].decode().split())] == [
        "0.5",
        "",
        "2.5",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_keeps_float32_outputs_and_the_loss(samples, precision):
    source = hdf5(samples)
    batch, losses = everything(source), []
    for name in ("float32", precision):
        keras.utils.set_random_seed(0)
        task = Medical(network=lambda shape: unet(shape, depth=2, width=2))
        with policy(name):
            model = task.build(source.info)
        assert {output.dtype for output in model.outputs} == {"float32"}
        losses.append(task.loss(model, batch, STEP)[0])
    assert losses[1].dtype == tf.float32 and float(losses[1]) == pytest.approx(float(losses[0]), rel=0.02)


@pytest.mark.slow
def test_the_example_is_in_the_layout_and_overwrites_nothing(tmp_path):
    assert example.main([str(tmp_path)]) is None
    assert [(output.name, output.kind) for output in outputs_of(hdf5(tmp_path).info, {})] == [
        ("mask", "mask"),
        ("stained", "class"),
    ]
    assert "not empty" in example.main([str(tmp_path)])
