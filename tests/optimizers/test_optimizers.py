import keras
import numpy as np
import pytest
import tensorflow as tf

from expkit.errors import UsageError
from expkit.optimizers.lars import lars
from expkit.optimizers.standard import adam, adamw, sgd

# Computed with google-research/simclr at rate 2, momentum 0.9, weight decay 0.01 and trust coefficient 0.001.
LARS_REFERENCE = [
    {
        "excluded": False,
        "start": [-0.662, 0.935, 0.049, 2.002],
        "gradients": [[0.189, -0.633, -0.378, -1.091], [-1.278, 0.63, 0.581, 1.295], [-0.755, 1.689, -0.287, 1.574]],
        "after_each_step": [
            [-0.6626433, 0.9371995, 0.0503314, 2.0057774],
            [-0.6602986, 0.9377241, 0.0502063, 2.0061841],
            [-0.6567615, 0.9350139, 0.0506305, 2.0035634],
        ],
    },
    {
        "excluded": True,
        "start": [-0.433, -0.735, 0.25, 1.031],
        "gradients": [[0.161, -0.586, -1.341, -1.402], [0.503, 0.99, -0.164, -1.074], [0.873, -1.28, -0.713, 0.621]],
        "after_each_step": [
            [-0.755, 0.437, 2.9319999, 3.835],
            [-2.0507998, -0.4881999, 5.6737995, 8.5065994],
            [-4.9630198, 1.23912, 9.5674191, 11.469039],
        ],
    },
    {
        "excluded": False,
        "start": [-0.0, 0.0, -0.0, 0.0],
        "gradients": [[-0.076, 0.202, 0.694, -0.758], [1.421, 0.726, 0.844, 1.165], [0.788, 0.844, 0.076, -1.427]],
        "after_each_step": [
            [0.152, -0.404, -1.388, 1.516],
            [0.286022, -0.7690099, -2.6388211, 2.8780954],
            [0.4031584, -1.1012025, -3.7647786, 4.1101398],
        ],
    },
]

RATE, DECAY = 0.1, 0.3
START = np.random.default_rng(0).normal(size=(2, 3)).astype("float32")
GRADIENTS = np.random.default_rng(1).normal(size=(3, 2, 3)).astype("float32")


@pytest.mark.parametrize("case", LARS_REFERENCE)
def test_lars_matches_the_reference(case):
    variable = keras.Variable(np.float32(case["start"]))
    optimizer = lars(2.0, weight_decay=0.01, exclude_vectors=case["excluded"])
    optimizer.build([variable])
    for gradient, expected in zip(case["gradients"], case["after_each_step"], strict=True):
        optimizer.apply([tf.constant(gradient)])
        np.testing.assert_allclose(variable.numpy(), expected, rtol=1e-6, atol=1e-6)


def test_lars_survives_a_zero_gradient():
    variable = keras.Variable(START)
    lars(RATE).apply([tf.zeros_like(START)], [variable])
    np.testing.assert_array_equal(variable.numpy(), START)


def numpy_steps(name, decay):
    w, m, v = START.astype("float64"), 0.0, 0.0
    for step, g in enumerate(GRADIENTS, start=1):
        if name == "adamw":
            w = w * (1 - RATE * decay)
        else:
            g = g + decay * w
        if name.startswith("adam"):
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
            w = w - RATE * m / (1 - 0.9**step) / np.sqrt(v / (1 - 0.999**step))
        else:
            ratio = 0.001 * np.linalg.norm(w) / np.linalg.norm(g) if name == "lars" and decay else 1
            m = 0.9 * m + ratio * g
            w = w - RATE * (g + 0.9 * m if name == "nesterov" else m)
    return w


@pytest.mark.parametrize("setting", ["two replicas", "xla"])
@pytest.mark.parametrize(
    ("name", "factory", "settings"),
    [
        ("lars", lars, {}),
        ("sgd", sgd, {}),
        ("nesterov", sgd, {"nesterov": True}),
        ("adam", adam, {}),
        ("adamw", adamw, {}),
    ],
)
def test_decay_and_exclusions_match_numpy(name, factory, settings, setting):
    mirrored = setting == "two replicas"
    strategy = (
        tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())
        if mirrored
        else tf.distribute.get_strategy()
    )
    with strategy.scope():
        decayed, named = keras.Variable(START, name="kernel"), keras.Variable(START, name="classifier")
        vector = keras.Variable(START.ravel(), name="bias")
        optimizer = factory(1, weight_decay=DECAY, exclude=["^class"], **settings)
        optimizer.build([decayed, named, vector])
    optimizer.learning_rate.assign(RATE)

    def update(gradient):
        share = gradient / strategy.num_replicas_in_sync
        optimizer.apply([share, share, tf.reshape(share, [-1])])

    step = tf.function(lambda gradient: strategy.run(update, (gradient,)), jit_compile=not mirrored, autograph=False)
    for gradient in GRADIENTS:
        step(gradient)
    np.testing.assert_allclose(decayed.numpy(), numpy_steps(name, DECAY), atol=2e-5)
    np.testing.assert_allclose(named.numpy(), numpy_steps(name, 0), atol=2e-5)
    np.testing.assert_allclose(vector.numpy(), numpy_steps(name, 0).ravel(), atol=2e-5)


@pytest.mark.parametrize("factory", [lars, sgd, adam, adamw])
def test_a_pattern_that_matches_nothing_is_refused(factory):
    with pytest.raises(UsageError, match=rf"optimizer.{factory.__name__}.exclude: 'clasifier' matches no.*kernel"):
        factory(RATE, exclude=["kernel", "clasifier"]).build([keras.Variable(START, name="kernel")])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"exclude": ["("]}, "regular expression"),
        ({"exclude": "bias"}, "list"),
        ({"nesterov": True, "momentum": 0}, "no effect"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        sgd(RATE, **settings)
