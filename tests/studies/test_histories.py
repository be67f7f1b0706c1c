"""Seeded random histories of a study. STUDY_HISTORIES=500 runs more of them."""

import os

import pytest

from tests.studies.histories import live_through

SEEDS = range(int(os.environ.get("STUDY_HISTORIES", 6)))


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] if seed else []) for seed in SEEDS])
def test_edits_failures_and_kills_end_in_the_right_runs(world, seed):
    live_through(world, seed, events=4)
