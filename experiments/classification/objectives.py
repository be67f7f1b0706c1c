"""What the final dense layer's outputs mean: one class, any number of labels, or values."""

import abc
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from expkit.data.source import DataInfo, Features
from expkit.errors import UsageError
from expkit.evaluation.metrics import Errors
from expkit.experiments.classification.report import ClassReport, LabelReport
from expkit.losses.standard import sparse_cross_entropy
from expkit.prediction import serving
from expkit.statistics.head import Head
from expkit.task import Metric
from expkit.vision.classifier import accuracies, accuracy, class_head, predictions


class Objective(abc.ABC):
    """All methods take the layer's outputs [batch, names] as `logits`, and the feature `label`."""

    def __init__(self, head: Head, smoothing: float) -> None:
        self.head, self.names, self._smoothing = head, head.names, smoothing

    @abc.abstractmethod
    def losses(
        self, logits: tf.Tensor, label: tf.Tensor, weights: Sequence[float] | None
    ) -> tuple[tf.Tensor, Features]:
        """Returns each example's training loss, given a weight for each name or None, and scalar logs."""

    @abc.abstractmethod
    def evaluate(self, logits: tf.Tensor, label: tf.Tensor) -> Features: ...

    @abc.abstractmethod
    def metric(self) -> Metric: ...

    def outputs(self, logits: tf.Tensor) -> Features:
        """Returns the export's outputs."""
        return {"logits": logits} | serving.outputs(self.head, logits)

    def logits(self, outputs: Features) -> tf.Tensor:
        """Undoes `outputs`."""
        return outputs["logits"]


class OneClass(Objective):
    def losses(
        self, logits: tf.Tensor, label: tf.Tensor, weights: Sequence[float] | None
    ) -> tuple[tf.Tensor, Features]:
        targets = tf.one_hot(label, len(self.names)) * (1 - self._smoothing) + self._smoothing / len(self.names)
        losses = tf.nn.softmax_cross_entropy_with_logits(targets, logits)
        if weights:
            # The sum is not divided by the batch's total weight, which would depend on how replicas split the batch.
            losses *= tf.gather(tf.constant(weights, tf.float32), label)
        return losses, {"accuracy": accuracy(logits, label)}

    def evaluate(self, logits: tf.Tensor, label: tf.Tensor) -> Features:
        diverged = tf.reduce_any(tf.math.is_nan(logits), axis=1)
        return (
            accuracies(logits, label)
            | self.head.results(label, logits)
            | {
                "loss": sparse_cross_entropy(label, logits),
                "label": label,
                "class_id": tf.where(diverged, -1, predictions(logits)["class_id"]),
            }
        )

    def metric(self) -> Metric:
        return ClassReport(self.names)


class SeveralLabels(Objective):
    """Binary cross-entropy for each label. A weight multiplies the loss where its label is present."""

    def losses(
        self, logits: tf.Tensor, label: tf.Tensor, weights: Sequence[float] | None
    ) -> tuple[tf.Tensor, Features]:
        # As for classes, the smoothing is spread over all names. Half of it for each would swamp the rare ones.
        targets = label * (1 - self._smoothing) + self._smoothing / max(2, len(self.names))
        losses = tf.nn.sigmoid_cross_entropy_with_logits(targets, logits)
        if weights:
            losses *= 1 + label * (tf.constant(weights, tf.float32) - 1)
        matches = tf.reduce_all(tf.equal(logits > 0, label > 0), axis=1)
        return tf.reduce_mean(losses, axis=1), {"exact_match": tf.reduce_mean(tf.cast(matches, tf.float32))}

    def evaluate(self, logits: tf.Tensor, label: tf.Tensor) -> Features:
        loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(label, logits), axis=1)
        return {"loss": loss, "label": label, "logits": logits} | self.head.results(label, logits)

    def metric(self) -> Metric:
        return LabelReport(self.names)


class Values(Objective):
    """The squared error of values that are standardised with the training split's statistics."""

    def __init__(self, data: DataInfo, smoothing: float) -> None:
        super().__init__(Head("values", data.class_names), smoothing)
        columns = data.facts["target"]["columns"]
        self._mean, self._deviation = (np.array([c[key] for c in columns], np.float32) for key in ("mean", "deviation"))

    def losses(
        self, logits: tf.Tensor, label: tf.Tensor, weights: Sequence[float] | None
    ) -> tuple[tf.Tensor, Features]:
        squares = tf.square(logits - (label - self._mean) / self._deviation)
        return tf.reduce_mean(squares * tf.constant(weights or 1.0, tf.float32), axis=1), {}

    def evaluate(self, logits: tf.Tensor, label: tf.Tensor) -> Features:
        loss, _ = self.losses(logits, label, None)
        values = self.outputs(logits)["values"]
        return {"loss": loss, "target": label, "prediction": values} | self.head.results(label, values)

    def metric(self) -> Metric:
        return Errors(self.names)

    def outputs(self, logits: tf.Tensor) -> Features:
        return {"values": logits * self._deviation + self._mean}

    def logits(self, outputs: Features) -> tf.Tensor:
        return (outputs["values"] - self._mean) / self._deviation


def for_data(data: DataInfo, smoothing: float) -> Objective:
    if "target" in data.facts:
        is_values = data.facts["target"]["kind"] == "values"
        return Values(data, smoothing) if is_values else SeveralLabels(Head("labels", data.class_names), smoothing)
    names = data.class_names if "label" in data.features else ()
    if len(names) < 2:
        raise UsageError(
            "task.classification needs labels of at least two classes, and Experiment.train_data has "
            + (f"only {names[0]!r}." if names else "no labels.")
        )
    return OneClass(class_head(names), smoothing)
