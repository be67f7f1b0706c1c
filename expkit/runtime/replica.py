"""Random numbers for the replica that is running."""

import keras
import tensorflow as tf

from expkit.randomness import Purpose, fold


def positions(first: tf.Tensor | int, count: int) -> tf.Tensor:
    """Returns the positions of this replica's `count` examples, in a global batch that begins at `first`."""
    return tf.cast(first, tf.int64) + _replica_id() * count + tf.range(count, dtype=tf.int64)


def is_seed_state(variable: keras.Variable) -> bool:
    return variable.name == "seed_generator_state"


def reseed_layers(model: keras.Model, seed: int, purpose: Purpose, moment: tf.Tensor) -> None:
    """Sets the seeds of layers such as Dropout from the step and the replica.

    Otherwise every replica would draw the same mask, and random draws in an evaluation would change those of training.
    """
    for index, state in enumerate(filter(is_seed_state, model.variables)):
        words = fold(seed, Purpose.LAYERS, purpose, moment, _replica_id(), index, tf.range(2))
        state.assign(tf.cast(words % (2**31 - 1), state.dtype))


def _replica_id() -> tf.Tensor:
    return tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.int64)
