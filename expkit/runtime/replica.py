"""Random numbers for the replica that is running."""

from typing import Any

import keras
import tensorflow as tf

from expkit.randomness import fold


def positions(first: tf.Tensor | int, count: tf.Tensor | int) -> tf.Tensor:
    """Returns the positions of this replica's `count` examples, in a global batch that begins at `first`."""
    return tf.cast(first, tf.int64) + _replica_id() * count + tf.range(count, dtype=tf.int64)


def is_seed_state(variable: keras.Variable) -> bool:
    return variable.name == "seed_generator_state"


def reseed_layers(model: keras.Model, key: tf.Tensor, moment: tf.Tensor) -> None:
    """Sets the seeds of layers such as Dropout from the step and the replica.

    Otherwise every replica would draw the same mask, and random draws in an evaluation would change those of training.
    """
    for index, state in enumerate(filter(is_seed_state, model.variables)):
        words = fold(key, moment, _replica_id(), index, tf.range(2))
        state.assign(tf.cast(words % (2**31 - 1), state.dtype))


def _replica_id() -> tf.Tensor:
    return tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.int64)


def gather(strategy: tf.distribute.Strategy, values: Any) -> tf.Tensor:
    """Joins the rows of all replicas, in cross-replica context."""
    dtype = strategy.experimental_local_results(values)[0].dtype
    if strategy.num_replicas_in_sync == 1 or dtype in (tf.float32, tf.float64, tf.int32, tf.int64):
        return strategy.gather(values, axis=0)
    # Collective ops between workers support only a few dtypes.
    wide = strategy.run(lambda part: tf.cast(part, tf.float32 if dtype.is_floating else tf.int64), (values,))
    return tf.cast(strategy.gather(wide, axis=0), dtype)
