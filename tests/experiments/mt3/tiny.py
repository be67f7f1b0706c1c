"""A network small enough to differentiate twice in a test, with the layers that make that hard."""

import functools

import keras
import numpy as np
import tensorflow as tf

import expkit
from expkit.data import ArraySource
from expkit.session import builder

IMAGES = np.random.default_rng(0).integers(0, 256, (8, 6, 6, 3), np.uint8)
LABELS = np.arange(8, dtype=np.int32) % 3


@expkit.register("model")
def mt3_tiny(input_shape, /):
    image = keras.Input(input_shape)
    x = keras.layers.Conv2D(4, 3, name="conv")(image)
    x = keras.layers.Activation("tanh", name="tanh")(keras.layers.GroupNormalization(2, name="norm")(x))
    return keras.Model(image, keras.layers.Flatten(name="flatten")(x), name="tiny")


@expkit.register("dataset")
def mt3_noise():
    return ArraySource({"image": IMAGES, "label": LABELS}, ["a", "b", "c"])


def build(kind, policy="float32", **settings):
    """Returns a task and its model, whose first weights do not depend on the settings."""
    task = kind(**{"encoder": mt3_tiny, "hidden_width": 16, "projection_width": 4, **settings})
    keras.utils.set_random_seed(0)
    with builder.policy(policy):
        return task, task.build(mt3_noise().info)


def batch(rows):
    return {"image": tf.constant(IMAGES[rows]), "label": tf.constant(LABELS[rows])}


def streams(rows):
    return expkit.Random(7, tf.constant(list(rows), tf.int64))


def step(rows, number=0, total=10):
    return expkit.Step(tf.constant(number, tf.int64), total, streams(rows))


def naive_byol(predictions, targets):
    """Follows the paper's formula, one pair at a time."""
    pairs = len(predictions) // 2

    def distance(a, b):
        return tf.reduce_sum(tf.square(a / tf.norm(a) - b / tf.norm(b)))

    terms = [distance(predictions[i], targets[(i + pairs) % (2 * pairs)]) for i in range(2 * pairs)]
    return functools.reduce(tf.add, terms) / pairs


def descend(model, views, targets, rate, clip_norm=np.inf):
    """Takes a step the plain way, on the model's own variables."""
    with tf.GradientTape() as tape:
        loss = naive_byol(model(views)["prediction"], targets)
    for variable, gradient in zip(model.weights, tape.gradient(loss, model.weights), strict=True):
        if gradient is not None:
            variable.assign_sub(rate * gradient * min(1.0, clip_norm / np.linalg.norm(gradient)))
