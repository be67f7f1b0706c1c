"""The target, loss and metrics of one output of a model."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from expkit.data.source import Features
from expkit.errors import UsageError
from expkit.evaluation import keras_metrics
from expkit.evaluation.metrics import Metric
from expkit.evaluation.scores import Score, Scored
from expkit.experiments.supervised.wiring import required_parameters
from expkit.losses import CrossEntropy, Loss
from expkit.losses.keras_losses import OutputLoss, as_expkit_target, output_mask


class Output:
    """One output that has a loss.

    Args:
        prefix: Precedes the names of its logs and scores.
        target: The feature that it predicts.
        sample_weight: The feature that weights its loss, or None.
    """

    def __init__(
        self,
        name: str,
        prefix: str,
        target: str,
        sample_weight: str | None,
        loss: Any,
        weight: float,
        metrics: Sequence[Any],
    ) -> None:
        self.name, self.prefix, self.weight = name, prefix, weight
        self._target, self._sample_weight = target, sample_weight
        self.loss, self._wanted = OutputLoss(_instance(loss)), metrics
        self._keras_metrics: dict[str, Callable[[], keras.metrics.Metric]] = {}
        self._scores: list[Score] = []
        self._keys: tuple[str, ...] = (f"{name}:target", f"{name}:output")
        self._shapes = (tf.TensorShape(None), tf.TensorShape(None))

    def examine(self, batch: Features, values: tf.Tensor) -> None:
        """Notes the shapes and masks of a traced batch."""
        self._shapes = (batch[self._target].shape, values.shape)
        self._keys += (f"{self.name}:mask",) if output_mask(values) is not None else ()
        self.loss.terms(*self._arguments(batch, values))

    def choose_metrics(self) -> None:
        """Call it once, after `examine` and outside any graph."""
        for wanted in self._wanted:
            metric = self._metric(wanted)
            if isinstance(metric, Score):
                self._scores.append(metric)
            elif isinstance(metric, keras.metrics.Metric):
                if metric.name in self._keras_metrics or metric.name == "loss":
                    raise UsageError(f"task.supervised.metrics: two scores are named {metric.name!r}. Rename one.")
                self._keras_metrics[metric.name] = functools.partial(self._metric, wanted)
            else:
                raise UsageError(
                    f"task.supervised.metrics takes metrics that compare a target with an output, and {wanted!r} gives "
                    f"a {type(metric).__name__}. An expkit.Metric belongs in Experiment.metrics."
                )

    def mean_loss(self, batch: Features, values: tf.Tensor) -> tf.Tensor:
        return self.loss.mean(*self._arguments(batch, values))

    def evaluate(self, batch: Features, values: tf.Tensor) -> Features:
        terms = self.loss.terms(*self._arguments(batch, values))
        results = {f"{self.name}:loss": terms.values, f"{self.name}:count": terms.weights}
        target, mask, values = batch[self._target], output_mask(values), tf.cast(values, tf.float32)
        if self._keras_metrics:
            results |= dict(zip(self._keys, (target, values, mask), strict=False))
        for score in self._scores:
            results |= Scored(score, self.prefix).measure(as_expkit_target(target, values, score.kinds), values)
        return results

    def metrics(self) -> list[Metric]:
        own = self._keras_metrics.items()
        return [
            *(keras_metrics.KerasMetric(self.prefix + name, make, self._keys) for name, make in own),
            *(Scored(score, self.prefix) for score in self._scores),
        ]

    def probabilities(self, values: tf.Tensor) -> tf.Tensor | None:
        """Returns [batch, classes] if the loss is a cross-entropy over one class per example, and otherwise None."""
        loss = self.loss.loss
        title = getattr(loss, "__name__", type(loss).__name__).lower()
        if "crossentropy" not in title or values.shape.rank != 2 or ("binary" in title and values.shape[1] > 1):
            return None
        if values.shape[1] == 1:
            positive = tf.sigmoid(values) if self._from_logits else values
            return tf.concat([1 - positive, positive], axis=1)
        return tf.nn.softmax(values) if self._from_logits else values

    @property
    def _from_logits(self) -> bool:
        return isinstance(self.loss.loss, CrossEntropy) or bool(getattr(self.loss.loss, "from_logits", False))

    def _arguments(self, batch: Features, values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | None]:
        return batch[self._target], values, batch[self._sample_weight] if self._sample_weight else None

    def _metric(self, wanted: Any) -> Any:
        if isinstance(wanted, str):
            return keras_metrics.by_name(wanted, *self._shapes, self._from_logits)
        if isinstance(made := _instance(wanted), keras.metrics.Metric | Score | Metric) or not callable(made):
            return made
        name = getattr(made, "__name__", None) or made.name.rpartition(".")[2]
        return keras.metrics.MeanMetricWrapper(made, name=name)


class MeanLoss(Metric):
    """Scores `loss`, the weighted sum of the outputs' mean losses, and `<output>/loss` if there are several."""

    higher_is_better = False

    def __init__(self, outputs: Sequence[Output]) -> None:
        self._outputs, self._sums = outputs, np.zeros((len(outputs), 2))
        self.inputs = tuple(f"{output.name}:{part}" for output in outputs for part in ("loss", "count"))

    def update(self, results: Mapping[str, np.ndarray]) -> None:
        for sums, output in zip(self._sums, self._outputs, strict=True):
            counts = results[f"{output.name}:count"].astype(np.float64)
            sums += results[f"{output.name}:loss"] @ counts, counts.sum()

    def result(self) -> dict[str, float]:
        means = {own: total / (count or 1) for own, (total, count) in zip(self._outputs, self._sums, strict=True)}
        parts = {f"{output.prefix}loss": mean for output, mean in means.items()}
        return parts | {"loss": sum(output.weight * mean for output, mean in means.items())}


def _instance(wanted: Any) -> Any:
    """Calls a reference to a class or a factory. A name, an instance or a function of (y_true, y_pred) is kept."""
    if isinstance(wanted, str | keras.losses.Loss | keras.metrics.Metric | Loss | Score):
        return wanted
    return wanted if len(required_parameters(wanted)) == 2 else wanted()
