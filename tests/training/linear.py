"""Least squares without batch norm, whose steps NumPy can repeat."""

import keras
import numpy as np
import tensorflow as tf

import expkit
from expkit.data import ArraySource

POINTS = np.random.default_rng(0).normal(size=(12, 4)).astype("float32")


@expkit.register("dataset")
def twelve():
    """With batches of 12, every step sees all of it."""
    return ArraySource({"point": POINTS, "name": list("abcdefghijkl")})


@expkit.register("task", "linear")
class Linear(expkit.Task):
    """Fits (w·x + b - 1)². In step `overflow_at`, the last replica's gradient is infinite."""

    def __init__(self, overflow_at: int = -1, noise: float = 0.0):
        self.overflow_at, self.noise = overflow_at, noise

    def build(self, data):
        point = keras.Input([4])
        return keras.Model(point, keras.layers.Dense(1, kernel_initializer="ones", name="line")(point))

    def loss(self, model, batch, step):
        output = model(batch["point"] + self.noise * step.random.normal(4))
        replicas = tf.distribute.get_replica_context()
        last = tf.equal(replicas.replica_id_in_sync_group, replicas.num_replicas_in_sync - 1)
        factor = tf.where(last & (step.number == self.overflow_at), 1e30, 1.0)
        output = tf.cast(output, tf.float32)
        output = tf.stop_gradient(output) + (output - tf.stop_gradient(output)) * factor
        return tf.reduce_mean((output - 1) ** 2), {}

    def serving_inputs(self, data):
        return {"point": tf.TensorSpec([None, 4])}

    def evaluate(self, model, batch, rng):
        return {"loss": (tf.cast(model(batch["point"])[:, 0], tf.float32) - 1) ** 2}


@expkit.register("task", "masks")
class Masks(Linear):
    """Logs how much the dropout masks of two replicas differ."""

    def build(self, data):
        point = keras.Input([4])
        return keras.Model(point, keras.layers.Dropout(0.5)(keras.layers.Dense(50, bias_initializer="ones")(point)))

    def loss(self, model, batch, step):
        output = model(batch["point"], training=True)
        masks = tf.distribute.get_replica_context().all_gather(tf.cast(output == 0, tf.float32)[None], 0)
        logs = {"differing": tf.reduce_mean(tf.abs(masks[0] - masks[1])), "dropped": tf.reduce_mean(masks)}
        return tf.reduce_mean(output), logs


@expkit.register("task", "reads_names")
class ReadsNames(Linear):
    def loss(self, model, batch, step):
        return super().loss(model, batch, step)[0], {"letters": tf.reduce_sum(tf.strings.length(batch["name"]))}
