"""Runs Keras metrics on the host, where padding has been removed and all replicas have been gathered."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from expkit.config.factory import Factory
from expkit.errors import UsageError, suggest
from expkit.runtime import internals
from expkit.task import Metric

# The form in which a metric receives a classifier's output. 'output' is as the model returns it.
Form = Literal["output", "probabilities", "logits"]

# Keras's metric classes and functions that threshold their input or take its logarithm.
_TAKES_PROBABILITIES = re.compile(
    r"auc|precision|recall|positives|negatives|specificity|f1score|fbeta|binary|crossentropy|kl_?d", re.IGNORECASE
)


def by_name(name: str, target: tf.TensorShape, output: tf.TensorShape) -> keras.metrics.Metric:
    """Returns the metric that `model.compile` makes of `name`, for a target and an output of these shapes."""
    if name in ("accuracy", "acc"):
        if output.rank == 1 or output[-1] == 1:
            return keras.metrics.BinaryAccuracy(name)
        is_sparse = target.rank < output.rank or target[-1] == 1
        return (keras.metrics.SparseCategoricalAccuracy if is_sparse else keras.metrics.CategoricalAccuracy)(name)
    try:
        found = keras.metrics.get(name)
    except (ValueError, TypeError):
        raise UsageError(f"Keras has no metric {name!r}.{suggest(name, dir(keras.metrics))}") from None
    if not isinstance(found, keras.metrics.Metric):
        return keras.metrics.MeanMetricWrapper(found, name=name)
    found.name = name.lower()
    return found


def form_taken(given: Any, metric: keras.metrics.Metric) -> Form:
    """Returns what `metric` needs of a classifier. `given` is the name, function or instance that it was made from.

    A user's own metric gets the model's output, as in `model.fit`, since it may apply a softmax itself.
    """
    if isinstance(given, str):
        given = metric if given in ("accuracy", "acc") else keras.metrics.get(given)
    if isinstance(given, Factory):
        maker, settings = given.component.target, {name: own.value for name, own in given.arguments.items()}
    elif isinstance(given, functools.partial):
        maker, settings = given.func, given.keywords
    elif isinstance(given, keras.metrics.Metric | keras.losses.Loss):
        maker, settings = type(given), None
    else:
        maker, settings = given, {}
    if not (maker.__module__.startswith("keras.") and _TAKES_PROBABILITIES.search(getattr(maker, "__name__", ""))):
        return "output"
    if settings is None:
        settings = given.get_config()
    # Keras's documentation advises a threshold of 0 for logits.
    is_zero = any(np.array_equal(np.ravel(settings.get(name, ())), [0]) for name in ("threshold", "thresholds"))
    return "logits" if settings.get("from_logits") or is_zero else "probabilities"


class KerasMetric(Metric):
    """One pass of a Keras metric. A result with several values gives the scores `<name>/<index>`.

    Args:
        make: Returns the Keras metric. It is first called outside any graph, since it creates variables.
        inputs: The keys of the target and the output, and of the output's mask if it has one.
    """

    def __init__(self, name: str, make: Callable[[], keras.metrics.Metric], inputs: tuple[str, ...]) -> None:
        self._name, self._make, self.inputs = name, make, inputs
        self._metric: Any = None
        self._is_finite = True

    def update(self, results: Mapping[str, np.ndarray]) -> None:
        target, output, *mask = (results[key] for key in self.inputs)
        self._is_finite &= bool(np.isfinite(output).all())
        with tf.device("CPU:0"):
            if self._metric is None:
                self._metric = self._make()
                self._metric.reset_state()
                self.higher_is_better = internals.metric_rises(self._metric)
            weights = {"sample_weight": tf.constant(mask[0], tf.float32)} if mask else {}
            self._metric.update_state(tf.constant(target), tf.constant(np.nan_to_num(output)), **weights)

    def result(self) -> dict[str, float]:
        found = self._metric.result()
        if not isinstance(found, Mapping) and np.size(found) > 1:
            found = dict(enumerate(np.ravel(found)))
        named = (
            {f"{self._name}/{key}": found[key] for key in found} if isinstance(found, Mapping) else {self._name: found}
        )
        # Otherwise a model that has diverged would be scored as if it had chosen class 0.
        return {name: np.asarray(value).item() if self._is_finite else math.nan for name, value in named.items()}
