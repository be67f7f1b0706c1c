"""A DCGAN (Radford et al., 2016), with a picture of its samples at every evaluation."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import expkit

NOISE = 32


class Gan(keras.Model):
    def __init__(self, height, width, channels):
        super().__init__()
        up = [keras.Input((NOISE,)), layers.Dense(height * width * 4), layers.Reshape((height // 4, width // 4, 64))]
        up += [layers.BatchNormalization(momentum=0.9), layers.ReLU(), layers.Conv2DTranspose(32, 4, 2, "same")]
        up += [layers.BatchNormalization(momentum=0.9), layers.ReLU()]
        up += [layers.Conv2DTranspose(channels, 4, 2, "same", activation="sigmoid", dtype="float32")]
        down = [keras.Input((height, width, channels)), layers.Conv2D(32, 4, 2, "same"), layers.LeakyReLU(0.2)]
        down += [layers.Conv2D(64, 4, 2, "same"), layers.LeakyReLU(0.2), layers.Flatten()]
        down += [layers.Dense(1, dtype="float32")]
        self.generator = keras.Sequential(up, name="generator")
        self.discriminator = keras.Sequential(down, name="discriminator")
        self.built = True


class Samples(expkit.Metric):
    """The Fréchet distance between Gaussians fitted to the pixels of real and generated images, and a picture."""

    inputs, higher_is_better = ("real", "fake"), False

    def __init__(self):
        self.real, self.fake = [], []

    def update(self, results):
        self.real += list(results["real"])
        self.fake += list(results["fake"])

    def result(self):
        real, fake = (np.reshape(images, (len(images), -1)).astype(float) for images in (self.real, self.fake))
        one, other = np.cov(real.T), np.cov(fake.T)
        spread = np.trace(one + other) - 2 * np.sqrt(np.linalg.eigvals(one @ other).real.clip(0)).sum()
        return {"pixel_frechet": np.square(real.mean(0) - fake.mean(0)).sum() + spread}

    def files(self):
        side = min(8, int(len(self.fake) ** 0.5))
        sheet = np.vstack([np.hstack(self.fake[row * side : (row + 1) * side]) for row in range(side)])
        return {"samples.png": tf.io.encode_png((255 * sheet.repeat(4, 0).repeat(4, 1)).astype(np.uint8)).numpy()}


@expkit.register("task", "dcgan")
class Dcgan(expkit.Task):
    def build(self, data):
        return Gan(*data.features["image"].shape)

    def declare_updates(self, model):
        return [
            expkit.Update("discriminator", self.discriminator_loss, trains=model.discriminator),
            expkit.Update("generator", self.generator_loss, trains=model.generator),
        ]

    def discriminator_loss(self, model, batch, step):
        real = model.discriminator(tf.cast(batch["image"], tf.float32) / 255, training=True)
        fake = model.discriminator(model.generator(step.random.normal(NOISE), training=True), training=True)
        loss = tf.reduce_mean(tf.nn.softplus(-real) + tf.nn.softplus(fake))
        return loss, {"real_score": tf.reduce_mean(tf.sigmoid(real))}

    def generator_loss(self, model, batch, step):
        fake = model.discriminator(model.generator(step.random.normal(NOISE), training=True), training=True)
        return tf.reduce_mean(tf.nn.softplus(-fake)), {}

    def evaluate(self, model, batch, rng):
        return {"real": tf.cast(batch["image"], tf.float32) / 255, "fake": model.generator(rng.normal(NOISE))}

    def metrics(self):
        return [Samples()]

    def serving_inputs(self, data):
        return {"noise": tf.TensorSpec([None, NOISE])}

    def serve(self, model, inputs):
        return {"image": model.generator(inputs["noise"])}
