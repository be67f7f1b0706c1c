"""Sixteen short trials, from the command line to the last file."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.speed import pytorch
from benchmarks.speed.contest import Baseline, Contest, Lap

_TRIALS = 16
_RUN = [sys.executable, str(pytorch.ROOT / "run.py"), "--mode=train_then_eval"]
_TRIAL = ["include 'classify.gin'", "Experiment.train_steps = 20"]


def _time(commands: list[list[str]], trials: int, folder: Path, lap: Lap) -> None:
    while True:
        place = tempfile.mkdtemp(dir=folder)
        for command in commands:
            subprocess.run(command, cwd=place, check=True)
        lap.rate(trials)


def _write_configs(folder: Path) -> None:
    (folder / "trial.gin").write_text("\n".join(_TRIAL))
    (folder / "sweep.gin").write_text("\n".join([*_TRIAL, f"sweep.seeds = {_TRIALS}"]))


def _ours(folder: Path, lap: Lap) -> None:
    _time([[*_RUN, f"--gin_file={folder / 'sweep.gin'}"]], _TRIALS, folder, lap)


def _shell_loop(folder: Path, lap: Lap, trials: int = 4) -> None:
    """Its commands share nothing, so a few give the rate of all."""
    run = [*_RUN, f"--gin_file={folder / 'trial.gin'}"]
    _time([[*run, f"--gin_bindings=Experiment.seed={seed}"] for seed in range(trials)], trials, folder, lap)


def _multirun(folder: Path, lap: Lap) -> None:
    script = str(pytorch.ROOT / "benchmarks/pytorch/classify.py")
    _time([[os.environ[pytorch.PYTHON], script, "--multirun", f"seed=range({_TRIALS})"]], _TRIALS, folder, lap)


_BASELINES = [
    Baseline("Hydra's multirun with Lightning", _multirun, 1, needs_pytorch=True),
    Baseline("A shell loop over `run.py`", _shell_loop, 5),
]

CONTESTS = {
    "sweep": Contest("A sweep of sixteen 20-step trials", "trials/s", _ours, _BASELINES, _write_configs, warms_up=False)
}
