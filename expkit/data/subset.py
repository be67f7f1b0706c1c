"""A fraction of a labelled data set, for experiments with few labels."""

import logging
from typing import Annotated

import numpy as np

from expkit.data.faults import reading
from expkit.data.holdout import share
from expkit.data.order import permutations
from expkit.data.parts import Selection
from expkit.data.source import Source
from expkit.errors import UsageError
from expkit.parameters import DatasetFactory, Range
from expkit.randomness import fold
from expkit.registry import register

log = logging.getLogger(__name__)

# Makes the selection independent of a run's other random streams, even if `seed` equals `Experiment.seed`.
_STREAM = 0x5AB5E7


@register("dataset")
def subset(
    source: DatasetFactory,
    fraction: Annotated[float, Range(above=0, at_most=1)] = 1.0,
    seed: Annotated[int, Range(at_least=0, below=2**32)] = 0,
    equal_classes: bool = False,
) -> Source:
    """A fraction of each class of another data set.

    For a given seed, a smaller fraction is a subset of every larger one.

    Args:
        source: The data set to sample from. It must give one labelled split.
        fraction: The fraction of each class to keep. The count is rounded, and is at least one example per class.
        seed: The seed that selects the examples. `Experiment.seed` does not affect the selection.
        equal_classes: Whether to take the same number from each class instead of keeping the class proportions. A class
            with too few examples contributes all of them.
    """
    full = source()
    if not isinstance(full, Source):
        raise UsageError(f"dataset.subset.source must give one split, and {source!r} does not.")
    if fraction == 1 and not equal_classes:
        return full
    label = full.info.features.get("label")
    if label is None or not full.info.class_names or label.shape.rank != 0:
        raise UsageError(f"dataset.subset takes a fraction of each class, but {source!r} has no class labels.")
    with reading(full):
        labels = full.labels()
        chosen = Selection(full, _choose(labels, fraction, seed, equal_classes))
    log.info("Using %s of the %s labelled examples.", f"{chosen.info.examples:,}", f"{len(labels):,}")
    return chosen


def _choose(labels: np.ndarray, fraction: float, seed: int, equal_classes: bool) -> np.ndarray:
    """Returns a mask that selects the first examples of each class in a seeded order, so that subsets are nested."""
    order = permutations(fold(seed, _STREAM), len(labels)).numpy()
    by_class = order[np.argsort(labels[order], kind="stable")]
    counts = np.unique(labels, return_counts=True)[1]
    mask = np.zeros(len(labels), bool)
    for members in np.split(by_class, np.cumsum(counts)[:-1]):
        mask[members[: share(fraction, counts.mean() if equal_classes else len(members))]] = True
    return mask
