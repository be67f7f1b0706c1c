import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import expkit
from tests.runs_on_disk import load, tensors
from tests.shrunk import NO_JITTER, ONE_LAYER

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    rng = np.random.default_rng(0)
    images, labels = rng.integers(256, size=(40, 8, 8, 1), dtype="uint8"), rng.choice(["cat", "dög"], 40)
    np.savez(folder / "data.npz", x_train=images, y_train=labels)
    bindings = [
        *ONE_LAYER,
        NO_JITTER,
        "Experiment.train_data=@dataset.npz",
        "Experiment.eval_data={'eval': @dataset.npz}",
        f"dataset.npz.path='{folder}/data.npz'",
        "Experiment.score_seen='all'",
        "Experiment.train_steps=4",
        "Experiment.batch_size=8",
        "Experiment.eval_every=2",
        "Experiment.checkpoint_every=2",
        "Experiment.actions=[@action.export_each]",
    ]
    expkit.run("simclr.gin", bindings, "train_then_eval", folder / "run")
    (folder / "data.npz").unlink()
    return folder / "run", images, labels


def test_load_needs_no_data_and_predicts_as_evaluation_did(run):
    folder, images, labels = run
    trained = expkit.load(folder)
    assert (trained.step, trained.class_names) == (4, ("cat", "dög"))
    predicted = np.array(trained.class_names)[trained.predict(image=images)["class_id"]]
    assert np.mean(predicted == labels) == load(folder / "result.json")["eval/label_top_1_accuracy"]


def test_scaled_pixels_are_refused(run):
    with pytest.raises(expkit.UsageError, match="not scaled"):
        expkit.load(run[0]).predict(image=run[1] / 255)


def test_any_checkpoint_exports_as_saved_model_and_keras_file(run, tmp_path):
    folder, images, _ = run
    folder = shutil.copytree(folder, tmp_path / "moved")
    expkit.run(mode="export", run_dir=folder, checkpoint=2)
    expected = expkit.load(folder, 2).predict(image=images)["logits"]
    assert not np.allclose(expected, expkit.load(folder).predict(image=images)["logits"], atol=1e-4)
    for export in (folder / "export", folder / "export/step-2"):
        served = tf.saved_model.load(export / "saved_model").signatures["serving_default"](image=tf.constant(images))
        np.testing.assert_allclose(served["logits"], expected, atol=1e-5)
        model = keras.models.load_model(export / "model.keras")
        np.testing.assert_allclose(model(images / 255)["logits"], expected, atol=1e-5)
    np.testing.assert_array_equal(model.get_layer("classifier").bias, tensors(folder, 2)["model:classifier/bias"])


def test_tensorflow_alone_loads_the_export_with_its_class_names(run):
    code = (
        "import sys, tensorflow as tf; model = tf.saved_model.load(sys.argv[1]);"
        "print(model.class_names[1].numpy().decode(), sorted(model.serve(image=tf.zeros([1, 9, 12, 1], tf.uint8))),"
        "'expkit' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-I", "-c", code, run[0] / "export/saved_model"], text=True)
    assert output.strip() == "dög ['class_id', 'features', 'logits', 'probabilities'] False"
