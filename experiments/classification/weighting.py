"""Class weights, in the order of the class names."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from expkit.data.faults import reading
from expkit.data.source import Source
from expkit.errors import UsageError, suggest

log = logging.getLogger(__name__)

_KEY = "task.classification.class_weights"


def by_name(weights: Mapping[str, float], class_names: Sequence[str]) -> list[float]:
    """Returns a weight for each class. Classes that are not in `weights` get 1."""
    if unknown := sorted(weights.keys() - class_names):
        hint = suggest(unknown[0], class_names) or f" The first classes are {', '.join(map(repr, class_names[:10]))}."
        raise UsageError(f"{_KEY} names {unknown[0]!r}, which is not a class.{hint}")
    ordered = [float(weights.get(name, 1)) for name in class_names]
    if not any(ordered):
        raise UsageError(f"{_KEY} are all 0, so nothing would be learnt.")
    return ordered


def balancing(source: Source, class_names: Sequence[str]) -> list[float]:
    """Returns examples / (classes × count), like scikit-learn's 'balanced'. A class without examples gets 1."""
    if not isinstance(source, Source) or source.info.class_names != tuple(class_names):
        raise UsageError(f"{_KEY} must be weights by name, or one labelled split with the training data's classes.")
    with reading(source):
        counts = np.bincount(source.labels(), minlength=len(class_names))
    weights = np.where(counts > 0, counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1)), 1.0)
    log.info("Balancing the classes with weights from %.3g to %.3g.", weights.min(), weights.max())
    return weights.tolist()
