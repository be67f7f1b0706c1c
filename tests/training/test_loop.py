"""What the loop computes and records, against NumPy and TensorBoard's own reader."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import expkit
from tests.runs_on_disk import TOY, TWO_REPLICAS, load, rows, steps, tensors
from tests.toy import blobs
from tests.training.short_runs import EAGER, LINE

pytestmark = pytest.mark.bare


def numpy_logits(run, points):
    weights = {name.split("/", 1)[1]: value for name, value in tensors(run).items() if name.startswith("model:")}
    hidden = points @ weights["hidden/kernel"] - weights["norm/moving_mean"]
    hidden = hidden / np.sqrt(weights["norm/moving_variance"] + 1e-3) * weights["norm/gamma"] + weights["norm/beta"]
    return np.tanh(hidden) @ weights["out/kernel"] + weights["out/bias"]


def examples(source):
    batch = next(iter(source.load_batches(source.ordered(103, 103), 103)))
    return batch["point"].numpy(), batch["label"].numpy()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = tmp_path_factory.mktemp("loop") / "run [a]*"
    bindings = [
        "Experiment.train_steps=23",
        "Experiment.log_every=10",
        "Experiment.eval_every_epochs=2",
        "Experiment.keep_checkpoints=3",
        "Experiment.histograms=True",
        "Experiment.profile_steps=(3, 4)",
        "Experiment.eval_data={'eval': @eval/dataset.blobs, 'few': @few/dataset.blobs}",
        "few/dataset.blobs.examples=7",
        "few/dataset.blobs.seed=2",
    ]
    expkit.run(TOY, bindings, "train_then_eval", run)
    return run


@pytest.mark.slow
def test_training_stops_exactly_and_keeps_its_cadence(run):
    assert steps(run) == [15, 20, 23]
    assert [(row["step"], row["train/number"], "few/loss" in row) for row in rows(run)] == [
        (10, 9, False),
        (13, 12, True),
        (20, 19, False),
        (23, 22, True),
    ]
    assert tensors(run)["optimizer:adam/iteration"] == 23
    assert load(run / "result.json")["few/examples"] == 7


@pytest.mark.slow
@pytest.mark.parametrize(("batch_size", "replicas"), [(1, []), (200, []), (1, TWO_REPLICAS), (16, TWO_REPLICAS)])
def test_each_example_counts_once(run, batch_size, replicas):
    points, labels = examples(blobs(seed=1))
    logits = numpy_logits(run, points)
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(103), labels]
    result = expkit.run((), [f"Experiment.eval_batch_size={batch_size}", *replicas], "eval", run, checkpoint="latest")
    assert result["eval/examples"] == 103
    assert result["eval/accuracy"] == np.mean(logits.argmax(1) == labels)
    assert result["eval/loss"] == pytest.approx(losses.mean(), rel=1e-5)


@pytest.mark.slow
def test_random_evaluation_does_not_depend_on_batches(run):
    def loss(*bindings):
        return expkit.run((), ["task.toy.eval_noise=1", *bindings], "eval", run, checkpoint=23)["eval/loss"]

    assert loss() == pytest.approx(loss("Experiment.eval_batch_size=10", *TWO_REPLICAS), rel=1e-6)


def test_eval_steps_caps_the_examples(run):
    bindings = ["Experiment.eval_steps=2", "Experiment.eval_batch_size=5"]
    result = expkit.run((), bindings, "eval", run, checkpoint=23)
    assert (result["eval/examples"], result["few/examples"]) == (10, 7)


@pytest.mark.bare("export")
def test_the_export_computes_what_was_trained(run, tmp_path):
    points, _ = examples(blobs())
    serve = tf.saved_model.load(shutil.copytree(run / "export/saved_model", tmp_path / "m")).signatures
    output = serve["serving_default"](point=tf.constant(points))["output"]
    np.testing.assert_allclose(output, numpy_logits(run, points), atol=1e-5)


@pytest.mark.bare("description")
def test_tensorboard_has_curves_config_histograms_graph_and_profile(run):
    events = EventAccumulator(str(shutil.copytree(run / "tensorboard/train", run.parent / "events"))).Reload()
    tags = events.Tags()
    assert {"train/total_loss", "learning_rate", "examples_per_second", "eval/accuracy"} <= set(tags["scalars"])
    assert [(event.step, event.value) for event in events.Scalars("train/total_loss")] == [
        (row["step"], row["train/total_loss"]) for row in rows(run)
    ]
    assert b"task.toy.dropout = 0.2" in events.Tensors("config")[0].tensor_proto.string_val[0]
    assert {"weights/network/out/kernel", "gradients/network/out/kernel"} <= set(tags["tensors"])
    assert any("network" in node.name for node in events.Graph().node)
    assert list(run.parent.glob("events/plugins/profile/*/*.xplane.pb"))


@pytest.mark.bare("description")
def test_the_run_directory_says_what_ran(run):
    attempt = load(run / "run.json")["attempts"][0]
    assert attempt["versions"]["tensorflow"] == tf.__version__
    assert attempt["versions"]["expkit"] == expkit.__version__
    assert {"command", "host", "devices", "threads", "git", "parent"} <= set(attempt)
    assert "dropout" not in (run / "config.gin").read_text()
    assert "step 23/23" in (run / "logs/train.log").read_text()
    assert "hidden (Dense)" in (run / "model.txt").read_text()
    assert (run / "model.svg").exists() == bool(shutil.which("dot"))


@pytest.mark.slow
def test_two_replicas_train_as_one(workdir):
    bindings = ["task.toy.dropout=0", "Experiment.optimizer=@optimizer.sgd"]
    expkit.run(TOY, [*bindings, EAGER], "train", "one")
    expkit.run(TOY, [*bindings, *TWO_REPLICAS], "train", "two")
    for name, value in tensors("one").items():
        np.testing.assert_allclose(tensors("two")[name], value, atol=1e-5, err_msg=name)
    assert rows("two")[-1] == pytest.approx(rows("one")[-1], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_takes_the_same_step(workdir, precision):
    bindings = ["task.toy.dropout=0", "Experiment.optimizer=@optimizer.sgd", "Experiment.train_steps=3"]
    expkit.run(TOY, [*bindings, EAGER], "train", "full")
    expkit.run(TOY, [*bindings, f"Experiment.precision='{precision}'"], "train", "mixed")
    full, mixed = (tensors(run)["model:network/out/bias"] for run in ("full", "mixed"))
    assert 0 < np.abs(full - mixed).max() < 0.05 * np.abs(full).max()


@pytest.mark.slow
@pytest.mark.bare("export")
def test_zero_steps_export_the_untrained_model(workdir):
    assert expkit.run(TOY, [*LINE, "Experiment.train_steps=0"], "train_then_eval", "run")["global_step"] == 0
    assert load("run/export/saved_model/export.json")["step"] == 0


@pytest.mark.slow
def test_steps_per_epoch_caps_an_epoch(workdir):
    bindings = ["Experiment.train_steps=None", "Experiment.train_epochs=3", "Experiment.steps_per_epoch=2"]
    assert expkit.run(TOY, [*LINE, EAGER, *bindings], "train", "run") == {"global_step": 6}
