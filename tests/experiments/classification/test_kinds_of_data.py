"""`classify_folder.gin` on several labels, values, deep images and leaked copies, through to the export."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tifffile
from PIL import Image
from sklearn import metrics

import expkit
from expkit.data import image_folder
from expkit.experiments.classification import Classification
from expkit.experiments.classification.report import LabelReport
from tests.data.images.layouts import pixels, write
from tests.evaluation.scores import ranking
from tests.runs_on_disk import assert_resumes_from, csv_rows
from tests.shrunk import BRIEF, NO_JITTER, ONE_LAYER, UNTRACED
from tests.vision import timm_reference

pytestmark = [pytest.mark.usefixtures("workdir"), pytest.mark.bare]
slow = pytest.mark.slow

TRAIN, TEST = range(60), range(60, 90)
SMALL = [
    "DATA_DIR = 'data'",
    "task.classification.image_size = 12",
    "task.classification.encoder = @model.mlp",
    "Experiment.train_epochs = 15",
    "Experiment.eval_every_epochs = None",
    "Experiment.checkpoint_every_epochs = None",
]
PLAIN = [*SMALL, "task.classification.augment = None"]


def with_tables(header, row):
    tables = {f"{split}.csv": [header, *map(row, numbers)] for split, numbers in (("train", TRAIN), ("test", TEST))}
    write(Path("data"), [("images/{n}.png", range(90))], tables)


def served(images):
    signature = tf.saved_model.load("run/export/saved_model").signatures["serving_default"]
    return {name: values.numpy() for name, values in signature(image=tf.constant(images)).items()}


def predicted_rows(folder="data/images"):
    expkit.run(mode="predict", run_dir="run", input=folder, output="out.csv")
    return {row["path"]: row for row in csv_rows("out.csv")}


TEST_IMAGES = np.stack([pixels(number) for number in TEST])[..., None].repeat(3, axis=3)


@pytest.mark.parametrize("seed", range(3))
def test_the_scores_of_several_labels_agree_with_their_references(seed):
    rng = np.random.default_rng(seed)
    truth = (rng.random((50, 4)) < [0.5, 0.2, 0.1, 0.8]).astype(np.float32)
    logits = np.round(truth + rng.normal(-0.5, 1, truth.shape)).astype(np.float32)  # With ties.
    report = LabelReport("abcd")
    for rows in np.split(np.arange(50), [7, 30]):
        report.update({"label": truth[rows], "logits": logits[rows]})
    expected = {
        "macro_precision": metrics.precision_score(truth, logits > 0, average="macro", zero_division=0),
        "macro_recall": metrics.recall_score(truth, logits > 0, average="macro"),
        "macro_f1": metrics.f1_score(truth, logits > 0, average="macro"),
        "micro_f1": metrics.f1_score(truth, logits > 0, average="micro"),
        "exact_match": metrics.accuracy_score(truth, logits > 0),
        "mean_average_precision": np.mean(list(map(ranking.average_precision, truth.T, logits.T))),
        "macro_auc": np.mean(list(map(ranking.auc, truth.T, logits.T))),
        "auc/b": ranking.auc(truth[:, 1], logits[:, 1]),
    }
    assert {name: report.result()[name] for name in expected} == pytest.approx(expected)


@slow
@pytest.mark.bare("export")
def test_several_labels_are_learnt_exported_and_predicted():
    with_tables("path,label", lambda n: f"{n}.png,{['top', 'middle|low', 'bottom|low'][n % 3]}")
    scores = expkit.run("classify_folder.gin", PLAIN, run_dir="run")
    truth, outputs = image_folder(Path("data"), "test").labels(), served(TEST_IMAGES)
    assert scores["test/micro_f1"] == pytest.approx(metrics.f1_score(truth, outputs["present"], average="micro"))
    assert scores["test/exact_match"] > 0.9
    assert predicted_rows()["61.png"]["labels"] == "low|middle"


@slow
@pytest.mark.bare("export")
def test_values_are_learnt_exported_and_predicted_in_their_own_units():
    with_tables("path,height,mass", lambda n: f"{n}.png,{n % 3 + 0.5},{1e5 - 300.5 * (n % 3)}")
    scores = expkit.run("classify_folder.gin", PLAIN, run_dir="run")
    truth, values = image_folder(Path("data"), "test").labels().astype(float), served(TEST_IMAGES)["values"]
    assert scores["test/r2"] == pytest.approx(metrics.r2_score(truth, values), abs=1e-4)
    assert scores["test/mae/mass"] == pytest.approx(metrics.mean_absolute_error(truth[:, 1], values[:, 1]), abs=0.01)
    assert scores["test/rmse"] == pytest.approx(metrics.root_mean_squared_error(truth, values), abs=0.01)
    assert scores["test/r2"] > 0.8
    assert float(predicted_rows()["60.png"]["predicted_mass"]) == pytest.approx(values[0, 1])


def bands(number, count=13):
    return (pixels(number)[..., None] * np.arange(1, count + 1) * 4 - 1000).astype(np.int16)


def write_bands(count=13):
    for number in range(90):
        (folder := Path("data", "train" if number in TRAIN else "test", f"{number % 3}")).mkdir(
            exist_ok=True, parents=True
        )
        options = {"photometric": "minisblack", "planarconfig": "contig"}
        tifffile.imwrite(folder / f"{number}.tif", bands(number, count) + 500 * (number == 89), **options)


@pytest.mark.parametrize("window", [None, (-500.0, 700.0)])
def test_the_network_sees_every_level_within_the_window_of_the_training_split(window):
    write_bands(5)
    task, training = Classification(image_size=12), np.stack([bands(number, 5) for number in TRAIN])
    task.build(image_folder(Path("data"), window=window).info)
    low, high = window or (training.min(axis=(0, 1, 2)), training.max(axis=(0, 1, 2)))
    raw = image_folder(Path("data"), "test", window=window).read(29)
    seen = task.evaluation_view(
        tf.nest.map_structure(lambda x: x[None], task.prepare({"image": tf.constant(raw["image"])}, None, False))
    )
    np.testing.assert_allclose(seen[0], np.clip((bands(89, 5) + 500 - low) / np.subtract(high, low), 0, 1), atol=1e-6)


@slow
@pytest.mark.parametrize("size", [None, 12])
@pytest.mark.bare("export")
def test_thirteen_bands_are_augmented_learnt_exported_raw_and_resumed(size):
    write_bands()
    own = [f"image_folder.size = {size}", "Experiment.checkpoint_every = 10"]
    scores = expkit.run("classify_folder.gin", [*SMALL, *own], run_dir="run")
    assert scores["eval/label_top_1_accuracy"] > 0.9
    outputs = served(np.stack([bands(number) for number in (60, 61, 62)]).astype(np.float32))
    assert outputs["class_id"].tolist() == [0, 1, 2]
    assert float(predicted_rows("data/test")["1/61.tif"]["score"]) == pytest.approx(
        outputs["probabilities"][1, 1], abs=1e-5
    )
    Image.fromarray(pixels(0)).save("photo.png")
    with pytest.raises(expkit.UsageError, match=r"photo\.png cannot be read: it has uint8 values, unlike"):
        predicted_rows("photo.png")
    if size is None:
        assert_resumes_from(10, "run", "resumed")


@slow
def test_an_rgb_network_is_fine_tuned_on_many_bands_through_a_new_layer(workdir):
    write_bands()
    weights = timm_reference.write(workdir / "resnet.safetensors")
    expkit.run(
        "finetune.gin",
        [*BRIEF, UNTRACED, "DATA_DIR = 'data'", f"PRETRAINED = {weights!r}", "Experiment.train_steps = 4"],
        "train",
        "run",
    )
    mixer = expkit.load("run").model.get_layer("pretrained").get_layer("band_mixer").get_weights()[0]
    assert mixer.shape == (1, 1, 13, 3)
    assert np.ptp(mixer) > 0


@slow
def test_a_child_run_keeps_the_window_of_its_parent():
    write_bands(2)
    tifffile.imwrite("data/train/0/0.tif", bands(0, 2) * 3, photometric="minisblack", planarconfig="contig")
    own = [
        "Experiment.train_data = @own/dataset.image_folder",
        "Experiment.eval_data = None",
        "image_folder.path = 'data'",
    ]
    parent = [*BRIEF[:2], *ONE_LAYER, NO_JITTER, UNTRACED, *own, "task.simclr.image_size = 12"]
    expkit.run("simclr.gin", parent, "train", "parent")
    child = [*SMALL[:2], "task.classification.pretrained = @model.from_run", "from_run.run_dir = 'parent'", *BRIEF]
    few = [
        "Experiment.train_data = @dataset.subset",
        "subset.source = @train/dataset.image_folder",
        "subset.fraction = 0.05",
    ]
    expkit.run("classify_folder.gin", [*child, *few, UNTRACED], "train", "child")
    parent, child = expkit.load("parent"), expkit.load("child")
    assert child.task.window == parent.task.window != child.data.facts["window"]


@slow
def test_copies_of_training_images_are_left_out_and_named(cli):
    write(Path("data"), [("train/{name}/{n}.jpg", TRAIN), ("test/{name}/{n}.jpg", TEST), ("train/ant/{n}.png", [99])])
    Path("data/test/bee/renamed.jpg").write_bytes(Path("data/train/bee/1.jpg").read_bytes())
    original = Path("data/train/cow/2.jpg").read_bytes()
    Path("data/test/cow/tagged.jpg").write_bytes(original[:2] + b"\xff\xfe\0\x06note" + original[2:])
    Image.open("data/train/ant/99.png").save("data/test/ant/converted.bmp")
    flags = [
        "--gin_file=classify_folder.gin",
        "--mode=train_then_eval",
        "--run_dir=run",
        *(
            f"--gin_bindings={b}"
            for b in (*PLAIN, "image_folder.validation_fraction = 0", "Experiment.train_steps = 1")
        ),
    ]
    done = cli(*flags)
    assert "train: 61 examples; 12×12 pixels, 3 channel(s) of 8 bits; values from 0 to" in done.stderr
    assert "3 classes: ant (21), bee (20), cow (20)" in done.stderr
    warning = "'test' is scored without 3 example(s) that the weights have seen"
    for output in (done.stdout, cli(*flags).stdout, cli("--mode=report", "--run_dir=run").stdout):
        assert warning in " ".join(output.split())
    (listed,) = Path("run/details").rglob("left_out.csv")
    assert listed.read_text("utf-8-sig").splitlines()[1:] == [
        "test/ant/converted.bmp,itself or a copy",
        "test/bee/renamed.jpg,itself or a copy",
        "test/cow/tagged.jpg,itself or a copy",
    ]
    assert json.loads(Path("run/result.json").read_text())["test/examples"] == 30


@slow
def test_the_check_keeps_a_contact_sheet(cli):
    with_tables("path,label", lambda n: f"{n}.png,$a^{n % 2}|b")
    whole = [*SMALL, UNTRACED, "image_folder.validation_fraction = 0"]
    done = cli("--gin_file=classify_folder.gin", "--mode=check", *(f"--gin_bindings={binding}" for binding in whole))
    (sheet,) = Path("runs/checks").glob("classify_folder-*.png")
    assert str(sheet) in done.stderr
    assert "any of 3 labels: $a^0 (30), $a^1 (30), b (60)" in done.stderr
    assert min(Image.open(sheet).size) > 400
