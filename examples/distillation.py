"""Distillation (Hinton et al., 2015): a small student learns from the softened predictions of another run."""

import keras
import tensorflow as tf

import expkit
from expkit.losses import sparse_cross_entropy
from expkit.parameters import Fraction, ModelFactory, PositiveFloat


class Pair(keras.Model):
    def __init__(self, student, teacher):
        super().__init__()
        self.student, self.teacher = student, teacher
        self.built = True


@expkit.register("task", "distillation")
class Distillation(expkit.Task):
    def __init__(
        self,
        teacher: ModelFactory,
        student: ModelFactory,
        temperature: PositiveFloat = 2.0,
        label_weight: Fraction = 0.0,
    ):
        self.teacher, self.student, self.temperature, self.label_weight = teacher, student, temperature, label_weight

    def build(self, data):
        shape = data.features["image"].shape
        head = keras.layers.Dense(len(data.class_names), dtype="float32")
        student = keras.Sequential([keras.Input(shape), keras.layers.Rescaling(1 / 255), self.student(shape), head])
        return Pair(student, self.teacher(data))

    def loss(self, model, batch, step):
        logits = model.student(batch["image"], training=True)
        targets = tf.nn.softmax(model.teacher(batch)["logits"] / self.temperature)
        soft = tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(targets, logits / self.temperature))
        hard = tf.reduce_mean(sparse_cross_entropy(batch["label"], logits))
        # The square keeps the size of the gradients independent of the temperature.
        loss = (1 - self.label_weight) * self.temperature**2 * soft + self.label_weight * hard
        return loss, {"soft_loss": soft, "hard_loss": hard}

    def evaluate(self, model, batch, rng):
        student = self.serve(model, batch)["class_id"]
        teacher = tf.argmax(model.teacher(batch)["logits"], 1, tf.int32)
        label = batch["label"]
        return {"accuracy": student == label, "teacher_accuracy": teacher == label, "agreement": student == teacher}

    def metrics(self):
        return [expkit.Mean("agreement", higher_is_better=True)]

    def serve(self, model, inputs):
        logits = model.student(inputs["image"], training=False)
        return {"probabilities": tf.nn.softmax(logits), "class_id": tf.argmax(logits, 1, tf.int32)}
