"""Both tasks on the common loop."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import softmax

import expkit
from expkit.experiments.mt3 import Meta
from expkit.randomness import Purpose, fold
from tests.experiments.mt3 import tiny
from tests.runs_on_disk import TWO_REPLICAS, assert_same_run, bits, csv_rows, load, tensors

pytestmark = [pytest.mark.slow, pytest.mark.bare]

CONFIG = """
Experiment.task = @task.{task}
task.{task}.encoder = @model.mt3_tiny
task.{task}.hidden_width = 16
task.{task}.projection_width = 4
task.{task}.adapt_pairs = 2
task.{task}.batch_augment = None
augment.mt3_views.jitter_strength = 0.0
task.{task}.augment = @augment.mt3_views
Experiment.train_data = @dataset.mt3_noise
Experiment.score_seen = 'all'
Experiment.optimizer = @optimizer.sgd
Experiment.learning_rate = 0.05
Experiment.clip_norm = 1.0
Experiment.batch_size = 4
Experiment.eval_batch_size = 4
Experiment.train_steps = 4
Experiment.checkpoint_every = 2
"""
OWN = {
    "mt3": """
task.mt3.task_size = 2
task.mt3.inner_rate = 0.02
task.mt3.adapt_rate = 1.0
task.mt3.adapt_steps = 2
Experiment.eval_data = {'eval': @dataset.mt3_noise}
Experiment.seed = 3
""",
    "joint": """
task.joint.target_momentum = 0.5
Experiment.eval_data = {'corrupted': @dataset.corruption_suite}
dataset.corruption_suite.source = @dataset.mt3_noise
dataset.corruption_suite.corruptions = ['contrast', 'brightness']
""",
}


def run(task, run_dir, *bindings, mode="train", **options):
    config = Path(run_dir).with_name(f"{task}.gin")
    config.write_text(CONFIG.format(task=task) + OWN[task])
    return expkit.run(config, bindings, mode, run_dir, **options)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Returns a task's uninterrupted run."""
    folder = tmp_path_factory.mktemp("mt3")

    def finished(task):
        if not (folder / task).exists():
            run(task, folder / task)
        return folder / task

    return finished


@pytest.mark.parametrize("task", OWN)
def test_two_replicas_agree_with_one(task, finished, tmp_path):
    run(task, tmp_path / "two", *TWO_REPLICAS)
    found = tensors(tmp_path / "two")
    for name, expected in tensors(finished(task)).items():
        np.testing.assert_allclose(found[name], expected, atol=2e-5, err_msg=name)


def test_a_resume_is_exact_target_included(finished, tmp_path):
    resumed = shutil.copytree(finished("joint"), tmp_path / "resumed")
    shutil.rmtree(resumed / "checkpoints/ckpt-4")
    run("joint", resumed)
    assert_same_run(resumed, finished("joint"))
    moved = {name for name, values in bits(resumed, 2).items() if values != bits(resumed)[name]}
    assert any("target/conv/kernel" in name for name in moved)


def test_adaptation_is_overridden_on_a_finished_run(finished, tmp_path):
    folder = shutil.copytree(finished("joint"), tmp_path / "run")
    overrides = ["task.joint.adapt_steps = 2", "task.joint.adapt_rate = 3.0", *TWO_REPLICAS]
    run("joint", folder, *overrides, mode="eval", checkpoint="latest")
    (results,) = folder.glob("evals/*")
    scores = load(results / "result.json")
    rows = csv_rows(results / "details/step-4/adaptation.csv")
    assert [row["set"] for row in rows] == ["corrupted.brightness", "corrupted.contrast", "corrupted"]
    for name in ("accuracy_after_0", "accuracy_after_1", "accuracy_after_2"):
        first, second, mean = (float(row[name]) for row in rows)
        assert scores[f"corrupted/{name}"] == mean == (first + second) / 2
    assert bits(folder) == bits(finished("joint"))
    brighter = np.minimum(tiny.IMAGES + 76.5, 255).astype(np.uint8)
    guesses = expkit.load(folder).model(brighter / 255)["logits"].numpy().argmax(1)
    assert scores["corrupted.brightness/accuracy_after_0"] == np.mean(guesses == tiny.LABELS)


@pytest.mark.bare("export")
def test_the_exports_adapt_as_evaluation_does_or_say_that_they_cannot(finished, tmp_path, capfd):
    folder, rows = shutil.copytree(finished("mt3"), tmp_path / "run"), range(len(tiny.IMAGES))
    scores = run("mt3", folder, mode="train_then_eval")
    assert scores["eval/accuracy_after_2"] != scores["eval/accuracy_after_0"]

    # The reference takes plain steps on a copy, on the views that evaluation's streams give.
    trained, expected = expkit.load(folder), []
    assert trained.task.experiment_seed == 3
    _, copy = tiny.build(Meta)
    for row in rows:
        streams = expkit.Random(fold(trained.task.experiment_seed, Purpose.EVALUATION), tf.constant([row], tf.int64))
        views = trained.task.adaptation_views(tf.constant(tiny.IMAGES[row]), streams)
        copy.set_weights(trained.model.get_weights())
        for _ in range(2):
            tiny.descend(copy, views, trained.model(views)["projection"], 1.0)
        expected.append(softmax(copy(tiny.IMAGES[row : row + 1] / 255)["logits"][0]))
    assert scores["eval/accuracy_after_2"] == np.mean(np.argmax(expected, 1) == tiny.LABELS)

    np.save(tmp_path / "images.npy", tiny.IMAGES)
    expkit.run(mode="predict", run_dir=folder, input=tmp_path / "images.npy", output=tmp_path / "out.npz")
    exported = tf.saved_model.load(folder / "export/saved_model")
    for outputs in (
        trained.predict(image=tiny.IMAGES),
        exported.serve(image=tiny.IMAGES),
        np.load(tmp_path / "out.npz"),
    ):
        np.testing.assert_allclose(outputs["probabilities"], expected, atol=2e-3)

    capfd.readouterr()
    expkit.run(mode="export", run_dir=folder, format="onnx")
    assert "ONNX cannot hold the gradient step" in capfd.readouterr().err
    described = load(folder / "export/model.onnx.json")
    assert described["without_adaptation"]
    assert described["scores"]["float32"]["eval/accuracy_after_0"] == scores["eval/accuracy_after_0"]
    expkit.run(mode="export", run_dir=folder)
    assert (folder / "export/model.onnx").exists()  # The same weights, so it is still current.

    run("mt3", folder, "task.mt3.adapt_rate = 0.1", mode="train_then_eval")
    exported = tf.saved_model.load(folder / "export/saved_model")
    gentler = exported.serve(image=tiny.IMAGES)["probabilities"]
    np.testing.assert_allclose(gentler, expkit.load(folder).predict(image=tiny.IMAGES)["probabilities"], atol=1e-5)
    assert not np.allclose(gentler, expected, atol=1e-2)
