"""What a release has stored opens in every later one."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import expkit
from tests.runs_on_disk import load, rows, tensors


def test_a_sweep_of_format_1_is_found_evaluated_and_resumed(cli, workdir):
    shutil.copytree(Path(__file__).with_name("format_1"), workdir, dirs_exist_ok=True)
    (run,) = workdir.glob("runs/stored-*/seed=3")
    result, weights, logs = load(run / "result.json"), tensors(run), rows(run)

    assert "0 to run, 1 finished" in cli("--gin_file=stored.gin").stderr
    assert "completed" in cli("--mode=report").stdout
    assert expkit.run(mode="eval", run_dir=run, checkpoint=4) == pytest.approx(result, abs=0.003)

    expkit.run(mode="train", run_dir=run, checkpoint=2)
    assert [pytest.approx(row, rel=1e-3) for row in rows(run)] == logs
    for name, value in tensors(run).items():
        np.testing.assert_allclose(value, weights[name], atol=1e-4, err_msg=name)
