import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

from expkit.randomness import Random, fold


def streams(count=5000, key=1):
    return Random(key, tf.range(count))


def test_fold_is_splitmix64():
    # The first outputs of Vigna's splitmix64.c from the state 0.
    assert fold(0, tf.range(3)).numpy().tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


def test_distributions():
    random = streams()
    uniform = random.uniform(2, 3, low=-1.0, high=3.0).numpy()
    assert uniform.shape == (5000, 2, 3)
    assert uniform.min() >= -1 and uniform.max() < 3
    assert stats.kstest(uniform.ravel(), stats.uniform(-1, 4).cdf).pvalue > 0.001
    assert stats.kstest(random.normal(6).numpy().ravel(), "norm").pvalue > 0.001
    assert random.bernoulli(0.2, 6).numpy().mean() == pytest.approx(0.2, abs=0.01)
    assert random.bernoulli(1.0).numpy().all() and not random.bernoulli(0.0).numpy().any()


def test_calls_columns_forks_keys_and_neighbours_are_uncorrelated():
    random = streams()
    first = random.uniform(2).numpy()
    draws = [first[:, 0], first[:, 1], np.roll(first[:, 0], 1), random.uniform(), streams(key=2).uniform()]
    draws += [
        random.fork().uniform(),
        random.fork().uniform(),
        streams().fork(0).uniform(),
        streams().fork(1).uniform(),
    ]
    assert np.abs(np.corrcoef(draws) - np.eye(len(draws))).max() < 0.06


def test_an_example_draws_the_same_in_any_batch():
    np.testing.assert_array_equal(Random(1, [7, 2]).uniform(3), streams(10).uniform(3).numpy()[[7, 2]])


def test_shared_draws_are_the_same_on_every_replica():
    shared = Random(1, [0, 1]).shared().uniform(3)
    assert shared.shape == (1, 3)
    np.testing.assert_array_equal(shared, Random(1, [2, 3]).shared().uniform(3))


def test_xla_draws_the_same():
    def draw(positions):
        return Random(1, positions).uniform(3)

    np.testing.assert_array_equal(tf.function(draw, jit_compile=True)(tf.range(4)), draw(tf.range(4)))
