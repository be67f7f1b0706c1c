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
from expkit.evaluation.scores import Score, Scored
from expkit.experiments.supervised.wiring import required_parameters
from expkit.losses import Loss
from expkit.losses.keras_losses import OutputLoss, as_expkit_target, output_mask
from expkit.losses.probabilities import Link, final_activation, find_link
from expkit.statistics.head import Head
from expkit.task import Metric

# The results with the sum of `model.losses` for an example's batch, and whether that is known.
ADDED_LOSS, HAS_ADDED_LOSS = "added loss", "has added loss"
_MOST_VALUES = 32  # A wider output is a signal or a picture, and no row of a table.


class Output:
    """One output that has a loss, or metrics alone.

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
        self.loss, self._wanted = OutputLoss(_instance(loss)) if loss else None, metrics
        self._keras_metrics: dict[str, tuple[Callable[[], keras.metrics.Metric], keras_metrics.Form]] = {}
        self._scores: list[Score] = []
        self._link: Link | None = None
        self.head: Head | None = None

    def examine(self, batch: Features, values: tf.Tensor) -> None:
        """Notes the shapes, the mask and the last activation of a traced batch."""
        self._target_spec, self._shape = tf.TensorSpec.from_tensor(batch[self._target]), values.shape
        self._is_masked, self._activation = output_mask(values) is not None, final_activation(values)
        if self.loss:
            self.loss.terms(*self._arguments(batch, values))

    def finish(self) -> None:
        """Finds out what the output means, and makes the metrics. Call it once, after `examine`, outside any graph."""
        self._link = find_link(self.loss, self._target_spec, self._shape, self._activation)
        for wanted in self._wanted:
            metric = self._metric(wanted)
            if isinstance(metric, Score):
                self._scores.append(metric)
            elif isinstance(metric, keras.metrics.Metric):
                if metric.name in self._keras_metrics or metric.name == "loss":
                    raise UsageError(f"task.supervised.metrics: two scores are named {metric.name!r}. Rename one.")
                form = keras_metrics.form_taken(wanted if isinstance(wanted, str) else _instance(wanted), metric)
                self._keras_metrics[metric.name] = (functools.partial(self._metric, wanted), form)
            else:
                raise UsageError(
                    f"task.supervised.metrics takes metrics that compare a target with an output, and {wanted!r} gives "
                    f"a {type(metric).__name__}. An expkit.Metric belongs in Experiment.metrics."
                )

    def make_head(self, class_names: tuple[str, ...], is_served: bool) -> None:
        """Sets `head`, unless the output has several positions. Call it after `finish`."""
        width, target = (self._shape[-1] if self._shape.rank > 1 else 1), self._target_spec.shape[1:].num_elements()
        if self._shape.rank > 2 or not width or self._is_masked or self._target_spec.dtype == tf.string:
            return
        name = "" if is_served else self.name
        if not self._link:
            names = (self.name,) if self._shape.rank == 1 else tuple(f"{self.name}_{at}" for at in range(width))
            if target == width <= _MOST_VALUES:
                self.head = Head("values", names, name, self.prefix, columns=names)
        elif target == width or (target == 1 and self._link.exclusive):
            count = max(width, 2)
            names = class_names if len(class_names) == count else tuple(map(str, range(count)))
            kind: Any = "class" if self._link.exclusive or width == 1 else "labels"
            self.head = Head(kind, names, name, self.prefix, is_served=is_served)

    def _head_results(self, head: Head, target: tf.Tensor, values: tf.Tensor) -> Features:
        values = values if values.shape.rank == 2 else values[:, None]
        truth = tf.reshape(tf.cast(target, tf.float32), [-1, self._target_spec.shape[1:].num_elements()])
        logits = self._link.logits(values) if self._link else values
        if head.kind != "class":
            return head.results(truth, logits)
        if truth.shape[1] > 1:
            classes = tf.where(tf.reduce_max(truth, 1) > 0, tf.argmax(truth, 1, tf.int32), -1)
        else:  # A target between two classes belongs to neither.
            classes = tf.cast(tf.where(tf.equal(truth, tf.round(truth)), truth, -1.0)[:, 0], tf.int32)
        return head.results(classes, tf.pad(logits, [[0, 0], [1, 0]]) if logits.shape[1] == 1 else logits)

    def mean_loss(self, batch: Features, values: tf.Tensor) -> tf.Tensor:
        assert self.loss
        return self.loss.mean(*self._arguments(batch, values))

    def evaluate(self, batch: Features, values: tf.Tensor) -> Features:
        results = {}
        if self.loss:
            terms = self.loss.terms(*self._arguments(batch, values))
            # Without a mask, Keras counts examples, however many positions they have.
            counts = terms.weights if self.loss.spans_batch else tf.ones_like(terms.weights)
            results = {f"{self.name}:loss": terms.values, f"{self.name}:count": counts}
        target, mask, values = batch[self._target], output_mask(values), tf.cast(values, tf.float32)
        for _, form in self._keras_metrics.values():
            # Keras's binary cross-entropy takes no [batch] against [batch, 1] as a metric, though it does as a loss.
            truth = target if form == "output" else as_expkit_target(target, values, ("values",))
            results |= dict(zip(self._keys(form), (truth, self._as(form, values), mask), strict=False))
        for score in self._scores:
            given = self._as("output" if "values" in score.kinds else "logits", values)
            results |= Scored(score, self.prefix).measure(as_expkit_target(target, values, score.kinds), given)
        return results | self._head_results(self.head, target, values) if self.head else results

    def metrics(self) -> list[Metric]:
        own = self._keras_metrics.items()
        return [
            *(keras_metrics.KerasMetric(self.prefix + name, make, self._keys(form)) for name, (make, form) in own),
            *(Scored(score, self.prefix) for score in self._scores),
        ]

    def predictions(self, values: tf.Tensor) -> Features:
        """Returns `probabilities` [batch, classes] with `class_id`, or with `present` for several labels.

        It returns nothing for an output that is no classifier's, or that has a class for each of several positions.
        """
        if not self._link or values.shape.rank > 2:
            return {}
        values = tf.cast(values if values.shape.rank == 2 else values[:, None], tf.float32)
        probabilities = self._link.probabilities(values)
        if values.shape[1] == 1:
            probabilities = tf.concat([1 - probabilities, probabilities], axis=1)
        elif not self._link.exclusive:
            return {"probabilities": probabilities, "present": probabilities > 0.5}
        return {"probabilities": probabilities, "class_id": tf.argmax(probabilities, 1, tf.int32)}

    def _as(self, form: keras_metrics.Form, values: tf.Tensor) -> tf.Tensor:
        if not self._link or form == "output":
            return values
        return self._link.logits(values) if form == "logits" else self._link.probabilities(values)

    def _keys(self, form: keras_metrics.Form) -> tuple[str, ...]:
        """The results that a Keras metric reads."""
        parts = [f"{form}_target", form, *(["mask"] if self._is_masked else [])]
        return tuple(f"{self.name}:{part}" for part in parts)

    def _arguments(self, batch: Features, values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | None]:
        return batch[self._target], values, batch[self._sample_weight] if self._sample_weight else None

    def _metric(self, wanted: Any) -> Any:
        if isinstance(wanted, str):
            return keras_metrics.by_name(wanted, self._target_spec.shape, self._shape)
        if isinstance(made := _instance(wanted), keras.metrics.Metric | Score | Metric) or not callable(made):
            return made
        name = getattr(made, "__name__", None) or made.name.rpartition(".")[2]
        return keras.metrics.MeanMetricWrapper(made, name=name)


class MeanLoss(Metric):
    """Scores `loss`, the weighted sum of the outputs' mean losses, and `<output>/loss` if there are several.

    Args:
        outputs: The outputs that have a loss.
        has_added: Whether the model has `losses` of its own, which `loss` includes. An export does not compute them,
            so its score is named `output_loss`.
    """

    higher_is_better = False

    def __init__(self, outputs: Sequence[Output], has_added: bool) -> None:
        self._outputs, self._has_added = outputs, has_added
        self._pairs = [(f"{output.name}:loss", f"{output.name}:count") for output in outputs]
        self._pairs += [(ADDED_LOSS, HAS_ADDED_LOSS)] if has_added else []
        self._sums = np.zeros((len(self._pairs), 2))
        self.inputs = tuple(key for pair in self._pairs for key in pair)

    def update(self, results: Mapping[str, np.ndarray]) -> None:
        for sums, (loss, count) in zip(self._sums, self._pairs, strict=True):
            counts = results[count].astype(np.float64)
            sums += results[loss] @ counts, counts.sum()

    def result(self) -> dict[str, float]:
        means = [total / (count or 1) for total, count in self._sums]
        of_outputs = list(zip(self._outputs, means, strict=False))
        parts = {f"{output.prefix}loss": mean for output, mean in of_outputs if len(of_outputs) > 1}
        total = sum(output.weight * mean for output, mean in of_outputs)
        if self._has_added and not self._sums[-1, 1]:
            return parts | {"output_loss": total} if self._outputs else {}
        return parts | {"loss": total + means[-1] if self._has_added else total}


def _instance(wanted: Any) -> Any:
    """Calls a reference to a class or a factory. A name, an instance or a function of (y_true, y_pred) is kept."""
    if isinstance(wanted, str | keras.losses.Loss | keras.metrics.Metric | Loss | Score):
        return wanted
    return wanted if len(required_parameters(wanted)) == 2 else wanted()
