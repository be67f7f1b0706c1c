import numpy as np
import pytest
import tensorflow as tf

from expkit.errors import UsageError
from expkit.optimizers.budget import Budget
from expkit.optimizers.schedules import constant, halving, piecewise, warmup_cosine

# Computed with google-research/simclr for 100 epochs, 10 of them warm-up.
REFERENCE = [
    {
        "scaling": "linear",
        "base_rate": 1.0,
        "batch_size": 512,
        "examples": 50000,
        "steps": [0, 1, 975, 976, 977, 4883, 9765, 9766],
        "rates": [
            0.0,
            0.0020491802133619785,
            1.997950792312622,
            2.0,
            2.0,
            1.1735308170318604,
            5.960464477539063e-08,
            0.0,
        ],
    },
    {
        "scaling": "sqrt",
        "base_rate": 0.075,
        "batch_size": 4096,
        "examples": 1281167,
        "steps": [0, 1, 3126, 3127, 3128, 15639, 31278, 31279],
        "rates": [
            0.0,
            0.0015350176254287362,
            4.798465251922607,
            4.800000190734863,
            4.800000190734863,
            2.816755533218384,
            0.0,
            0.0,
        ],
    },
]

BUDGET = Budget.plan(examples=100, batch_size=10, steps=None, epochs=10)


def rates(schedule, steps):
    compiled = tf.function(schedule, jit_compile=True, autograph=False)
    values = tf.stack([compiled(tf.constant(step, tf.int64)) for step in steps])
    assert values.dtype == tf.float32
    return values.numpy()


@pytest.mark.parametrize("case", REFERENCE)
def test_warmup_cosine_matches_the_reference(case):
    budget = Budget.plan(case["examples"], case["batch_size"], None, 100)
    schedule = warmup_cosine(case["base_rate"], budget, warmup_epochs=10, scaling=case["scaling"])
    np.testing.assert_allclose(rates(schedule, case["steps"]), case["rates"], rtol=1e-6, atol=2e-7)


@pytest.mark.parametrize(("steps", "expected"), [(0, [2]), (1, [2, 0, 0]), (3, [0, 1, 2, 0, 0])])
def test_warmup_shrinks_to_fit_and_the_rate_stays_at_zero_after_the_end(steps, expected):
    schedule = warmup_cosine(2, Budget.plan(100, 10, steps, 0), warmup_epochs=10)
    np.testing.assert_allclose(rates(schedule, range(len(expected))), expected, atol=1e-6)


def test_constant():
    np.testing.assert_array_equal(rates(constant(2, BUDGET), [0, 99]), [2, 2])


def test_piecewise_factors_multiply_the_base_rate():
    schedule = piecewise(2, BUDGET, epochs=[0.5, 8], factors=[0.1, 1, 0.01])
    np.testing.assert_allclose(rates(schedule, [0, 4, 5, 79, 80, 999]), [0.2, 0.2, 2, 2, 0.02, 0.02])


def test_halving_stops_at_the_floor():
    schedule = halving(8, BUDGET, start_step=25, every_steps=10, floor=1.5)
    np.testing.assert_allclose(rates(schedule, [0, 24, 25, 34, 35, 45, 10**9]), [8, 8, 4, 4, 2, 1.5, 1.5])


@pytest.mark.parametrize(
    ("schedule", "settings", "key"),
    [
        (piecewise, {"epochs": [1], "factors": [1]}, "factors needs 2"),
        (piecewise, {"epochs": [2, 2], "factors": [1, 1, 1]}, "epochs must increase"),
        (halving, {"floor": 2}, "floor"),
    ],
)
def test_bad_settings_are_refused(schedule, settings, key):
    with pytest.raises(UsageError, match=key):
        schedule(1, BUDGET, **settings)
