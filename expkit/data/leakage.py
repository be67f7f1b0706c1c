"""Decides which examples of an evaluation set a score may count."""

import dataclasses
from typing import Literal

import numpy as np

from expkit.data import chance
from expkit.data.identities import Identities
from expkit.data.parts import Remainder
from expkit.data.source import Source
from expkit.errors import UsageError
from expkit.runs.seen import Seen

ScoreSeen = Literal["nothing", "unlabelled", "all"]


@dataclasses.dataclass(frozen=True)
class ScoredSet:
    """An evaluation set, for given weights.

    Attributes:
        source: The examples to score.
        left_out: The places in the whole set of those that are not scored.
        is_copy: For each example left out, whether it or a copy was seen. Otherwise another of its group was.
        was_seen: For each scored example, whether the weights have seen it, which `Experiment.score_seen` allows.
        identities: The identities of the whole set, including the examples left out.
    """

    source: Source
    left_out: np.ndarray
    is_copy: np.ndarray
    was_seen: np.ndarray
    identities: Identities


def matches(identities: Identities, seen: Seen, only_labelled: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Returns for each example whether it or a copy was seen, and whether its group was."""
    is_copy = seen.has(identities.contents, only_labelled) & chance.is_ruled_out(identities.bits, len(seen))
    return is_copy | seen.has(identities.places, only_labelled), seen.has(identities.groups, only_labelled)


def leave_out(name: str, source: Source, identities: Identities, seen: Seen, allowed: ScoreSeen) -> ScoredSet:
    """Returns the set `name` without what was `seen`. Raises `UsageError` if nothing is left."""
    was_seen = np.logical_or(*matches(identities, seen))
    is_copy, shares_group = matches(identities, seen, only_labelled=allowed == "unlabelled")
    is_out = (is_copy | shares_group) & (allowed != "all")
    if is_out.all():
        had_labels = np.logical_or(*matches(identities, seen, only_labelled=True)).all()
        how = "each of its examples" if is_copy.all() else "each of its examples or another of the same group"
        raise UsageError(
            f"Nothing of the evaluation set '{name}' is left to score, since {how} is in the training data of this "
            f"run, of a parent or of a teacher, in a reference set or, for a test split, in a validation set "
            f"({len(is_out):,} in all). Evaluate on a split that all of them hold out. "
            "To score seen examples on purpose, set Experiment.score_seen = "
            + ("'all'." if had_labels else "'unlabelled', which allows those that were seen without their labels.")
        )
    kept = Remainder(source, ~is_out) if is_out.any() else source
    return ScoredSet(kept, np.flatnonzero(is_out), is_copy[is_out], was_seen[~is_out], identities)


def require_one_epoch(name: str, identities: Identities, training: Identities) -> None:
    """Refuses training data whose later epochs hold examples of the set `name`. Later epochs cannot be listed."""
    if training.later is None:
        return
    if (np.isin(identities.contents, training.later) & chance.is_ruled_out(identities.bits, len(training))).any():
        raise UsageError(
            f"The training pipeline gives other examples in each epoch, and among them some of the evaluation set "
            f"'{name}'. Divide the data before you shuffle it, or give that shuffle reshuffle_each_iteration=False."
        )
