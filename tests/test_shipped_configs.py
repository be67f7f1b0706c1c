"""Every shipped config runs, made small by its row in tests/shrunk.py."""

import math

import pytest

from expkit.config.syntax import SHIPPED
from tests.config.configs import load as load_config
from tests.runs_on_disk import load
from tests.shrunk import SHRUNK

LAUNCHERS = {"slurm.gin", "local_workers.gin"}  # No experiments themselves; tests/launch runs them.
NAMES = sorted({path.name for path in SHIPPED.glob("*.gin")} - LAUNCHERS)


def test_each_config_has_a_row():
    assert sorted(SHRUNK) == NAMES


@pytest.mark.parametrize("name", NAMES)
def test_the_length_and_the_rate_can_be_set_alone(workdir, name):
    assert load_config("Experiment.train_steps=1", files=[name]).root().train_steps == 1
    assert load_config("LEARNING_RATE=0.125", files=[name]).root().learning_rate == 0.125


@pytest.mark.parametrize("name", NAMES)
def test_it_trains_evaluates_and_exports(cli, workdir, name):
    printed = cli(f"--gin_file={name}", "--mode=train_then_eval", *SHRUNK[name].flags(workdir / "data")).stderr
    (run,) = workdir.glob(f"runs/{name.removesuffix('.gin')}-*")
    result = load(run / "result.json")
    assert result["global_step"] == 2
    assert any(key.endswith("/examples") and count > 0 for key, count in result.items())
    assert all(map(math.isfinite, result.values()))
    assert (run / "export/saved_model/saved_model.pb").exists()
    assert "warning" not in printed.lower()
