"""Components whose behaviour a test dictates."""

import os
import signal

import keras
import tensorflow as tf

import expkit


class Clocked(keras.Model):
    def __init__(self):
        super().__init__()
        self.weight = self.add_weight(shape=(), initializer="zeros", name="weight")
        self.clock = self.add_weight(shape=(), initializer="zeros", trainable=False, name="clock")
        self.built = True

    def call(self, point):
        return point + self.clock


@expkit.register("task", "scripted")
class Scripted(expkit.Task):
    """Has a gradient of 1, and after step n the score `scores[n - 1]`."""

    def __init__(self, scores):
        self.scores = [float(score) for score in scores]

    def build(self, data):
        return Clocked()

    def loss(self, model, batch, step):
        model.clock.assign_add(1)
        return model.weight * 1, {}

    def evaluate(self, model, batch, rng):
        score = tf.gather([0.0, *self.scores], tf.cast(model.clock, tf.int32))
        return {"score": tf.fill(tf.shape(batch["label"]), score)}


@expkit.register("action", "preempt", operating=True)
class Preempt(expkit.Action):
    """Has the run preempted after the review of `step`."""

    def __init__(self, step: int):
        self.step = step

    def __call__(self, results, control):
        if control.step == self.step:
            os.kill(os.getpid(), signal.SIGTERM)
