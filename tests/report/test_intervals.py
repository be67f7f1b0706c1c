"""The interval of a difference, against SciPy and in simulations."""

import itertools
import math

import numpy as np
import pytest
import scipy.stats

import expkit
from expkit.report.intervals import difference
from expkit.runs.directory import RunDirectory
from expkit.runs.sweep import FOLD, SEED, Entry, SweepRecord
from tests.report import written

PARENT = f"pretrain:{SEED}"


def runs(values, *keys):
    """Takes an array with an axis for each key. NaN stands for a run that is missing."""
    places = itertools.product(*map(range, np.shape(values)))
    pairs = zip(places, np.ravel(values).tolist(), strict=True)
    return {frozenset(zip(keys, map(str, place), strict=True)): own for place, own in pairs if not math.isnan(own)}


def margin_of(test):
    low, high = test.confidence_interval()
    return (high - low) / 2


def test_intervals_over_seeds_are_scipys():
    first, second = np.random.default_rng(0).normal(size=(2, 6))
    paired, welch = (difference(runs(first, SEED), runs(other, SEED)) for other in (second, second[:4]))
    assert paired.margin == pytest.approx(margin_of(scipy.stats.ttest_rel(first, second)))
    assert welch.margin == pytest.approx(margin_of(scipy.stats.ttest_ind(first, second[:4], equal_var=False)))
    assert (paired.method, welch.method) == ("paired over 6 seeds", "unpaired, 6 and 4 seeds")
    # With k folds, the variance of the mean grows from 1/k to 1/k + 1/(k - 1) of the differences'.
    folds = difference(runs(first, FOLD), runs(second, FOLD))
    assert folds[1:3] == (pytest.approx(paired.margin * math.sqrt(1 + 6 / 5)), "paired over 6 folds")
    few = difference(runs([1, 2], SEED), runs([0, 0], SEED))
    assert few[1:3] == (None, "too few seeds for an interval: 2 and 2, of 3 needed")


def test_more_children_of_the_same_parents_do_not_narrow_an_interval():
    first, second = np.random.default_rng(0).normal(size=(2, 3))
    for children in (2, 10):
        found = difference(*(runs(np.tile(own[:, None], children), PARENT, SEED) for own in (first, second)))
        assert found.margin == pytest.approx(margin_of(scipy.stats.ttest_rel(first, second)))


def coverage(key, shape, deviations, other="same", draws=1000):
    """Returns the share of intervals that hold the true difference, 0, for `key` × seeds.

    Args:
        deviations: Of the effects of the parent or fold, the seed and the single run. Each side draws its own.
        other: The second side has the 'same' design, has 'lost' a run, or trains from 'scratch'.
    """
    rng, hits = np.random.default_rng(0), 0
    # Folds share training data, so their effects have the correlation 1/k that Nadeau and Bengio assume.
    correlation = 1 / shape[0] if key == FOLD else 0
    for _ in range(draws):
        shared, own = rng.normal(size=(2, 1, 1)), rng.normal(size=(2, shape[0], 1))
        outer = math.sqrt(correlation) * shared + math.sqrt(1 - correlation) * own
        effects = outer, rng.normal(size=(2, 1, shape[1])), rng.normal(size=(2, *shape))
        first, second = sum(deviation * effect for deviation, effect in zip(deviations, effects, strict=True))
        if other == "lost":
            second[0, 0] = math.nan
        against = runs((second - deviations[0] * outer[1])[0], SEED) if other == "scratch" else runs(second, key, SEED)
        found = difference(runs(first, key, SEED), against)
        hits += abs(found.mean) <= found.margin
    return hits / draws


DEVIATIONS = [(1, 0, 0.1), (1, 0, 1), (1, 1, 1), (0, 1, 0.1), (0, 0, 1)]
DESIGNS = [
    *((PARENT, shape, "same") for shape in [(2, 3), (3, 3), (3, 5)]),
    *((PARENT, (3, 3), other) for other in ("lost", "scratch")),
    *((FOLD, shape, "same") for shape in [(5, 2), (5, 3)]),
    (FOLD, (5, 3), "lost"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("key", "shape", "other"), DESIGNS, ids=str)
@pytest.mark.usefixtures("no_outlook")
def test_intervals_cover_the_truth_whichever_effect_dominates(key, shape, other):
    found = [coverage(key, shape, deviations, other) for deviations in DEVIATIONS]
    assert 0.93 <= min(found) < 0.99  # An interval could also cover by being needlessly wide.


@pytest.mark.parametrize(
    ("parents", "method"),
    [
        (2, "paired over 2 pretrain seeds; paired over 3 seeds"),
        (1, "paired over 3 seeds; the parent run is held fixed"),
    ],
)
def test_the_report_names_the_units(tmp_path, parents, method):
    record = SweepRecord(metric="accuracy", direction="max")
    for rate, parent, seed in itertools.product((0.1, 0.2), range(parents), range(3)):
        name, swept = f"{rate}-{parent}-{seed}", {PARENT: str(parent), "RATE": str(rate), SEED: str(seed)}
        record.trials[name] = Entry(name, swept, "", name, parents={"PRETRAINED": f"parent-{parent}"})
        origin = {"run_dir": f"parent-{parent}", "run_id": str(parent), "step": 20}
        written.run(tmp_path / name, rate * (1 + parent + seed / 10), rate=rate, seed=seed, parent=origin)
    record.write(RunDirectory(tmp_path))
    expkit.run(mode="report", run_dir=tmp_path)
    assert f"| {method}; the examples are held fixed |" in (tmp_path / "table.md").read_text()
