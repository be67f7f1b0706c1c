"""A small task that has every kind of state: nested layers, batch norm, dropout and augmentation."""

import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import expkit
from expkit.data import ArraySource
from expkit.parameters import Evaluation, Fraction, PositiveInt
from expkit.runtime import signals


@expkit.register("dataset")
def blobs(examples: PositiveInt = 103, seed: int = 0):
    """Three overlapping clouds of points."""
    rng = np.random.default_rng(seed)
    labels = np.arange(examples) % 3
    points = np.eye(3, 4)[labels] + 0.6 * rng.normal(size=(examples, 4))
    return ArraySource({"point": points.astype("float32"), "label": labels}, ["a", "b", "c"])


class Network(keras.Model):
    def __init__(self, width, dropout):
        super().__init__(name="network")
        self.stages = [
            keras.layers.Dense(width, name="hidden", use_bias=False),
            keras.layers.BatchNormalization(name="norm", momentum=0.5),
            keras.layers.Dropout(dropout, name="drop"),
        ]
        self.heads = {"out": keras.layers.Dense(3, name="out", dtype="float32")}

    def call(self, x, training=False):
        for stage in self.stages:
            x = stage(x, training=training)
        return self.heads["out"](keras.ops.tanh(x))


@expkit.register("task", "toy")
class Toy(expkit.Task):
    """Classifies points."""

    def __init__(
        self, width: PositiveInt = 8, dropout: Fraction = 0.2, noise: float = 0.1, eval_noise: Evaluation[float] = 0.0
    ):
        self.width, self.dropout, self.noise, self.eval_noise = width, dropout, noise, eval_noise

    def build(self, data):
        model = Network(self.width, self.dropout)
        model(tf.zeros([1, 4]))
        return model

    def loss(self, model, batch, step):
        logits = model(batch["point"] + self.noise * step.random.normal(4), training=True)
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(batch["label"], logits))
        return loss, {"input": tf.reduce_mean(batch["point"]), "number": step.number}

    def evaluate(self, model, batch, rng):
        logits = model(batch["point"] + self.eval_noise * rng.normal(4))
        return {
            "accuracy": tf.argmax(logits, 1, tf.int32) == batch["label"],
            "loss": tf.nn.sparse_softmax_cross_entropy_with_logits(batch["label"], logits),
        }


@expkit.register("action", "pause", operating=True)
class Pause(expkit.Action):
    """Slows a run down, so that a test can act while it lasts."""

    def __init__(self, seconds: float = 0.05):
        self.seconds = seconds

    def __call__(self, results, control):
        time.sleep(self.seconds)


@expkit.register("action", "gate", operating=True)
class Gate(expkit.Action):
    """Holds a run back until the file `gate` names a later step, or a signal comes."""

    def __call__(self, results, control):
        while int(Path("gate").read_text()) <= control.step and not signals.received():
            time.sleep(0.005)


@expkit.register("action", "crash", operating=True)
class Crash(expkit.Action):
    """Fails at the first log after `step`."""

    def __init__(self, step: int = 7):
        self.step = step

    def __call__(self, results, control):
        if control.step > self.step:
            raise expkit.RunError("The power is off.")
