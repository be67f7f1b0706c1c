"""The README's first command, at full length."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.runs_on_disk import load

pytestmark = [pytest.mark.slow, pytest.mark.real_defaults]


def test_simclr_learns_the_digits_and_says_where_everything_is(cli, workdir):
    printed = cli("--gin_file=simclr.gin", "--mode=train_then_eval").stdout
    (run,) = workdir.glob("runs/simclr-*")
    result = load(run / "result.json")
    assert result["test/label_top_1_accuracy"] >= 0.95
    assert (result["eval/examples"], result["test/examples"], result["test/left_out"]) == (195, 500, 0)
    assert "test/label_top_1_accuracy" in printed
    assert str(run / "export/saved_model") in printed
    assert EventAccumulator(str(run / "tensorboard/train")).Reload().Tags()["images"] == ["view_a", "view_b"]
