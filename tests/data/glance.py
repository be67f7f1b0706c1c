"""A task that trains on images in a moment."""

import keras
import tensorflow as tf

import expkit


@expkit.register("task", "glance")
class Glance(expkit.Task):
    """Classifies an image by a corner, with noise."""

    def build(self, data):
        return keras.Sequential([keras.Input([8, 8, 3]), keras.layers.Flatten(), keras.layers.Dense(2)])

    def prepare(self, example, rng, training):
        corner = tf.ensure_shape(example["image"][:8, :8], [8, 8, 3])
        return example | {"image": tf.cast(corner, tf.float32) + rng.normal(3)[0]}

    def loss(self, model, batch, step):
        logits = model(tf.cast(batch["image"], tf.float32) / 255)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(batch["label"], logits)), {}

    def serving_inputs(self, data):
        return {"image": tf.TensorSpec([None, 8, 8, 3])}
