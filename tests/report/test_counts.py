"""What a report says of test splits, and of seen examples."""

import math

import pytest

from expkit.runs import origin
from expkit.runs.results import Results
from tests.report.written import run


def scored(folder, rate, scores, tests=()):
    """Writes a run whose sets, of which `tests` are test splits, have these scores."""
    made, inputs = run(folder / f"rate={rate}", None, rate=rate), {}
    for name in {score.partition("/")[0] for score in scores}:
        inputs |= origin.of_data(name, 50, "same")
        origin.mark_set(inputs, name, name in tests)
    Results(made).set_evaluation(inputs)
    Results(made).write(10, scores, {})


def cells(folder):
    return [
        line.split(" | ")[1:-1] for line in (folder / "table.md").read_text().splitlines() if line.startswith("| 0.")
    ]


def test_validation_sets_a_test_score_in_bold_whatever_its_set_is_called(tmp_path, compare):
    scored(tmp_path, 0.1, {"eval/accuracy": 0.9, "final/accuracy": 0.5}, ["final"])
    scored(tmp_path, 0.2, {"eval/accuracy": 0.8, "final/accuracy": 0.7}, ["final"])
    text, rows = compare()
    assert cells(tmp_path)[:2] == [["**90.0**", "**50.0**"], ["80.0", "70.0"]]
    assert "Best run: 0.9 rate=0.1" in text
    assert "best eval/accuracy" in rows["rate=0.1"] and "best final/accuracy" not in rows["rate=0.1"]


def test_nothing_is_best_where_only_a_test_split_could_say_so(tmp_path, compare):
    for rate in (0.1, 0.2):
        scored(tmp_path, rate, {"eval/accuracy": rate}, ["eval"])
    assert "Only a test split could rank them" in compare()[0]
    assert cells(tmp_path) == [["10.0"], ["20.0"]]


@pytest.mark.parametrize(
    ("counts", "words"),
    [
        ({"eval/left_out": 0}, ""),
        ({"eval/left_out": 1200}, " (1,200 left out)"),
        ({"eval/left_out": 2, "eval/seen": 3}, " (2 left out, counts 3 seen)"),
        ({"eval/left_out": 0, "eval/seen": math.nan}, " (may count seen examples)"),
    ],
)
def test_the_counts_stand_beside_the_score(tmp_path, compare, counts, words):
    scored(tmp_path, 0.1, {"eval/accuracy": 0.5, **counts})
    assert f"0.5{words} " in " ".join(compare()[0].split())
    assert f" 50.0{words} &" in f" {(tmp_path / 'table.tex').read_text()}".replace("\n", " ")
