"""Batch norm on two replicas, which communicate through the collectives that GPUs use."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import expkit
from expkit.runtime import batch_norm, gpu_ops, process_state, strategies
from expkit.session.session import Session
from expkit.training.loop import Loop
from tests.config.configs import loading
from tests.runs_on_disk import TOY, TWO_REPLICAS, assert_same_run, load, rows, tensors
from tests.shrunk import BRIEF, CONVNET

OWN = "Experiment.global_batch_norm = False"


@pytest.mark.parametrize("is_masked", [False, True])
def test_one_all_reduce_each_way_gives_the_whole_batchs_outputs_and_gradients(is_masked):
    rng, strategy = np.random.default_rng(0), strategies.mirrored(cpu_replicas=2)
    inputs, upstream = rng.normal(2, 3, (2, 6, 5, 3)).astype("float32")
    mask = rng.random((6, 5)) < (0.6 if is_masked else 1)
    with strategy.scope():
        model = keras.Sequential([keras.Input([5, 3]), layer := keras.layers.BatchNormalization(momentum=0.0)])

    def own_half():
        half = tf.distribute.get_replica_context().replica_id_in_sync_group * 3 + tf.range(3)
        x = tf.gather(inputs, half)
        with tf.GradientTape() as tape:
            tape.watch(x)
            outputs = layer(x, training=True, mask=tf.gather(mask, half) if is_masked else None)
        return outputs, tape.gradient(outputs, x, tf.gather(upstream * mask[..., None].astype("float32"), half))

    with process_state.restored():
        batch_norm.set_synchronized(model, True, packed=True)
        traced = tf.function(lambda: strategy.run(own_half), autograph=False).get_concrete_function()
    outputs, gradients = (np.concatenate(strategy.experimental_local_results(value))[mask] for value in traced())

    x, dy = inputs[mask].astype("float64"), upstream[mask]
    deviation = np.sqrt(x.var(0) + layer.epsilon)
    normal = (x - x.mean(0)) / deviation
    np.testing.assert_allclose(outputs, normal, atol=1e-5)
    np.testing.assert_allclose(gradients, (dy - dy.mean(0) - normal * (dy * normal).mean(0)) / deviation, atol=1e-5)
    np.testing.assert_allclose(layer.moving_variance.value.values, [x.var(0)] * 2, rtol=1e-5)
    assert sum(op.node.op.startswith("Collective") for op in gpu_ops.of_function(traced)) == 2 * 2  # On each replica.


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
    for run in ("whole", "resumed"):
        expkit.run(TOY, bindings + TWO_REPLICAS, "train", run)
    with pytest.raises(expkit.UsageError, match="batch norm groups in effect: 2 -> 1"):
        expkit.run(TOY, bindings, "train", "resumed", checkpoint=5)
    expkit.run(TOY, bindings + TWO_REPLICAS, "train", "resumed", checkpoint=5)
    assert_same_run("resumed", "whole")


@pytest.mark.slow
def test_with_per_replica_statistics_xla_compiles_the_model_of_a_loss_that_crosses_replicas(workdir, capsys):
    bindings = [
        *BRIEF,
        *CONVNET,
        *TWO_REPLICAS,
        OWN,
        "Experiment.batch_size = 16",
        "Experiment.optimizer = @optimizer.sgd",
    ]
    for xla in (False, True):
        expkit.run("simclr.gin", [*bindings, f"Experiment.xla = {xla}"], "train", f"xla-{xla}")
    assert "XLA compiles the model and its gradients" in capsys.readouterr().err
    assert rows("xla-True")[-1] == pytest.approx(rows("xla-False")[-1], rel=1e-4)
    for name, value in tensors("xla-False").items():
        np.testing.assert_allclose(tensors("xla-True")[name], value, atol=1e-4, err_msg=name)


@pytest.mark.slow
def test_different_runs_in_one_process_do_not_confuse_their_collectives(workdir):
    for width, more in ((8, []), (5, ["Experiment.clip_norm = 1"]), (3, ["strategy.mirrored.cpu_replicas = 1"])):
        expkit.run(TOY, [*TWO_REPLICAS, f"task.toy.width = {width}", *more], run_dir=str(width))
        assert load(f"{width}/result.json")["eval/examples"] == 103


@pytest.mark.parametrize("binding", [OWN, "Experiment.batch_norm_momentum = 0.5"])
def test_the_settings_are_refused_without_batch_norm(workdir, binding):
    with pytest.raises(expkit.UsageError, match="trains no BatchNormalization"):
        expkit.run("classify.gin", ["task.classification.encoder = @model.mlp", binding])
