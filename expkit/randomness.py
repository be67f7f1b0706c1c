"""Stateless random numbers for whole batches, with a stream of its own for each example.

An example's numbers depend on the run's seed and on the example's position in the run. They do not depend on the
batch that holds it, the number of replicas, the device or XLA, which TensorFlow's stateless ops cannot offer for a
batch in one call. The generator is SplitMix64 (Steele, Lea and Flood, 2014), used as a hash of a counter.
"""

import enum
import math

import tensorflow as tf

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


class Purpose(enum.IntEnum):
    """Separates the streams that are derived from one seed. Changing a value would change stored runs."""

    ORDER = 1
    TRAINING = 2
    TRAINING_INPUT = 3
    EVALUATION = 4
    EVALUATION_INPUT = 5
    LAYERS = 6
    LATER_UPDATES = 7


def fold(key: tf.Tensor | int, *values: tf.Tensor | int) -> tf.Tensor:
    """Hashes non-negative integers into a uint64 key. Arguments broadcast against each other."""
    # Python integers are hashed without ops, and raw ops skip operator dispatch. Both make tracing faster.
    ops = tf.raw_ops
    for value in values:
        if isinstance(key, int) and isinstance(value, int):
            key = (key + (value + 1) * _GOLDEN_GAMMA) % 2**64
            for shift, factor in _ROUNDS:
                key = (key ^ key >> shift) * factor % 2**64
            continue
        if isinstance(value, int):
            step = _uint64((value + 1) * _GOLDEN_GAMMA % 2**64)
        else:
            step = ops.Mul(x=ops.AddV2(x=_uint64(value), y=_uint64(1)), y=_uint64(_GOLDEN_GAMMA))
        key = ops.AddV2(x=_uint64(key), y=step)
        for shift, factor in _ROUNDS:
            key = ops.BitwiseXor(x=key, y=ops.RightShift(x=key, y=_uint64(shift)))
            key = key if factor == 1 else ops.Mul(x=key, y=_uint64(factor))
    return _uint64(key)


def digest(values: tf.Tensor) -> tf.Tensor:
    """Hashes each row of non-negative integers [batch, ...] to an int64, to key streams by an example's content."""
    rows = tf.reshape(values, [tf.shape(values)[0], -1])
    terms = tf.bitwise.right_shift(fold(0, tf.range(tf.shape(rows)[1]), rows), _uint64(32))
    return tf.reduce_sum(tf.cast(terms, tf.int64), axis=1)


def _uint64(value: tf.Tensor | int) -> tf.Tensor:
    return tf.constant(int(value), tf.uint64) if isinstance(value, int) else tf.cast(value, tf.uint64)


class Random:
    """Draws float32 numbers for a batch: every result has one row per example.

    Each call in the Python code gives fresh numbers. The body of a `tf.while_loop` is a single call, so there use
    `random.fork(iteration)`.
    """

    def __init__(self, key: tf.Tensor | int, positions: tf.Tensor) -> None:
        """Makes one stream for each of the integer `positions` [batch] under a scalar `key`."""
        self._key = key
        self._positions = tf.convert_to_tensor(positions)
        self._calls = 0

    def fork(self, index: tf.Tensor | int = 0) -> "Random":
        """Returns independent streams for the same examples."""
        return Random(fold(self._next_key(), index), self._positions)

    def shared(self) -> "Random":
        """Returns a stream for draws that the whole batch shares. They have one row, the same on every replica."""
        return Random(self._next_key(), tf.zeros([1], tf.int64))

    @property
    def positions(self) -> tf.Tensor:
        """The integers [batch] that identify the examples' streams."""
        return self._positions

    def at(self, positions: tf.Tensor) -> "Random":
        """Returns fresh streams for other non-negative `positions`; rows with equal ones draw equal numbers.

        `random.at(random.positions // 8)` is shared within groups of eight examples, however replicas divide them.
        """
        return Random(self._next_key(), positions)

    def uniform(self, *shape: int, low: tf.Tensor | float = 0.0, high: tf.Tensor | float = 1.0) -> tf.Tensor:
        """Returns [batch, *shape] numbers from [low, high)."""
        bits = fold(self._next_key(), self._positions[:, None], tf.range(math.prod(shape))[None])
        mantissa = tf.cast(tf.bitwise.right_shift(bits, _uint64(40)), tf.int32)
        unit = tf.reshape(tf.cast(mantissa, tf.float32) * 2.0**-24, [-1, *shape])
        return low + (high - low) * unit

    def normal(self, *shape: int) -> tf.Tensor:
        """Returns [batch, *shape] standard normal numbers."""
        radius = tf.sqrt(-2.0 * tf.math.log1p(-self.uniform(*shape)))
        return radius * tf.cos(self.uniform(*shape, high=2 * math.pi))

    def bernoulli(self, probability: float, *shape: int) -> tf.Tensor:
        """Returns [batch, *shape] booleans that are true with the given probability."""
        return self.uniform(*shape) < probability

    def _next_key(self) -> tf.Tensor:
        self._calls += 1
        return fold(self._key, self._calls)
