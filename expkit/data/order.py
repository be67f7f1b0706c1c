"""Seeded shuffling. Any change to these algorithms changes the data order of existing runs when they resume."""

import tensorflow as tf

from expkit.randomness import fold


def permutations(keys: tf.Tensor, size: int) -> tf.Tensor:
    """Returns int32 [..., size]: a permutation of `range(size)` for each of the uint64 `keys` [...]."""
    return tf.math.top_k(_signed(fold(keys[..., None], tf.range(size))), size).indices


def shuffle(dataset: tf.data.Dataset, key: tf.Tensor, buffer_size: int) -> tf.data.Dataset:
    """Shuffles scalar strings through a buffer. Unlike `Dataset.shuffle`, it ignores `tf.random.set_seed`."""
    variant = tf.raw_ops.ShuffleDataset(
        input_dataset=tf.data.experimental.to_variant(dataset),
        buffer_size=tf.constant(buffer_size, tf.int64),
        seed=_signed(key),
        seed2=tf.constant(1, tf.int64),  # If both seeds were 0, TensorFlow would pick a random seed.
        reshuffle_each_iteration=False,
        output_types=[tf.string],
        output_shapes=[[]],
    )
    return tf.data.experimental.from_variant(variant, dataset.element_spec)


def _signed(bits: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(bits, tf.int64)
