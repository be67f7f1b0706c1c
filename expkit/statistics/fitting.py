"""Fits a classifier's temperature and decision thresholds, and keeps them among a result's scores."""

import ast
import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from expkit.errors import UsageError, suggest
from expkit.statistics.head import Decision, Head
from expkit.statistics.predicted import Predicted

SETTINGS = ("Experiment.calibrate", "Experiment.threshold_for", "Experiment.positive_class")
_TEMPERATURE, _THRESHOLD = "fitted_temperature", "fitted_threshold"
_PLAINLY_POSITIVE = re.compile(r"1(\.0)?|true|yes|y|pos(itive)?", re.IGNORECASE)
# Validation data without a mistake would drive the temperature to 0.
_COLDEST, _HOTTEST = 0.05, 20.0


@dataclasses.dataclass(frozen=True)
class Fitting:
    """The values of `SETTINGS`. An instance is true if a temperature or a threshold is to be fitted."""

    calibrate: bool = False
    threshold_for: str | Mapping[str, float] | None = None
    positive_class: str | None = None

    @classmethod
    def of_settings(cls, settings: Mapping[str, Any]) -> "Fitting":
        """Reads the settings of a stored evaluation."""
        return cls(
            **{key.partition(".")[2]: ast.literal_eval(settings[key]["value"]) for key in SETTINGS if key in settings}
        )

    def __bool__(self) -> bool:
        return self.calibrate or self.threshold_for is not None

    def check(self, heads: Sequence[Head]) -> None:
        """Raises `UsageError` for a setting that is malformed, or that has no effect on these heads."""
        wanted, binary = self.threshold_for, [head for head in heads if head.is_binary]
        if isinstance(wanted, Mapping) and not (list(wanted) == ["sensitivity"] and 0 < wanted["sensitivity"] <= 1):
            raise UsageError("Experiment.threshold_for must be 'f1', or a share such as {'sensitivity': 0.9}.")
        if self and not any(map(self.applies_to, heads)):
            raise UsageError(
                "Experiment.calibrate needs a classifier whose export gives probabilities."
                if self.calibrate
                else "Experiment.threshold_for needs a classifier of two classes or of labels, whose export gives "
                "probabilities."
            )
        if wanted is not None and not any(map(self._has_threshold, heads)):
            raise UsageError("Experiment.threshold_for needs two classes, or labels, and this model has more classes.")
        names = [name for head in binary for name in head.names]
        if self.positive_class is not None and self.positive_class not in names:
            known = f"The classes are {', '.join(map(repr, names))}." if names else "It needs exactly two classes."
            hint = suggest(self.positive_class, names)
            raise UsageError(f"Experiment.positive_class: there is no class {self.positive_class!r}.{hint} {known}")
        for head in filter(self._has_threshold, binary):
            if self.positive_class not in head.names and not _PLAINLY_POSITIVE.fullmatch(head.names[1]):
                raise UsageError(
                    "Experiment.threshold_for must know which class is the one to find. Set Experiment.positive_class "
                    f"to {head.names[0]!r} or {head.names[1]!r}."
                )

    def applies_to(self, head: Head) -> bool:
        return (self.calibrate and head.kind != "values" and head.is_served) or self._has_threshold(head)

    def _has_threshold(self, head: Head) -> bool:
        return self.threshold_for is not None and head.is_served and (head.is_binary or head.kind == "labels")

    def unfitted(self, head: Head) -> Decision:
        return Decision(positive=0 if head.is_binary and head.names[0] == self.positive_class else 1)

    def fit(self, head: Head, truth: np.ndarray, logits: np.ndarray) -> Decision:
        """Fits the temperature and then the thresholds to the `Head.results` of the whole validation set."""
        decision = self.unfitted(head)
        if self.calibrate and np.isfinite(logits).all():
            decision = decision._replace(temperature=temperature(head, truth, logits))
        if not self._has_threshold(head):
            return decision
        true, outputs = truth.reshape(len(truth), -1).T, head.probabilities(logits, decision).T
        predicted = Predicted(head, true.__getitem__, outputs.__getitem__)
        share = self.threshold_for["sensitivity"] if isinstance(self.threshold_for, Mapping) else None
        thresholds = []
        for place in [decision.positive] if head.is_binary else range(len(head.names)):
            _, is_positive, chances = predicted.against_rest(place)
            if not is_positive.any():
                raise UsageError(f"Experiment.threshold_for: the validation data has no {head.names[place]!r}.")
            thresholds.append(threshold(is_positive, chances, share))
        return decision._replace(thresholds=tuple(thresholds))

    def as_scores(self, head: Head, decision: Decision) -> dict[str, float]:
        scores = {head.prefix + _TEMPERATURE: decision.temperature} if self.calibrate else {}
        return scores | dict(zip(self._threshold_names(head), decision.thresholds, strict=True))

    def among_scores(self, heads: Sequence[Head], scores: Mapping[str, float]) -> dict[str, Decision] | None:
        """Undoes `as_scores` for a whole result, by the heads' names. Returns None if the result lacks one."""
        known = {name.partition("/")[2]: math.nan if value is None else value for name, value in scores.items()}
        try:
            return {
                head.name: self.unfitted(head)._replace(
                    temperature=known[head.prefix + _TEMPERATURE] if self.calibrate else 1.0,
                    thresholds=tuple(known[name] for name in self._threshold_names(head)),
                )
                for head in filter(self.applies_to, heads)
            }
        except KeyError:
            return None

    def _threshold_names(self, head: Head) -> list[str]:
        parts = [""] if head.is_binary else [f"/{name}" for name in head.names]
        return [head.prefix + _THRESHOLD + part for part in parts if self._has_threshold(head)]


def mean_decision(members: Sequence[Decision]) -> Decision:
    """Returns the decision for an ensemble's mean probabilities. Each member has applied its own temperature."""
    return Decision(1.0, tuple(np.mean([own.thresholds for own in members], axis=0).tolist()), members[0].positive)


def temperature(head: Head, truth: np.ndarray, logits: np.ndarray) -> float:
    """Returns the divisor of the logits with the lowest cross-entropy (Guo et al., 2017)."""
    from scipy import optimize, special  # Late, since few runs fit one.

    if head.kind == "labels":
        is_known = (truth == 0) | (truth == 1)
        logits = np.stack([np.zeros(is_known.sum()), logits[is_known]], axis=1)
    else:
        is_known = (truth >= 0) & (truth < len(head.names))
        logits = logits[is_known].astype(np.float64)
    own = logits[np.arange(len(logits)), truth[is_known].astype(np.int64)]

    def loss(logarithm: float) -> float:
        divisor = math.exp(logarithm)
        return float(np.sum(special.logsumexp(logits / divisor, axis=1) - own / divisor))

    if (own == logits.max(axis=1)).all():  # Without a mistake, nothing shows how sure the model may be.
        return 1.0
    return math.exp(optimize.minimize_scalar(loss, bounds=np.log([_COLDEST, _HOTTEST]), method="bounded").x)


def threshold(is_positive: np.ndarray, chances: np.ndarray, sensitivity: float | None) -> float:
    """Returns the highest threshold that reaches `sensitivity`, or without one that of the best F1.

    It lies halfway to the next lower probability, so that rounding in another runtime changes no decision.
    """
    if not np.isfinite(chances).all():
        return math.nan
    levels, places = np.unique(chances, return_inverse=True)
    hits, flagged = (np.bincount(places, weights)[::-1].cumsum()[::-1] for weights in (is_positive, None))
    if sensitivity is None:
        f1 = 2 * hits / (flagged + hits[0])
        best = np.flatnonzero(f1 == f1.max())[-1]
    else:
        best = np.flatnonzero(hits / hits[0] >= sensitivity)[-1]
    lower = levels[best - 1] if best else np.float32(0)
    middle = (lower + levels[best]) / np.float32(2)
    return float(middle if middle > lower else levels[best])
