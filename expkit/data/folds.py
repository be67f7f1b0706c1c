"""k-fold cross-validation of any data set."""

import collections
import hashlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Annotated

import numpy as np

from expkit.data import splits
from expkit.data.faults import reading
from expkit.data.parts import Selection
from expkit.data.source import Source
from expkit.errors import TooManyFolds, UsageError
from expkit.parameters import DatasetFactory, NonNegativeInt, Range
from expkit.registry import register


@register("dataset", "test_splits")
def only_test_splits(sets: Mapping[str, DatasetFactory]) -> dict[str, Source]:
    """The test splits among some evaluation sets. `sweep.folds` uses it to score the best setting's ensemble.

    Args:
        sets: What `Experiment.eval_data` would be without folds.
    """
    found = {}
    for name, factory in sets.items():
        with splits.cross_validation():
            made = factory()
        for own, source in (made if isinstance(made, Mapping) else {"": made}).items():
            if source.info.is_test or splits.names_test(own or name):
                found["test" if (own or name) == "eval" else own or name] = source
    return found


@register("dataset")
def cross_validation(
    source: DatasetFactory,
    folds: Annotated[int, Range(at_least=2)] = 5,
    fold: NonNegativeInt = 0,
    seed: NonNegativeInt = 0,
    held_out: bool = False,
) -> Source:
    """All folds of another data set but one, or that one. `sweep.folds` sets this up for you.

    The folds are stratified by class, and each group, such as a patient, is in one fold, as are copies of an example.

    Args:
        source: The data set to divide. It must give one split.
        folds: The number of folds.
        fold: The fold that is held out, from 0.
        seed: The seed that assigns the examples. `Experiment.seed` does not affect the folds.
        held_out: Whether to give the held-out fold instead of the others.
    """
    if fold >= folds:
        raise UsageError(f"dataset.cross_validation.fold is {fold}, but the {folds} folds count from 0.")
    with splits.cross_validation():
        full = source()
    if not isinstance(full, Source):
        raise UsageError(f"dataset.cross_validation.source must give one split, and {source!r} does not.")
    with reading(full):
        names = full.example_names() or range(full.info.examples)
        groups, strata = full.example_groups(), full.example_strata()
        if splits.is_by_name():
            units = [name if group == "" else group for group, name in zip(groups or names, names, strict=True)]
        else:
            units = full.identities().units().tolist()
        if (count := len(set(units))) < folds:
            kind = "different examples" if groups is None else "groups"
            raise TooManyFolds(f"{source!r} has only {count} {kind}, which cannot fill {folds} folds.")
        mask = (assign(units, [0] * len(units) if strata is None else strata, folds, seed) == fold) == held_out
        if held_out:  # A source may repeat its examples for training.
            is_first = np.zeros(len(names), bool)
            is_first[list({name: row for row, name in reversed(list(enumerate(names)))}.values())] = True
            mask &= is_first
        return Selection(full, mask)


def assign(units: Sequence[Hashable], strata: Sequence[Hashable], folds: int, seed: int) -> np.ndarray:
    """Returns each example's fold. Examples of one unit share a fold, and each stratum is spread evenly.

    The largest units come first, and each goes to the fold that has the least of its strata so far. A hash of the seed
    and the unit breaks ties, so the result depends neither on the examples' order nor on a library's generator.
    """
    members: dict[Hashable, collections.Counter[Hashable]] = collections.defaultdict(collections.Counter)
    for unit, stratum in zip(units, strata, strict=True):
        members[unit][stratum] += 1
    totals = collections.Counter(strata)

    def rank(unit: Hashable) -> tuple[int, bytes]:
        return -members[unit].total(), hashlib.blake2s(f"{seed}/{unit!r}".encode(errors="replace")).digest()

    held: list[collections.Counter[Hashable]] = [collections.Counter() for _ in range(folds)]
    sizes, chosen = [0] * folds, {}
    for unit in sorted(members, key=rank):
        own = sorted(members[unit].items(), key=repr)
        overlaps = [sum(count * fold[kind] / totals[kind] ** 2 for kind, count in own) for fold in held]
        chosen[unit] = best = min(range(folds), key=lambda index: (overlaps[index], sizes[index]))
        held[best].update(members[unit])
        sizes[best] += members[unit].total()
    return np.array([chosen[unit] for unit in units])
