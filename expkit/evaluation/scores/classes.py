"""Scores for classes and masks, over the labelled examples and positions of a whole set."""

import math
from collections.abc import Mapping

import numpy as np
import tensorflow as tf
from scipy import special

from expkit.evaluation.scores.score import Score
from expkit.registry import register
from expkit.statistics import estimates


def class_counts(target: tf.Tensor, prediction: tf.Tensor, rounded: bool = False) -> tf.Tensor:
    """Returns int32 [batch, 3, classes]: the numbers of true positives, actual positives and predicted positives.

    Only labelled positions are counted. The predicted class is the arg-max of the logits. With `rounded`, a class is
    predicted only where its probability is above 0.5.
    """
    truth = target > 0
    if rounded:
        found = tf.nn.softmax(prediction) > 0.5
    else:
        found = tf.argmax(prediction, axis=-1)[..., None] == tf.range(target.shape[-1], dtype=tf.int64)
    found &= tf.reduce_any(truth, axis=-1, keepdims=True)
    space = list(range(1, target.shape.rank - 1))
    return tf.stack([tf.reduce_sum(tf.cast(hits, tf.int32), space) for hits in (truth & found, truth, found)], 1)


def dice_of(counts: np.ndarray) -> np.ndarray:
    """Returns Dice coefficients [..., classes] from `class_counts` [..., 3, classes].

    A class that is absent from both the target and the prediction scores 1.
    """
    hits, true, found = np.moveaxis(counts, -2, 0)
    return np.where(true + found > 0, 2 * hits / np.maximum(true + found, 1), 1.0)


def ratio(part: np.ndarray | float, whole: np.ndarray | float) -> np.ndarray:
    """Divides, giving NaN for 0 / 0."""
    with np.errstate(invalid="ignore"):
        return np.true_divide(part, whole)


class _Counting(Score):
    parts = ("counts", "broken")
    kinds: tuple[str, ...] = ("class", "mask")
    higher_is_better = True
    _rounded = False

    def measure(self, target: tf.Tensor, prediction: tf.Tensor) -> dict[str, tf.Tensor]:
        finite = tf.reduce_all(tf.math.is_finite(prediction), list(range(1, prediction.shape.rank)))
        return {"counts": class_counts(target, prediction, self._rounded), "broken": tf.cast(~finite, tf.int32)}

    def summarize(self, parts: Mapping[str, np.ndarray]) -> dict[str, float]:
        figures = self._figures(parts["counts"])
        # Otherwise a model that has diverged would be scored as if it had chosen class 0.
        return dict.fromkeys(figures, math.nan) if parts["broken"].any() else figures

    def _figures(self, counts: np.ndarray) -> dict[str, float]:
        raise NotImplementedError


@register("metric", "accuracy")
class Accuracy(_Counting):
    """The fraction of labelled examples, or of labelled mask positions, whose most probable class is correct."""

    name = "accuracy"

    def _figures(self, counts: np.ndarray) -> dict[str, float]:
        return {self.name: float(ratio(counts[:, 0].sum(), counts[:, 1].sum()))}


@register("metric", "sensitivity")
class Sensitivity(_Counting):
    """The true positive rate (recall) of class 1. With more than two classes, the one-vs-rest mean over classes."""

    name = "sensitivity"

    def _figures(self, counts: np.ndarray) -> dict[str, float]:
        hits, true, _ = counts.sum(axis=0)
        return _by_class(self.name, ratio(hits, true))


@register("metric", "specificity")
class Specificity(_Counting):
    """The true negative rate, with class 1 as positive. With more classes, the one-vs-rest mean over classes."""

    name = "specificity"

    def _figures(self, counts: np.ndarray) -> dict[str, float]:
        hits, true, found = counts.sum(axis=0)
        others = true.sum() - true
        return _by_class(self.name, ratio(others - (found - hits), others))


@register("metric", "dice")
class Dice(_Counting):
    """The Dice coefficient of each labelled mask, averaged over masks and classes.

    A class that is absent from both the target and the prediction scores 1. `dice/pooled` treats the whole set as one
    mask, which gives small and empty masks less weight.

    Args:
        background: Whether to include class 0.
        rounded: Whether to predict a class only where its probability is above 0.5, instead of taking the most probable
            class. With two classes, this makes no difference.
    """

    name = "dice"
    kinds = ("mask",)
    is_per_example = True

    def __init__(self, background: bool = False, rounded: bool = False) -> None:
        self._first, self._rounded = 0 if background else 1, rounded

    def _figures(self, counts: np.ndarray) -> dict[str, float]:
        counts = counts[counts[:, 1].any(axis=-1)]
        each = ratio(dice_of(counts).sum(axis=0), len(counts))[self._first :]
        pooled = dice_of(counts.sum(axis=0))[self._first :].mean() if len(counts) else math.nan
        details = {f"{self.name}/{index}": value for index, value in enumerate(each, self._first) if len(each) > 1}
        return {self.name: each.mean(), f"{self.name}/pooled": pooled, **details}


@register("metric", "auc")
class Auc(Score):
    """The exact area under the ROC curve of class 1. With more than two classes, the one-vs-rest mean over classes."""

    name = "auc"
    parts = ("target", "logits")
    kinds = ("class",)
    higher_is_better = True

    def measure(self, target: tf.Tensor, prediction: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"target": target, "logits": prediction}

    def summarize(self, parts: Mapping[str, np.ndarray]) -> dict[str, float]:
        labelled = (parts["target"] > 0).any(axis=1)
        columns = zip(
            parts["target"][labelled].T > 0, special.softmax(parts["logits"][labelled], axis=1).T, strict=True
        )
        return _by_class(self.name, np.array([estimates.auc(truth, scores).value for truth, scores in columns]))


def _by_class(name: str, values: np.ndarray) -> dict[str, float]:
    if len(values) == 2:
        return {name: values[1]}
    return {name: values.mean()} | {f"{name}/{index}": value for index, value in enumerate(values)}
