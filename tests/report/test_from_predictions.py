"""What the report computes from stored predictions: intervals over test sets, and ensembles."""

import json
import math

import numpy as np
import pytest
import scipy.special
import scipy.stats
from sklearn import metrics

from expkit import report
from expkit.report import draws
from expkit.report.intervals import difference, drawing_margin
from expkit.runs.sweep import SEED
from expkit.statistics import estimates
from tests.report import written


def seeds(values):
    return {frozenset({(SEED, str(seed))}): value for seed, value in enumerate(values)}


@pytest.mark.slow
def test_the_margin_is_that_of_a_paired_bootstrap_of_groups():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(150), 4)
    truth = (rng.random(150) < 0.4)[groups]
    first = truth + rng.normal(size=150)[groups] + rng.normal(size=600) / 3
    second = first + rng.normal(size=150)[groups] / 2
    resampled = (np.arange(600).reshape(150, 4)[rng.integers(150, size=150)].ravel() for _ in range(2000))
    gaps = [
        estimates.auc(truth[own], first[own]).value - estimates.auc(truth[own], second[own]).value for own in resampled
    ]
    drawn = [
        draws.draw(estimates.auc(truth, own).influence, groups.astype(np.uint64), truth * 1) for own in (first, second)
    ]
    assert drawing_margin(drawn) == pytest.approx(1.96 * np.std(gaps), rel=0.08)


def coverage(score, groups, size, runs, by_seed, by_group, experiments=1000):
    """Two equally good settings, each with its own liking for each group, on a new test set in each experiment."""
    rng, hits = np.random.default_rng(0), 0
    for _ in range(experiments):
        units = rng.integers(2**63, size=groups).astype(np.uint64).repeat(size)
        truth = np.append([True, True, False, False], rng.random(groups - 4) < 0.2).repeat(size)
        ease, values, drawn = rng.normal(size=groups).repeat(size), [], []
        for _ in range(2):
            liking = ease + by_group * rng.normal(size=groups).repeat(size)
            margins = 1 + liking + by_seed * rng.normal(size=(runs, 1)) + rng.normal(size=(runs, len(units))) / 3
            found = [
                estimates.auc(truth, np.where(truth, own, -own)) if score == "auc" else estimates.mean(own > 0)
                for own in margins
            ]
            values.append(seeds(own.value for own in found))
            drawn.append(
                draws.mean([draws.draw(own.influence, units, truth * 1 if score == "auc" else None) for own in found])
            )
        found = difference(*values, drawn)
        hits += abs(found.mean) <= found.margin
    return hits / experiments


DESIGNS = [
    ("accuracy", 300, 1, 3, 0.3, 0),
    ("accuracy", 300, 1, 10, 0, 1),
    ("accuracy", 15, 20, 5, 0, 1),
    ("auc", 60, 5, 5, 0, 1),
    ("auc", 60, 5, 3, 0.2, 0.5),
]


@pytest.mark.slow
@pytest.mark.parametrize("design", DESIGNS, ids=str)
@pytest.mark.usefixtures("no_outlook")
def test_intervals_cover_the_truth_over_seeds_and_test_sets(design):
    assert 0.93 <= coverage(*design) < 0.995


def test_an_open_comparison_says_how_many_seeds_could_settle_it():
    gaps = np.array([0.0, 1.0, 2.0])
    needed = next(count for count in range(3, 99) if scipy.stats.t.ppf(0.975, count - 1) / math.sqrt(count) < 1)
    assert f"About {needed - 3} more seeds could" in difference(seeds(gaps), seeds(0 * gaps)).outlook
    units = np.arange(100, dtype=np.uint64)
    drawn = [draws.draw(sign * np.resize([0.05, -0.05], 100), units) for sign in (1, -1)]
    assert "No number of seeds" in difference(seeds(gaps), seeds(0 * gaps), drawn).outlook
    assert difference(seeds(gaps + 9), seeds(0 * gaps), drawn).outlook == "The interval excludes zero."


@pytest.mark.slow
def test_the_report_compares_stages_and_scores_only_the_best_settings_ensemble(tmp_path):
    truth, logits = written.predicting_study(tmp_path)
    report.write(tmp_path)
    rows = [line for line in (tmp_path / "table.md").read_text().splitlines() if "paired over" in line]
    assert len(rows) == 1 and "paired over 3 seeds; paired over 100 groups" in rows[0]
    assert rows[0].startswith("| finetune | scratch |")

    tuned, _ = json.loads((tmp_path / "report_ensemble.json").read_text())
    assert tuned["runs"] == [f"finetune/RATE=0.01,DECAY=0,seed={seed}" for seed in range(3)]
    mean = np.mean([scipy.special.softmax(logits[name], axis=1)[:, 1] for name in tuned["runs"]], axis=0)
    assert tuned["scores"]["test/auc"] == pytest.approx(metrics.roc_auc_score(truth, mean))
    assert tuned["scores"]["test/accuracy"] == pytest.approx(metrics.accuracy_score(truth, mean > 0.5))

    (tmp_path / "scratch/seed=1/predictions/test.parquet").write_bytes(b"damaged")
    report.write(tmp_path)
    assert "paired over 3 seeds; the examples are held fixed" in (tmp_path / "table.md").read_text()
