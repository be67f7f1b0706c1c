"""A classifier's outputs in a graph, as `statistics.head.Head` computes them for arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from expkit.data.source import Features
from expkit.errors import UsageError
from expkit.statistics.head import Head

_TINY = 1e-37


def outputs(head: Head, logits: tf.Tensor) -> Features:
    """Returns `probabilities` with `class_id`, or with `present` for labels, from `logits` [batch, names]."""
    if head.kind == "labels":
        return {head.named("probabilities"): tf.sigmoid(logits), head.decision_output: logits > 0}
    classes = _coded(head, tf.argmax(logits, -1, tf.int32))
    return {head.named("probabilities"): tf.nn.softmax(logits), head.decision_output: classes}


def logits_of(head: Head, probabilities: tf.Tensor) -> tf.Tensor:
    logits = tf.math.log(tf.maximum(probabilities, _TINY))
    return logits - tf.math.log(tf.maximum(1 - probabilities, _TINY)) if head.kind == "labels" else logits


def fitted(served: Features, heads: Sequence[Head], decisions: Mapping[str, Any]) -> Features:
    """Applies the heads' decisions, whose numbers may be variables, to what `Task.serve` has returned."""
    for head in (head for head in heads if head.name in decisions):
        name, (temperature, thresholds, positive) = head.named("probabilities"), decisions[head.name]
        if name not in served or served[name].shape[1:] != [len(head.names)]:
            raise UsageError(f"A threshold or temperature needs the output {name!r}, with a column for each class.")
        logits = served.get(head.named("logits"))  # Probabilities that are rounded to 1 hide how sure the model was.
        if logits is None or logits.shape[1:] != served[name].shape[1:]:
            logits = logits_of(head, served[name])
        served = served | outputs(head, logits / temperature)
        if (limits := tf.convert_to_tensor(thresholds, tf.float32)).shape[0]:
            if head.kind == "labels":
                decided = served[name] >= limits
            else:
                decided = _coded(head, tf.where(served[name][:, positive] >= limits[0], positive, 1 - positive))
            served = served | {head.decision_output: decided}
    return served


def _coded(head: Head, classes: tf.Tensor) -> tf.Tensor:
    return tf.gather(head.codes, classes) if head.codes else classes
