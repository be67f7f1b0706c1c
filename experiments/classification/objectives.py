"""What the final dense layer's outputs mean: one class, any number of labels, or values."""

import abc
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from expkit.data.source import DataInfo, Features
from expkit.errors import UsageError
from expkit.evaluation.metrics import Errors
from expkit.experiments.classification.report import ClassReport, LabelReport
from expkit.losses.standard import sparse_cross_entropy
from expkit.task import Metric
from expkit.vision.classifier import accuracies, accuracy, predictions


class Objective(abc.ABC):
    """All methods take the layer's outputs [batch, names] as `logits`, and the feature `label`."""

    def __init__(self, data: DataInfo, smoothing: float) -> None:
        self.names, self._smoothing = data.class_names, smoothing

    @abc.abstractmethod
    def losses(
        self, logits: tf.Tensor, label: tf.Tensor, weights: Sequence[float] | None
    ) -> tuple[tf.Tensor, Features]:
        """Returns each example's training loss, given a weight for each name or None, and scalar logs."""

    @abc.abstractmethod
    def evaluate(self, logits: tf.Tensor, label: tf.Tensor) -> Features: ...

    @abc.abstractmethod
    def metric(self) -> Metric: ...

    @abc.abstractmethod
    def outputs(self, logits: tf.Tensor) -> Features:
        """Returns the export's outputs."""

    def logits(self, outputs: Features) -> tf.Tensor:
        """Undoes `outputs`."""
        return outputs["logits"]

    @abc.abstractmethod
    def ensemble(self, mean: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns an ensemble's outputs, from the means of its members'."""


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
        return accuracies(logits, label) | {
            "loss": sparse_cross_entropy(label, logits),
            "label": label,
            "class_id": tf.where(diverged, -1, predictions(logits)["class_id"]),
        }

    def metric(self) -> Metric:
        return ClassReport(self.names)

    def outputs(self, logits: tf.Tensor) -> Features:
        return predictions(logits)

    def ensemble(self, mean: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"probabilities": mean["probabilities"], "class_id": mean["probabilities"].argmax(1).astype(np.int32)}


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
        return {"loss": loss, "label": label, "logits": logits}

    def metric(self) -> Metric:
        return LabelReport(self.names)

    def outputs(self, logits: tf.Tensor) -> Features:
        return {"logits": logits, "probabilities": tf.sigmoid(logits), "present": logits > 0}

    def ensemble(self, mean: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"probabilities": mean["probabilities"], "present": mean["probabilities"] > 0.5}


class Values(Objective):
    """The squared error of values that are standardised with the training split's statistics."""

    def __init__(self, data: DataInfo, smoothing: float) -> None:
        super().__init__(data, smoothing)
        columns = data.facts["target"]["columns"]
        self._mean, self._deviation = (np.array([c[key] for c in columns], np.float32) for key in ("mean", "deviation"))

    def losses(
        self, logits: tf.Tensor, label: tf.Tensor, weights: Sequence[float] | None
    ) -> tuple[tf.Tensor, Features]:
        squares = tf.square(logits - (label - self._mean) / self._deviation)
        return tf.reduce_mean(squares * tf.constant(weights or 1.0, tf.float32), axis=1), {}

    def evaluate(self, logits: tf.Tensor, label: tf.Tensor) -> Features:
        loss, _ = self.losses(logits, label, None)
        return {"loss": loss, "target": label, "prediction": self.outputs(logits)["values"]}

    def metric(self) -> Metric:
        return Errors(self.names)

    def outputs(self, logits: tf.Tensor) -> Features:
        return {"values": logits * self._deviation + self._mean}

    def logits(self, outputs: Features) -> tf.Tensor:
        return (outputs["values"] - self._mean) / self._deviation

    def ensemble(self, mean: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"values": mean["values"]}


def for_data(data: DataInfo, smoothing: float) -> Objective:
    if "target" in data.facts:
        return (Values if data.facts["target"]["kind"] == "values" else SeveralLabels)(data, smoothing)
    names = data.class_names if "label" in data.features else ()
    if len(names) < 2:
        raise UsageError(
            "task.classification needs labels of at least two classes, and Experiment.train_data has "
            + (f"only {names[0]!r}." if names else "no labels.")
        )
    return OneClass(data, smoothing)
