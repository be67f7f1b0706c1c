"""A user's module, written against the import paths of release 0.1.2."""

import keras
import tensorflow as tf
from expkit.experiments.classification.images import ImageTask
from expkit.experiments.classification.outputs import accuracies, cross_entropy
from expkit.memory import remembered
from expkit.metrics import Metric
from expkit.training.actions import Action

import expkit
from expkit.data.digits import digits


@keras.saving.register_keras_serializable("own")
class Doubled(keras.layers.Layer):
    def call(self, x):
        return 2 * x


@expkit.register("dataset")
def few_digits(split: str = "train"):
    return digits(f"{split}[:40]")


class Highest(Metric):
    inputs, highest = ("label",), 0

    def update(self, results):
        self.highest = max(self.highest, results["label"].max())

    def result(self):
        return {"highest_label": self.highest}


@expkit.register("task", "released")
class Released(ImageTask):
    selector = "task.released"

    def __init__(self):
        super().__init__(None, None)

    def build(self, data):
        image = self.image_input(data)
        x = keras.layers.Conv2D(remembered("width", lambda: 8), 3, 3, name="conv")(image)
        x = keras.layers.BatchNormalization(momentum=0.5, name="norm")(x)
        self.stages = [Doubled(name="doubled")(keras.layers.Flatten(name="flat")(x))]
        logits = keras.layers.Dense(10, name="classifier")(self.stages[0])
        return keras.Model(image, {"features": self.stages[0], "logits": logits})

    def loss(self, model, batch, step):
        return cross_entropy(model(self.evaluation_view(batch), training=True)["logits"], batch["label"]), {}

    def evaluate(self, model, batch, rng):
        logits = model(self.evaluation_view(batch))["logits"]
        return accuracies(logits, batch["label"]) | {"label": batch["label"], "mean": tf.reduce_mean(logits**2, 1)}

    def metrics(self):
        return [Highest()]


@expkit.register("action", "count")
class Count(Action):
    def __call__(self, results, control):
        self.state["calls"] = self.state.get("calls", 0) + 1
