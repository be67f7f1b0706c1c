"""How long a save holds up training: the call itself, and whatever it adds to the update that follows."""

import time
from collections.abc import Callable
from pathlib import Path

import keras
import tensorflow as tf

import expkit
from benchmarks.speed.contest import Baseline, Contest, Lap
from expkit.models.resnet import resnet
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.session.checkpoint import Checkpoint, Variables
from expkit.training.saver import Saver


def _pauses(lap: Lap, save: Callable[[int, Variables], object], finish: Callable[[], object]) -> None:
    model, optimizer = resnet((224, 224, 3)), keras.optimizers.SGD(0.1, momentum=0.9)
    weights = model.trainable_variables
    optimizer.build(weights)
    gradients = [tf.ones(weight.shape) for weight in weights]
    update = tf.function(lambda: optimizer.apply(gradients, weights))

    def seconds(work: Callable[[], object]) -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    for step in range(1, 10**6):
        alone = min(seconds(update) for _ in range(3))
        variables = {"model": model.variables, "optimizer": optimizer.variables}
        paused = seconds(lambda: (save(step, variables), update())) - alone  # noqa: B023
        finish()
        lap.report(1000 * paused)


def _background(folder: Path, lap: Lap) -> None:
    (run := RunDirectory(folder / "run")).internal.mkdir(parents=True)
    experiment = expkit.Experiment(task=object, train_data=object, keep_checkpoints=1)
    saver = Saver(run, Record(), None, experiment)

    def save(step: int, variables: Variables) -> None:
        saver.save(Checkpoint.capture(step, expkit.DataInfo(1, {}), {}, variables))

    _pauses(lap, save, saver.wait)


def _synchronous(folder: Path, lap: Lap) -> None:
    """The baseline. Unlike expkit, it neither checks that the values are finite nor flushes them to disk."""

    def save(step: int, variables: Variables) -> None:
        values = [variable.value for group in variables.values() for variable in group]
        tf.train.Checkpoint(variables=values).write(folder / "plain")

    _pauses(lap, save, lambda: None)


CONTESTS = {
    "saving": Contest(
        "Pause for saving ResNet-50", "ms", _background, [Baseline("`tf.train.Checkpoint.write`", _synchronous, 0.25)]
    )
}
