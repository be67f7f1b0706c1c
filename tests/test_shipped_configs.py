"""Every shipped config runs, made small by its row in tests/shrunk.py."""

import math

import pytest

from tests.config.configs import SHIPPED_EXPERIMENTS, placeholders
from tests.config.configs import load as load_config
from tests.runs_on_disk import load
from tests.shrunk import SHRUNK, finished


def test_each_config_has_a_row():
    assert sorted(SHRUNK) == SHIPPED_EXPERIMENTS


@pytest.mark.parametrize("name", SHIPPED_EXPERIMENTS)
def test_the_length_and_the_rate_can_be_set_alone(workdir, name):
    required = placeholders(name)
    assert load_config(*required, "Experiment.train_steps=1", files=[name]).root().train_steps == 1
    assert load_config(*required, "LEARNING_RATE=0.125", files=[name]).root().learning_rate == 0.125


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED_EXPERIMENTS)
def test_it_trains_evaluates_and_exports(name):
    made = finished(name)
    result = load(made.run / "result.json")
    assert result["global_step"] == load(made.run / "export/saved_model/export.json")["step"] == 2
    assert result["eval/examples"] > 0
    assert all(map(math.isfinite, result.values()))
    assert (made.run / "export/saved_model/saved_model.pb").exists()
    assert "warning" not in made.stderr.lower()
