"""A user's project that fits a line, and the same training and evaluation in NumPy."""

import dataclasses
from pathlib import Path

import numpy as np

OWN = """
import os
import signal
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import expkit
import line_constants
from expkit.data import ArraySource
from expkit.parameters import Evaluation


@expkit.register("dataset")
def line_points(path: Path):
    return ArraySource(dict(np.load(path)))


@expkit.register("task", "line")
class Line(expkit.Task):
    def __init__(self, offset: Evaluation[float] = 0.0, gain: float = 1.0):
        self.offset, self.gain = offset, gain

    def build(self, data):
        x = keras.Input([2], name="x")
        return keras.Model(x, keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", name="line")(x))

    def loss(self, model, batch, step):
        return line_constants.WEIGHT * tf.reduce_mean((model(batch["x"])[:, 0] - batch["y"]) ** 2), {}

    def evaluate(self, model, batch, rng):
        return {"error": line_constants.SCALE * tf.abs(model(batch["x"])[:, 0] - batch["y"] + self.offset)}

    def serving_inputs(self, data):
        return {"x": tf.TensorSpec([None, 2])}

    def serve(self, model, inputs):
        return {"y": self.gain * model(inputs["x"])[:, 0]}


@expkit.register("action", "stop_on_request", operating=True)
class StopOnRequest(expkit.Action):
    def __call__(self, results, control):
        if Path(f"stop-{control.step}").exists():
            os.kill(os.getpid(), signal.SIGTERM)
"""

GIN = """
import line_task

Experiment.task = @task.line
task.line.offset = {offset}
Experiment.train_data = @train/dataset.line_points
train/dataset.line_points.path = 'train.npz'
Experiment.eval_data = {{'eval': @eval/dataset.line_points}}
eval/dataset.line_points.path = '{eval_file}.npz'

Experiment.optimizer = @optimizer.sgd
optimizer.sgd.momentum = 0
LEARNING_RATE = {rate}
Experiment.learning_rate = %LEARNING_RATE
Experiment.batch_size = 8
Experiment.train_steps = {steps}
Experiment.eval_every = {eval_every}
Experiment.checkpoint_every = 2
Experiment.keep_checkpoints = {keep}
Experiment.actions = [@action.stop_on_request]
"""

KEEP_BEST = """
Experiment.actions = [@action.stop_on_request, @action.keep_best]
action.keep_best.metric = 'error'
action.keep_best.direction = 'min'
action.keep_best.export = False
"""


@dataclasses.dataclass(frozen=True)
class Project:
    """Everything that the user can edit. Data sets are numbered versions of `points`."""

    rate: float = 0.1
    steps: int = 6
    train_data: int = 0
    weight: float = 1.0
    scale: float = 1.0
    comment: int = 0
    offset: float = 0.0
    eval_file: str = "a"
    eval_data: int = 1
    eval_every: int | None = 1
    keep: int | None = 3
    keep_best: bool = True

    @property
    def training(self):
        return self.rate, self.steps, self.train_data, self.weight

    @property
    def evaluation(self):
        return self.offset, self.eval_data + (10 if self.eval_file == "b" else 0)

    @property
    def loss_factor(self):
        return self.weight

    @property
    def start(self):
        """The weights before the first step."""
        return np.zeros(2)

    @property
    def constants(self):
        return f"# Edit {self.comment}.\nWEIGHT = {self.weight}\nSCALE = {self.scale}\n"

    def write(self, folder=Path()):
        gin = GIN.format(**vars(self))
        if self.keep_best:
            gin = gin.replace("Experiment.actions = [@action.stop_on_request]", KEEP_BEST)
        for name, text in (("line_task.py", OWN), ("line_constants.py", self.constants), ("line.gin", gin)):
            (folder / name).write_text(text)
        for name, version in (("train", self.train_data), ("a", self.eval_data), ("b", self.eval_data + 10)):
            np.savez(folder / f"{name}.npz", **dict(zip("xy", points(version, name == "train"), strict=True)))
        return self


def points(version, is_training):
    """The evaluation sets' line lies part of the way to the training set's, so the best step is seldom the last."""
    rng = np.random.default_rng([version, is_training])
    x = rng.normal(size=(8, 2)).astype("float32")
    slope = np.array([2.0, -1.0]) * (1.0 if is_training else rng.uniform(0.2, 0.9))
    return x, (x @ slope + 0.1 * rng.normal(size=8)).astype("float32")


def weights_after(lineage):
    """Trains one step with each of the projects in `lineage`. Each batch is the whole training set."""
    weights = lineage[0].start if lineage else np.zeros(2)
    for project in lineage:
        x, y = points(project.train_data, True)
        weights -= project.rate * project.loss_factor * 2 * x.T @ (x @ weights - y) / len(y)
    return weights


def error(weights, evaluation, scale):
    offset, version = evaluation
    x, y = points(version, False)
    return scale * np.abs(x @ weights - y + offset).mean()
