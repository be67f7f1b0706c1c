"""The concordance index for right-censored survival data."""

import math
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from expkit.evaluation.scores.score import Score
from expkit.registry import register


@register("metric", "concordance")
class Concordance(Score):
    """Harrell's concordance index: the fraction of comparable pairs in which the earlier event has the higher risk.

    A pair is comparable if one example has its event before the other's event or censoring. Tied risks count as 0.5. At
    equal times, an event counts as earlier than a censoring, and two events are not comparable.
    """

    name = "concordance"
    parts = ("target", "risk")
    kinds = ("survival",)
    higher_is_better = True

    def measure(self, target: tf.Tensor, prediction: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"target": target, "risk": prediction[:, 0]}

    def summarize(self, parts: Mapping[str, np.ndarray]) -> dict[str, float]:
        labelled = (parts["target"] >= 0).all(axis=1)
        (event, time), risk = parts["target"][labelled].T, parts["risk"][labelled]
        pairs, agreeing = 0, 0.0
        for first in np.flatnonzero(event):
            later = risk[(time > time[first]) | ((time == time[first]) & (event == 0))]
            pairs += len(later)
            agreeing += np.count_nonzero(later < risk[first]) + np.count_nonzero(later == risk[first]) / 2
        return {self.name: agreeing / pairs if pairs and np.isfinite(risk).all() else math.nan}
