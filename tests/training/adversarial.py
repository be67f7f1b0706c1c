"""A small GAN whose every input is known, so that a hand-written loop can repeat its training."""

import keras
import numpy as np
import tensorflow as tf

import expkit
from expkit.data import ArraySource
from expkit.parameters import OptimizerFactory

REAL = np.random.default_rng(0).normal(1, 0.5, (16, 2)).astype("float32")
NOISE = np.random.default_rng(1).normal(size=(16, 3)).astype("float32")
CONFIG = [
    "import tests.training.adversarial",
    "Experiment.task = @task.adversarial",
    "Experiment.train_data = @dataset.real_and_noise",
    "Experiment.batch_size = 16",
    "Experiment.train_steps = 10",
    "Experiment.learning_rate = 0.05",
]


@expkit.register("dataset")
def real_and_noise():
    return ArraySource({"real": REAL, "noise": NOISE})


def network(name, inputs, outputs, seed, dropout):
    def dense(units, place, **options):
        initializer = keras.initializers.RandomNormal(stddev=0.5, seed=seed + place)
        return keras.layers.Dense(units, kernel_initializer=initializer, name=f"dense{place}", **options)

    hidden = dense(5, 0, activation="tanh", kernel_regularizer=keras.regularizers.L2(0.01 * seed))
    stack = [keras.Input((inputs,)), hidden, keras.layers.Dropout(dropout), dense(outputs, 1, dtype="float32")]
    return keras.Sequential(stack, name=name)


class Pair(keras.Model):
    def __init__(self, dropout=0.0):
        super().__init__(name="pair")
        self.critic, self.generator = network("critic", 2, 1, 1, dropout), network("generator", 3, 2, 3, dropout)
        self.built = True


def critic_loss(model, real, noise):
    fake = model.critic(model.generator(noise, training=True), training=True)
    return tf.reduce_mean(tf.nn.softplus(-model.critic(real, training=True)) + tf.nn.softplus(fake))


def generator_loss(model, noise):
    return tf.reduce_mean(tf.nn.softplus(-model.critic(model.generator(noise, training=True), training=True)))


@expkit.register("task", "adversarial")
class Adversarial(expkit.Task):
    def __init__(
        self, every: int = 1, rate: float = 1.0, optimizer: OptimizerFactory | None = None, randomness: float = 0.0
    ):
        self.every, self.rate, self.optimizer, self.randomness = every, rate, optimizer, randomness

    def build(self, data):
        return Pair(self.randomness)

    def declare_updates(self, model):
        return [
            expkit.Update("critic", self.critic, model.critic),
            expkit.Update("generator", self.generator, model.generator, self.optimizer, self.rate, self.every),
        ]

    def critic(self, model, batch, step):
        return critic_loss(model, batch["real"], batch["noise"] + self.randomness * step.random.normal(3)), {}

    def generator(self, model, batch, step):
        draw = step.random.normal(3)
        return generator_loss(model, batch["noise"] + self.randomness * draw), {"draw": tf.reduce_mean(draw)}

    def serve(self, model, inputs):
        return {"point": model.generator(inputs["noise"])}
