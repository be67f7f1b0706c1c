"""Clipping, accumulation, averaging, loss scaling and XLA, against NumPy."""

import numpy as np
import pytest
import tensorflow as tf

import expkit
from expkit.session.devices import Devices
from tests.runs_on_disk import TOY, TWO_REPLICAS, load, rows, tensors
from tests.training.linear import POINTS
from tests.training.short_runs import assert_repeats_from

pytestmark = pytest.mark.bare

SGD = ["Experiment.optimizer=@optimizer.sgd", "optimizer.sgd.momentum=0"]
LINEAR = [
    "import tests.training.linear",
    "Experiment.task=@task.linear",
    "Experiment.train_data=@dataset.twelve",
    "Experiment.eval_data={'eval': @dataset.twelve}",
    "Experiment.score_seen='all'",
    "Experiment.batch_size=12",
    "Experiment.train_steps=4",
    "Experiment.log_every=1",
    "LEARNING_RATE=0.1",
]


def train(*bindings, run="run", mode="train", **options):
    result = expkit.run(TOY, [*LINEAR, *bindings], mode, run, **options)
    return result if mode != "train" else weights(run)


def weights(run, group="model"):
    return np.append(tensors(run)[f"{group}:line/kernel"], tensors(run)[f"{group}:line/bias"])


def descend(steps, clip=lambda gradient: gradient):
    """Returns the weights after each step of plain gradient descent."""
    inputs, path = np.c_[POINTS, np.ones(12)], [np.array([1.0, 1, 1, 1, 0])]
    for _ in range(steps):
        path.append(path[-1] - 0.1 * clip(2 * inputs.T @ (inputs @ path[-1] - 1) / 12))
    return path[1:]


def shrink(vector):
    return vector * min(1, 0.3 / np.linalg.norm(vector))


@pytest.mark.parametrize(
    ("binding", "clip"),
    [("global_clip_norm", shrink), ("clip_norm", lambda g: np.append(shrink(g[:4]), shrink(g[4:])))],
    ids=["global", "each"],
)
@pytest.mark.slow
def test_clipping_acts_on_the_gradient_of_all_replicas(workdir, binding, clip):
    np.testing.assert_allclose(train(*SGD, *TWO_REPLICAS, f"Experiment.{binding}=0.3"), descend(4, clip)[-1], atol=1e-6)


@pytest.mark.slow
def test_three_accumulated_batches_of_4_equal_one_of_12(workdir):
    everything = [
        "Experiment.optimizer=@optimizer.adamw",
        "optimizer.adamw.weight_decay=0.1",
        "Experiment.schedule=@schedule.warmup_cosine",
        "schedule.warmup_cosine.warmup_epochs=1",
        "Experiment.global_clip_norm=0.3",
        "Experiment.ema_decay=0.9",
        "task.linear.noise=0.5",
    ]
    train(*everything, run="whole")
    for run, replicas in (("parts", []), ("parts on replicas", TWO_REPLICAS)):
        train(*everything, *replicas, "Experiment.accumulation_steps=3", run=run)
        for name, value in tensors("whole").items():
            np.testing.assert_allclose(tensors(run)[name], value, atol=1e-6, err_msg=name)
        assert rows(run)[-1] == pytest.approx(rows("whole")[-1], abs=1e-5)


def test_simclr_refuses_accumulation(workdir):
    with pytest.raises(expkit.UsageError, match="depend on each other"):
        expkit.run("simclr.gin", "Experiment.accumulation_steps=2", "train", "run")


@pytest.mark.slow
@pytest.mark.bare("export")
def test_the_average_is_evaluated_and_exported_but_not_trained(workdir):
    result = train(*SGD, "Experiment.ema_decay=0.15", "Experiment.eval_every=1", mode="train_then_eval")
    path, average = descend(4), 0
    for decay, step in zip([0, 0.1, 0.15, 0.15], path, strict=True):
        average = decay * average + (1 - decay) * step
    np.testing.assert_allclose(weights("run"), path[-1], atol=1e-6)
    np.testing.assert_allclose(weights("run", "average"), average, atol=1e-6)

    outputs = POINTS @ average[:4] + average[4]
    assert result["eval/loss"] == pytest.approx(np.mean((outputs - 1) ** 2), rel=1e-5)
    assert expkit.run(mode="eval", run_dir="run", checkpoint=4) == result
    assert expkit.run((), "Experiment.ema_decay=None", "eval", "run", checkpoint=4)["eval/loss"] < result["eval/loss"]
    exported = tf.saved_model.load("run/export/saved_model")
    served = exported.serve(point=POINTS)["output"]
    for predicted in (served, expkit.load("run").predict(point=POINTS)["output"]):
        np.testing.assert_allclose(predicted[:, 0], outputs, atol=1e-5)


@pytest.mark.slow
def test_an_overflow_on_one_replica_skips_the_step_on_all(workdir):
    # The first steps overflow by themselves, until the scale has come down.
    bindings = [*SGD, *TWO_REPLICAS, "Experiment.precision='mixed_float16'", "Experiment.train_steps=8"]
    trained = train(*bindings, "task.linear.overflow_at=6", "Experiment.checkpoint_every=1")
    before, after, last = (tensors("run", step) for step in (6, 7, 8))
    assert (after["model:line/kernel"] == before["model:line/kernel"]).all()
    scale = next(name for name in last if "dynamic_scale" in name)
    assert after[scale] == last[scale] == before[scale] / 2
    taken = 8 - int(np.log2(2**15 / last[scale]))
    np.testing.assert_allclose(trained, descend(taken)[-1], atol=3e-3)


def test_pure_float16_points_to_mixed(workdir):
    with pytest.raises(expkit.UsageError, match="Did you mean 'mixed_float16'"):
        train("Experiment.precision='float16'")


@pytest.mark.slow
def test_dropout_differs_between_replicas_and_steps(workdir):
    expkit.run(TOY, [*LINEAR, *TWO_REPLICAS, "Experiment.task=@task.masks"], "train", "run")
    assert all(0.35 < row["train/differing"] < 0.65 for row in rows("run"))
    assert len({row["train/dropped"] for row in rows("run")}) > 1


@pytest.mark.parametrize("replicas", [[], TWO_REPLICAS], ids=["one", "two"])
@pytest.mark.slow
def test_xla_takes_the_same_steps(workdir, replicas):
    np.testing.assert_allclose(train(*SGD, *replicas, "Experiment.xla=True"), descend(4)[-1], atol=1e-6)


@pytest.mark.slow
def test_xla_by_default_gives_way_to_what_it_cannot_compile(workdir, monkeypatch, capsys):
    monkeypatch.setattr(Devices, "prefers_xla", True)  # As on one GPU.
    np.testing.assert_allclose(train(*SGD), descend(4)[-1], atol=1e-6)
    assert "XLA compiles the whole step" in capsys.readouterr().err  # The data has a string, which the loss ignores.
    train(*SGD, "Experiment.task=@task.reads_names", run="other")
    assert "XLA is off: the loss reads the string feature 'name'" in capsys.readouterr().err


@pytest.mark.slow
def test_xla_is_refused_where_replicas_must_talk(workdir):
    with pytest.raises(expkit.UsageError, match=r"over all replicas.*global_batch_norm = False"):
        expkit.run(TOY, [*TWO_REPLICAS, "Experiment.xla=True"], "train", "run")


@pytest.mark.slow
def test_scaling_with_replicas_is_explicit_and_guarded_on_resume(workdir):
    scaled = ["Experiment.batch_size_per_replica=6", "Experiment.scale_rate_with_replicas=True", "LEARNING_RATE=0.05"]
    np.testing.assert_allclose(
        train(*SGD, *TWO_REPLICAS, *scaled, "Experiment.checkpoint_every=2"), descend(4)[-1], atol=1e-6
    )
    with pytest.raises(expkit.UsageError, match="batch size in effect: 12 -> 6"):
        train(*SGD, *scaled, checkpoint=2)


@pytest.mark.slow
def test_a_checkpoint_from_two_replicas_resumes_on_one(workdir):
    train(*SGD, *TWO_REPLICAS, "Experiment.checkpoint_every=2")
    np.testing.assert_allclose(train(*SGD, checkpoint=2), descend(4)[-1], atol=1e-6)
    assert [attempt["replicas"] for attempt in load("run/run.json")["attempts"]] == [2, 1]


@pytest.mark.slow
def test_all_of_it_resumes_exactly_on_two_replicas(workdir):
    everything = ["precision='mixed_float16'", "accumulation_steps=2", "ema_decay=0.9", "clip_norm=0.5", "eval_every=5"]
    bindings = [f"Experiment.{binding}" for binding in everything]
    assert_repeats_from(10, TOY, [*bindings, *TWO_REPLICAS])
