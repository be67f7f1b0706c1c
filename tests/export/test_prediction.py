import os
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf

from expkit.data import image_folder
from expkit.data.images.decoder import Decoder
from expkit.errors import Preempted, UsageError
from expkit.experiments.simclr.task import SimCLR
from expkit.export.trained import Trained
from expkit.models.small import convnet
from expkit.prediction import predict
from expkit.runtime import signals
from expkit.storage.outputs import note_written
from tests.data.batches import evaluate
from tests.data.pictures import classes, write
from tests.runs_on_disk import csv_rows


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return classes(tmp_path_factory.mktemp("data"), lambda place: (9 + place % 3, 14), **{"=a": 4, "é": 3})


def model_for(source):
    task = SimCLR(lambda shape: convnet(shape, widths=[4], strides=[2]), image_size=8, projection_layers=0)
    model = task.build(source.info)
    for seed, variable in enumerate(model.trainable_variables):
        variable.assign(keras.random.normal(variable.shape, seed=seed))
    return Trained(task, model, source.info, 0, None, "", {})


@pytest.fixture(scope="module")
def trained(folder):
    return model_for(image_folder(folder, "all", size=8, channels=1))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"size": (10, 8), "channels": 1}, {}], ids=["one size", "mixed sizes"])
def test_predictions_are_those_of_evaluation(folder, tmp_path, options):
    source = image_folder(folder, "all", **options)
    trained, seen = model_for(source), []
    batch = evaluate(source, batch_size=7, prepare=trained.task.prepare)

    def model(images, training):
        seen.append(trained.model(images, training=training))
        return seen[-1]

    trained.task.evaluate(model, {name: tf.constant(values) for name, values in batch.items()}, None)
    assert predict(trained, folder, tmp_path / "out.npz", 5) == 7
    with np.load(tmp_path / "out.npz") as written:
        assert set(written) == {"paths", "class_names", "features", "logits", "probabilities", "class_id"}
        assert written["paths"].tolist() == source.paths and written["class_names"].tolist() == ["=a", "é"]
        np.testing.assert_allclose(written["logits"], seen[0]["logits"], atol=1e-4)
        assert np.ptp(written["logits"], axis=0).min() > 1e-2


@pytest.mark.slow
def test_every_kind_of_input_gives_the_same_table(trained, folder, tmp_path):
    def table(input):
        predict(trained, input, tmp_path / "out.csv", 3)
        return csv_rows(tmp_path / "out.csv")

    def scores(rows):
        return pytest.approx([float(row["probability_é"]) for row in rows], abs=1e-5)

    pixels = evaluate(image_folder(folder, "all", size=8, channels=1), batch_size=7)["image"]
    expected = trained.predict(image=pixels)["probabilities"]
    rows = table(folder)
    assert list(rows[0]) == ["path", "class", "score", "probability_=a", "probability_é"]
    assert [row["path"] for row in rows[3:5]] == ["'=a/3.png", "é/0.png"]
    assert [row["class"] for row in rows] == [("'=a", "é")[best] for best in expected.argmax(1)]
    assert [float(row["score"]) for row in rows] == pytest.approx(expected.max(1), abs=1e-5)
    np.savez(tmp_path / "in.npz", image=pixels, label=np.zeros(7))
    np.save(tmp_path / "in.npy", pixels[..., 0])
    (tmp_path / "in.tsv").write_text(f"path\n{folder}/é/2.png\n{folder}/=a/1.png\n", "utf-8")
    for input, chosen in {
        folder: slice(7),
        tmp_path / "in.npz": slice(7),
        tmp_path / "in.npy": slice(7),
        tmp_path / "in.tsv": [6, 1],
        folder / "é/0.png": [4],
    }.items():
        assert expected[chosen, 1].tolist() == scores(table(input))


def test_a_model_without_classes_gives_embeddings(folder, tmp_path):
    predict(model_for(image_folder(folder, size=8, labels=False)), folder, tmp_path / "out.csv", 8)
    assert list(csv_rows(tmp_path / "out.csv")[0]) == ["path", *(f"features_{place}" for place in range(4))]


@pytest.mark.parametrize(
    ("input", "output", "message"),
    [
        ("images", "out.json", "must end in .csv or .npz"),
        ("images", "folder.csv", "is a folder"),
        ("images", "images/labels.csv", "true labels"),
        ("images", "old.csv", "z.png is not an image"),
        ("absent", "old.csv", "does not exist"),
        ("two.npz", "images/../two.npz", "would replace the input"),
        ("two.npz", "old.csv", "takes 'image'.*has x, y"),
        ("scaled.npy", "old.csv", "not scaled"),
    ],
)
def test_a_refusal_leaves_every_file_as_it_was(trained, workdir, input, output, message):
    def files():
        return {path: path.is_file() and path.read_bytes() for path in workdir.rglob("*")}

    (write(workdir / "images", "a.png") / "z.png").write_text("<html>")
    (workdir / "old.csv").write_text("old")
    note_written(workdir / "old.csv")
    (workdir / "folder.csv").mkdir()
    np.savez("two.npz", x=[0], y=[0])
    np.save("scaled.npy", np.full((2, 8, 8), 0.5))
    before = files()
    with pytest.raises(UsageError, match=message):
        predict(trained, workdir / input, workdir / output, 1)
    assert files() == before


def test_a_signal_stops_it_between_batches(trained, folder, tmp_path, monkeypatch):
    def interrupted(*arguments, real=Decoder.__call__):
        os.kill(os.getpid(), signal.SIGTERM)
        return real(*arguments)

    monkeypatch.setattr(Decoder, "__call__", interrupted)
    with signals.deferred(), pytest.raises(Preempted):
        predict(trained, folder, tmp_path / "out.npz", 2)
    assert not list(tmp_path.iterdir())
