"""What a task may do besides training and serving. It takes part by defining the method, and need not inherit."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import keras
import numpy as np
import tensorflow as tf

from expkit.data.pipeline import Batching
from expkit.data.source import Features, Source
from expkit.statistics.head import Head
from expkit.task import Step, Task

Serve = Callable[..., dict[str, np.ndarray]]

FROZEN_FEATURES = "frozen_features"


@runtime_checkable
class TakesStatistics(Protocol):
    """A task whose loss depends on the training data as a whole."""

    def take_statistics(self, training: Source) -> None:
        """Computes what only the loss needs to know of the data, such as class weights. Runs before a step is traced.

        `training` has exactly the examples that the run trains on: no held-out fold, and only those of a subset. It
        runs again after a resume, and never for evaluation or export, which need no training data.
        """


@runtime_checkable
class HasRateMultipliers(Protocol):
    """A task that trains some layers at a share of the learning rate."""

    def rate_multipliers(self, model: keras.Model) -> Sequence[tuple[keras.Layer, float]]:
        """Returns layers or submodels with the `rate_multiplier` that they have unless a variable group gives one."""


@runtime_checkable
class HasFrozenPart(Protocol):
    """A task that computes the same features for an example in every step."""

    def frozen_part(self, model: keras.Model) -> Callable[[Features, bool], tf.Tensor] | None:
        """Returns a function of a batch and `training` that no update changes, such as a frozen encoder, or None.

        Its result [batch, ...] is then computed once for each example, and kept in the disk cache. `loss`, `evaluate`
        and `embed` must accept batches that hold only `label` and, as `frozen_features`, that result. They still get
        whole batches if the function draws random numbers or depends on `training`. The examples that it gets
        are prepared as for evaluation.
        """


@runtime_checkable
class ChoosesBatching(Protocol):
    """A task that can take batches of varying shape."""

    def batching(self, source: Source) -> Batching:
        """Returns how to batch the examples of `source`, for training or for evaluation. Runs after `build`."""


@runtime_checkable
class EvaluatesWhole(Protocol):
    """A task whose examples are too large for a batch."""

    def evaluate_whole(self, example: Mapping[str, Any], serve: Serve, batch_size: int) -> Mapping[str, Any]:
        """Takes the place of `evaluate` for examples that fit no batch, such as scans that are predicted in windows.

        Runs in Python, on one example as NumPy values that `prepare` has not seen, and returns its results without a
        batch axis. `serve(**inputs)` computes `Task.serve` for arrays, spread over the replicas; give it at most
        `batch_size` rows. Every worker runs this hook, and must make the same calls.
        """


@runtime_checkable
class EvaluatesServed(Protocol):
    """A task that can score an ONNX or LiteRT export."""

    def evaluate_served(self, outputs: Features, batch: Features) -> Features:
        """Returns what `evaluate` does, from the `outputs` of `serve` for the batch. It scores a converted export."""


@runtime_checkable
class HasHeads(Protocol):
    """A task whose predictions are classes, labels or a few values."""

    def output_heads(self) -> Sequence[Head]:
        """Describes what each output means. Runs after `build`. `evaluate` must include each head's `results`."""


@runtime_checkable
class Summarizes(Protocol):
    """A task with scores that span several evaluation sets."""

    def summarize(self, scores: Mapping[str, float]) -> tuple[dict[str, float], dict[str, bytes]]:
        """Returns more scores, and files by name, computed from the scores of all sets, such as their mean."""


@runtime_checkable
class Previews(Protocol):
    """A task that shows what its network is trained on."""

    def preview(self, batch: Features, step: Step) -> Features:
        """Returns images for TensorBoard by name, each [batch, height, width, 1 or 3] in [0, 1]."""


@runtime_checkable
class Adapts(Protocol):
    """A task whose `serve` adapts the weights to each input."""

    def without_adaptation(self) -> Task:
        """Returns a task for the same model whose `serve` takes no gradient step, which may be this task itself.

        ONNX, LiteRT and a frozen teacher cannot hold that step, so they use the result and say so. A converted export
        also reports its own `evaluate_served`.
        """


@runtime_checkable
class ExtendsExport(Protocol):
    """A task whose SavedModel offers more than `serve`."""

    def extend_export(self, module: tf.Module, model: keras.Model) -> None:
        """Adds attributes to the object that `tf.saved_model.load` returns, such as a `__call__`."""


def heads_of(task: Task) -> Sequence[Head]:
    return task.output_heads() if isinstance(task, HasHeads) else ()


def unadapted(task: Task) -> Task:
    """Returns the task whose `serve` takes no gradient step. For most tasks that is `task` itself."""
    return task.without_adaptation() if isinstance(task, Adapts) else task
