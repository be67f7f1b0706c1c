"""The interfaces of a method: what one replica computes, and how its results are scored. The loop does the rest."""

from __future__ import annotations

import abc
import dataclasses
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from expkit.data.source import DataInfo, Features
from expkit.errors import UsageError
from expkit.prediction import Prediction
from expkit.randomness import Random
from expkit.statistics.head import Decision


@dataclasses.dataclass(frozen=True)
class Step:
    """The training step for which a loss is computed.

    Attributes:
        number: Scalar int64, the number of steps before this one.
        total: The number of steps in the run.
        random: Streams for this replica's examples, fixed by the seed, the step and the position in the global batch.
    """

    number: tf.Tensor
    total: int
    random: Random


@dataclasses.dataclass(frozen=True)
class Update:
    """One optimizer's part of a training step, such as a GAN's discriminator. `Task.declare_updates` returns them.

    Attributes:
        name: Its loss is logged as `train/<name>_loss`.
        loss: A function with the arguments and results of `Task.loss`.
        trains: The layers, submodels or variables that it trains, one or a list. Their Keras regularizers are added to
            the loss.
        optimizer: A function from the learning rate to a Keras optimizer, such as an `OptimizerFactory`. None gives it
            its own instance of `Experiment.optimizer`.
        rate_multiplier: Multiplies the schedule's learning rate.
        every: It runs in the first step, and then once in this many steps.
    """

    name: str
    loss: Callable[[keras.Model, Features, Step], tuple[tf.Tensor, Features]]
    trains: keras.Layer | keras.Variable | Sequence[keras.Layer | keras.Variable]
    optimizer: Callable[[float], keras.optimizers.Optimizer] | None = None
    rate_multiplier: float = 1.0
    every: int = 1


class ServingDefaults(abc.ABC):
    """What every `Task` can do with its `serve`. Override a method if its default does not suit the outputs."""

    serve: Callable[..., Features]
    serving_inputs: Callable[..., dict[str, tf.TensorSpec]]

    def embed(self, model: keras.Model, batch: Features) -> tf.Tensor:
        """Returns the representation [batch, ...] of an evaluation batch, for metrics such as `metric.knn`.

        The default is the output of `serve` that is named `features`, or else its only output.
        """
        outputs = self.serve(model, {name: values for name, values in batch.items() if name != "label"})
        if "features" not in outputs and len(outputs) > 1:
            raise UsageError(
                f"{type(self).__name__} has the outputs {', '.join(outputs)}, so it is unclear which represents an "
                "example. Name one 'features', or write the method `embed(model, batch)`."
            )
        return outputs.get("features", next(iter(outputs.values())))

    def raw_inputs(self, batch: Features, data: DataInfo) -> Features:
        """Returns the export's inputs from a batch of the data set, for out-of-fold predictions and conversions."""
        return {name: batch[name] for name in self.serving_inputs(data)}

    def predict_files(self, prediction: Prediction) -> int:
        """Carries out `--mode=predict`, and returns the number of examples.

        The default writes a row for each image, table row or array. Override it to read other files, with
        `prediction.write_rows`, or to write other ones.
        """
        return prediction.write_rows()

    def ensemble(self, outputs: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """Combines what `serve` returned for one batch with each model of a cross-validation.

        The default is the mean of floats, and the most common value of anything else.
        """
        return {name: _consensus(np.stack([own[name] for own in outputs])) for name in outputs[0]}


class _Seed:
    """Notes that a task has read the seed in Python, after which its graphs serve no trial with another seed."""

    def __get__(self, task: Task | None, owner: type) -> int:
        if task is None:
            return 0
        return vars(task).setdefault("_seed_if_read", vars(task).get("_experiment_seed", 0))


class Task(ServingDefaults):
    """A training method. Write `build`, and `loss` or `declare_updates`; the other hooks are optional.

    For more, such as previews, define the method of a protocol in `expkit.protocols`.

    Gradients, replicas, loss scaling, the update, checkpoints and summaries belong to the loop. Hooks that take
    tensors are traced into graphs, and draw random numbers only from the `Random` that they are given or from Keras
    layers in the model: anything else would not repeat after a resume.

    Attributes:
        loss_spans_batch: Set it if an example's loss depends on the others, as a contrastive loss does. Gradient
            accumulation is then refused.
        reads_labels: Whether training uses the data's labels, if it has any. A task that ignores them may say so by
            the end of `build`. Its examples then count as unlabelled for `Experiment.score_seen`.
        experiment_seed: `Experiment.seed`, which is set before `build`. A `serve` that needs random numbers makes its
            `Random` from it.
    """

    loss_spans_batch = False
    reads_labels = True
    experiment_seed = _Seed()

    @abc.abstractmethod
    def build(self, data: DataInfo) -> keras.Model:
        """Returns a built model that holds every variable. Runs first, in the strategy's scope."""

    def loss(self, model: keras.Model, batch: Features, step: Step) -> tuple[tf.Tensor, Features]:
        """Returns the scalar loss and scalar logs, each a mean over this replica's share of the batch.

        Runs in replica context, under the loop's tape. The loop adds `model.losses`, and writes logs as
        `train/<name>`.
        """
        raise UsageError(f"{type(self).__name__} needs a method `loss`, or `declare_updates` for several optimizers.")

    def declare_updates(self, model: keras.Model) -> Sequence[Update]:
        """Returns the updates of a step. The default is one, which trains the whole model on `loss`.

        They run in this order on the same batch, each with its own random numbers, and each sees the weights that the
        earlier ones have left.
        """
        return [Update("", self.loss, model)]

    def initialize(self, model: keras.Model) -> dict[str, Any] | None:
        """Sets a new run's initial weights, and returns a JSON description of their source. A resume skips it."""
        return None

    def after_update(self, model: keras.Model, step: Step) -> None:
        """Updates variables that gradients do not, such as a momentum encoder, at the end of each step.

        Runs in replica context. Every replica must assign the same values.
        """
        return

    def evaluate(self, model: keras.Model, batch: Features, rng: Random) -> Features:
        """Returns results for each example, [batch, ...]. Runs in replica context.

        Results that no metric reads must be one number per example, and are averaged into `<set>/<name>`. The last
        batch is padded and the loop drops those rows, so an example's results must not depend on its neighbours.
        """
        raise NotImplementedError

    def metrics(self) -> Sequence[Metric]:
        """Returns fresh metrics for one pass over one evaluation set."""
        return ()

    def prepare(self, example: Features, rng: Random, training: bool) -> Features:
        """Brings one example to a fixed shape, in the input pipeline; `rng` has one row.

        Examples are loaded a batch at a time, which is faster, if it returns them unchanged. Augmentation is faster in
        `loss`, on whole batches.
        """
        return example

    def serving_inputs(self, data: DataInfo) -> dict[str, tf.TensorSpec]:
        """Returns the export's inputs by name, batch axis included. The default is every feature but `label`."""
        return {
            name: tf.TensorSpec([None, *spec.shape], spec.dtype)
            for name, spec in data.features.items()
            if name != "label"
        }

    def serve(self, model: keras.Model, inputs: Features) -> Features:
        """Returns the export's outputs by name, from raw inputs: preprocessing belongs here.

        So does whatever else `evaluate` does to predict, so that the export gives the score that the run reports.
        """
        outputs = model(next(iter(inputs.values())) if len(inputs) == 1 else inputs, training=False)
        return dict(outputs) if isinstance(outputs, dict) else {"output": outputs}


class Metric(abc.ABC):
    """Scores over a whole evaluation set, such as F1 or AUC. A task returns them from `metrics`.

    It runs on the host and sees each example once, in order, with padding removed and all replicas gathered. Register
    a subclass as `metric.<name>` to add it to any task with `Experiment.metrics`.

    Attributes:
        inputs: The names, among the results of `Task.evaluate` and `compute_inputs`, that it reads. These are not
            averaged.
        higher_is_better: For all of its scores, or as a dict by the score's name. `keep_best`, early stopping, sweeps
            and the report then need no direction.
        reference_set: A set that `update_reference` receives first: 'train', or a name in `Experiment.reference_data`.
        evaluation_set: The evaluation set that it scores, which is assigned before it receives anything.
        head_decisions: The temperature and thresholds of each of the task's heads by its name, assigned likewise.
    """

    inputs: tuple[str, ...]
    higher_is_better: bool | Mapping[str, bool] | None = None
    reference_set: str | None = None
    evaluation_set: str = ""
    head_decisions: Mapping[str, Decision] = types.MappingProxyType({})

    def compute_inputs(self, task: Task, model: keras.Model, batch: Features) -> Features:
        """Returns more results for each example, [batch, ...], beside those of `Task.evaluate`.

        Runs in replica context.
        """
        return {}

    def update_reference(self, results: Mapping[str, np.ndarray]) -> None:
        """Takes the `inputs` of one batch of the reference set, which is prepared and scored as in evaluation."""
        raise NotImplementedError(f"{type(self).__name__} has a reference_set, so it needs update_reference")

    @abc.abstractmethod
    def update(self, results: Mapping[str, np.ndarray]) -> None:
        """Takes the results of one batch, each [examples, ...]."""

    @abc.abstractmethod
    def result(self) -> dict[str, float]:
        """Returns scores by name, without the name of the set. Name a per-class score like `recall/<class>`."""

    def per_example(self, results: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns columns [examples] for the stored predictions of one batch.

        A score that is the mean of the column with its name gets an interval over test sets.
        """
        return {}

    def files(self) -> dict[str, bytes]:
        """Returns pictures and tables by file name. They are stored with the result, and PNGs go to TensorBoard."""
        return {}

    def pictures(self) -> dict[str, bytes]:
        """Like `files`, for pictures of what those hold anyway. The trials of a sweep skip them, to save the time."""
        return {}


def _consensus(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f":
        return values.mean(axis=0)
    votes = np.stack([(values == own).sum(axis=0) for own in values])
    return np.take_along_axis(values, votes.argmax(axis=0)[None], axis=0)[0]
