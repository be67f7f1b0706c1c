"""What a release has stored opens in every later one. The runs under stored/ are never made again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import expkit
from tests.runs_on_disk import load, rows, tensors

STORED = Path(__file__).with_name("stored")


def test_a_sweep_of_format_1_is_found_evaluated_and_resumed(cli, workdir):
    shutil.copytree(STORED / "sweep", workdir, dirs_exist_ok=True)
    (run,) = workdir.glob("runs/stored-*/seed=3")
    result, weights, logs = load(run / "result.json"), tensors(run), rows(run)

    assert "0 to run, 1 finished" in cli("--gin_file=stored.gin").stderr
    assert "completed" in cli("--mode=report").stdout
    assert expkit.run(mode="eval", run_dir=run, checkpoint=4) == pytest.approx(result, abs=0.003)

    expkit.run(mode="train", run_dir=run, checkpoint=2)
    assert [pytest.approx(row, rel=1e-3) for row in rows(run)] == logs
    for name, value in tensors(run).items():
        np.testing.assert_allclose(value, weights[name], atol=1e-4, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["parent", "child"])
def test_a_run_that_names_released_modules_is_evaluated_and_resumed(cli, workdir, name):
    shutil.copytree(STORED / "with_modules", workdir, dirs_exist_ok=True)
    run = workdir / "runs" / name
    result, weights = load(run / "result.json"), tensors(run)

    assert "nothing to train" in cli(f"--run_dir={run}").stderr
    assert (run / "export/saved_model/saved_model.pb").exists()
    cli(f"--run_dir={run}", "--checkpoint=2")
    assert load(run / "result.json") == pytest.approx(result, abs=0.03)
    for variable, value in tensors(run).items():
        np.testing.assert_allclose(value, weights[variable], atol=1e-4, err_msg=variable)


def test_a_released_keras_file_loads_and_agrees_with_its_checkpoint(cli, workdir):
    shutil.copytree(STORED / "with_modules", workdir, dirs_exist_ok=True)
    script = """
        import keras, numpy as np, expkit, os
        trained = expkit.load("runs/parent")
        pixels = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 1), np.uint8)
        logits = keras.saving.load_model("runs/parent/export/model.keras")(pixels / 255)["logits"]
        np.testing.assert_allclose(logits, trained.predict(image=pixels)["logits"], atol=1e-4)
        os._exit(0)
    """
    cli(setup=script)
