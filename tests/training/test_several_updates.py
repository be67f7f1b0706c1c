"""Tasks with several updates, and groups of variables, against loops written by hand."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import expkit
from tests.runs_on_disk import BLANK, TWO_REPLICAS, rows, weights
from tests.training.adversarial import CONFIG, NOISE, REAL, Pair, critic_loss, generator_loss
from tests.training.short_runs import assert_repeats_from

pytestmark = [pytest.mark.usefixtures("workdir"), pytest.mark.bare]
SPARSER = ["adversarial.every = 3", "adversarial.rate = 0.5", "adversarial.optimizer = @optimizer.sgd"]


def descend(optimizer, layers, loss, variables=None):
    with tf.GradientTape() as tape:
        value = loss() + sum(layers.losses)
    variables = variables or layers.trainable_variables
    optimizer.apply(tape.gradient(value, variables), variables)
    return float(value)


def by_hand(every=1, generator_optimizer=None):
    model, losses = Pair(), []
    first, second = keras.optimizers.Adam(0.05), generator_optimizer or keras.optimizers.Adam(0.05)
    for step in range(10):
        losses.append(descend(first, model.critic, lambda: critic_loss(model, REAL, NOISE)))
        if step % every == 0:
            descend(second, model.generator, lambda: generator_loss(model, NOISE))
    return model.get_weights(), losses


def assert_close(found, expected, tolerance=2e-5):
    for own, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(own, other, atol=tolerance)


@pytest.mark.slow
def test_two_updates_alternate_as_in_a_hand_written_loop():
    expkit.run(BLANK, [*CONFIG, "Experiment.log_every = 1"], "train", "run")
    expected, losses = by_hand()
    assert_close(weights("run"), expected)
    assert [row["train/critic_loss"] for row in rows("run")] == pytest.approx(losses, abs=1e-5)
    assert np.abs(expected[-2] - Pair().get_weights()[-2]).max() > 0.1


@pytest.mark.parametrize(
    ("bindings", "tolerance"),
    [
        ([], 2e-5),
        ([*TWO_REPLICAS, "Experiment.accumulation_steps = 2"], 2e-5),
        (["Experiment.xla = True"], 2e-5),
        (["Experiment.eager = True"], 2e-5),
        ([*TWO_REPLICAS, "Experiment.precision = 'mixed_float16'"], 2e-2),
    ],
    ids=str,
)
@pytest.mark.slow
def test_an_update_has_its_own_optimizer_rate_and_cadence_however_the_step_runs(bindings, tolerance):
    expkit.run(BLANK, [*CONFIG, *SPARSER, "optimizer.sgd.momentum = 0.5", *bindings], "train", "run")
    assert_close(weights("run"), by_hand(3, keras.optimizers.SGD(0.025, momentum=0.5))[0], tolerance)


@pytest.mark.slow
def test_several_updates_resume_exactly():
    random = ["adversarial.every = 3", "adversarial.randomness = 0.3", "Experiment.ema_decay = 0.9"]
    cadence = ["Experiment.log_every = 1", "Experiment.checkpoint_every = 5"]
    assert_repeats_from(5, BLANK, [*CONFIG, *random, *cadence, "Experiment.precision = 'mixed_float16'"])


@pytest.mark.slow
def test_several_updates_pass_the_check():
    expkit.run(BLANK, [*CONFIG, *SPARSER], "check")


@pytest.mark.slow
def test_groups_have_their_own_rate_and_decay_or_are_frozen():
    groups = [
        {"match": "critic/dense0", "rate_multiplier": 0.1},
        {"match": "critic/dense1", "weight_decay": 0.5},
        {"match": "generator/dense0/bias", "frozen": True},
    ]
    adamw = ["Experiment.optimizer = @optimizer.adamw", "adamw.weight_decay = 0.1", "adamw.exclude_vectors = False"]
    expkit.run(BLANK, [*CONFIG, *adamw, f"Experiment.variable_groups = {groups}", *TWO_REPLICAS], "train", "run")

    model = Pair()
    lower, upper, rest = (
        keras.optimizers.AdamW(rate, decay) for rate, decay in [(0.005, 0.1), (0.05, 0.5), (0.05, 0.1)]
    )
    critic, (kernel, _, *head) = model.critic.trainable_variables, model.generator.trainable_variables
    for _ in range(10):
        with tf.GradientTape() as tape:
            loss = critic_loss(model, REAL, NOISE) + sum(model.critic.losses)
        gradients = tape.gradient(loss, critic)
        lower.apply(gradients[:2], critic[:2])
        upper.apply(gradients[2:], critic[2:])
        descend(rest, model.generator, lambda: generator_loss(model, NOISE), [kernel, *head])
    assert_close(weights("run"), model.get_weights())


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([{"match": "encoder", "frozen": True}], "matches no variable. The paths are critic/dense0/kernel"),
        ([{"match": "critic", "rate": 0.1}], "has no 'rate'"),
        ([{"match": "critic", "rate_multiplier": -1}], "at least 0"),
        ([{"match": "(", "frozen": True}], "needs a regular expression"),
        ([{"match": "critic", "rate_multiplier": 2}, {"match": "critic/dense0", "rate_multiplier": 3}], "narrower"),
        ([{"match": "critic/dense0", "frozen": True, "rate_multiplier": 2}], "do not train"),
    ],
)
def test_a_group_without_effect_is_refused(groups, message):
    with pytest.raises(expkit.UsageError, match=message):
        expkit.run(BLANK, [*CONFIG, f"Experiment.variable_groups = {groups}"], "check")
