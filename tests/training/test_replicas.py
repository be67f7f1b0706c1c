"""Runs on two replicas, with batch norm over all of them or over each one's own examples."""

import numpy as np
import pytest
import tensorflow as tf

import expkit
from expkit.session.session import Session
from expkit.training.loop import Loop
from tests.config.configs import loading
from tests.runs_on_disk import TOY, TWO_REPLICAS, load, rows, tensors
from tests.toy import Toy
from tests.training.short_runs import EAGER, LINE, assert_repeats_from, line

pytestmark = pytest.mark.bare

ONE_REPLICA = "strategy.mirrored.cpu_replicas = 1"
OWN = "Experiment.global_batch_norm = False"


@pytest.mark.slow
def test_per_replica_statistics_are_averaged_with_the_chosen_momentum():
    bindings = [*TWO_REPLICAS, OWN, "Experiment.batch_norm_momentum = 0.25", "task.toy.noise = 0"]
    with loading(*bindings, files=[TOY]) as spec:
        loop = Loop(Session.of(spec), None)
        dense, norm, _ = loop.session.model.stages
        hidden = (
            next(iter(loop.session.datasets.training_batches(0, tf.distribute.InputContext())))["point"].numpy()
            @ dense.kernel.numpy()
        )
        loop.stepper.run(0, 1, 1.0)
    variance = 0.25 + 0.75 * hidden.reshape(2, 8, -1).var(axis=1).mean(axis=0)
    np.testing.assert_allclose(norm.moving_variance.value.values, [variance] * 2, rtol=1e-5)
    np.testing.assert_allclose(norm.moving_mean.value.values, [0.75 * hidden.mean(axis=0)] * 2, atol=1e-6)


@pytest.mark.slow
def test_with_per_replica_statistics_a_resume_is_exact_and_needs_as_many_replicas(workdir):
    bindings = [OWN, "Experiment.eval_every = 10", "Experiment.ema_decay = 0.9"]
    assert_repeats_from(5, TOY, bindings + TWO_REPLICAS)
    with pytest.raises(expkit.UsageError, match="batch norm groups in effect: 2 -> 1"):
        expkit.run(TOY, bindings, "train", "resumed", checkpoint=5)


@expkit.register("task", "crossing")
class Crossing(Toy):
    """Pulls each example's logits towards the mean of the global batch."""

    def loss(self, model, batch, step):
        logits = model(batch["point"], training=True)
        everyone = tf.distribute.get_replica_context().all_gather(logits, 0)
        return tf.reduce_mean(tf.square(logits - tf.reduce_mean(everyone, 0))), {}


@pytest.mark.slow
def test_with_per_replica_statistics_xla_compiles_the_model_of_a_loss_that_crosses_replicas(workdir, capsys):
    crossing = ["Experiment.task = @task.crossing", "task.crossing.dropout = 0", "Experiment.train_steps = 2"]
    bindings = [*crossing, *TWO_REPLICAS, OWN, "Experiment.optimizer = @optimizer.sgd", "optimizer.sgd.momentum = 0"]
    for xla in (False, True):
        expkit.run(TOY, [*bindings, f"Experiment.xla = {xla}"], "train", f"xla-{xla}")
    assert "XLA compiles the model and its gradients" in capsys.readouterr().err
    assert rows("xla-True")[-1] == pytest.approx(rows("xla-False")[-1], rel=1e-4)
    for name, value in tensors("xla-False").items():
        np.testing.assert_allclose(tensors("xla-True")[name], value, atol=1e-4, err_msg=name)


@pytest.mark.slow
def test_different_runs_in_one_process_do_not_confuse_their_collectives(workdir):
    for name, more in enumerate((["task.toy.width = 5"], [*LINE, "Experiment.clip_norm = 1"], [*LINE, ONE_REPLICA])):
        expkit.run(TOY, [*TWO_REPLICAS, *more], run_dir=str(name))
        assert load(f"{name}/result.json")["eval/examples"] == 103


@pytest.mark.slow
def test_three_replicas_take_the_steps_of_one(cli):
    short = ["Experiment.batch_size = 12", "Experiment.train_steps = 4"]
    cli(*line(*short, "Experiment.strategy = @strategy.mirrored", "strategy.mirrored.cpu_replicas = 3"))
    expkit.run(TOY, [*LINE, EAGER, *short], "train", "one")
    for name, value in tensors("one").items():
        np.testing.assert_allclose(tensors("run")[name], value, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("binding", [OWN, "Experiment.batch_norm_momentum = 0.5"])
def test_the_settings_are_refused_without_batch_norm(workdir, binding):
    with pytest.raises(expkit.UsageError, match="trains no BatchNormalization"):
        expkit.run("classify.gin", ["task.classification.encoder = @model.mlp", binding])
