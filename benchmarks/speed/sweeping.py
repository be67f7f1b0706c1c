"""Sixteen short trials, from the command line to the last file."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.speed import pytorch
from benchmarks.speed.contest import Baseline, Contest, Lap

_TRIALS = 16
_RUN = [sys.executable, str(pytorch.ROOT / "run.py"), "--mode=train_then_eval"]
_TRIAL = "include 'classify.gin'\nExperiment.train_steps = 20\n"
_RATES, _WIDTHS = [0.001, 0.003, 0.01, 0.03], range(98, 130, 2)


def _time(command: list[str], folder: Path, lap: Lap) -> None:
    while True:
        subprocess.run(command, cwd=tempfile.mkdtemp(dir=folder), check=True)
        lap.rate(_TRIALS)


def _ours(sweep: str, folder: Path, lap: Lap) -> None:
    (folder / "sweep.gin").write_text(_TRIAL + sweep)
    _time([*_RUN, f"--gin_file={folder / 'sweep.gin'}"], folder, lap)


def _multirun(overrides: list[str], folder: Path, lap: Lap) -> None:
    script = str(pytorch.ROOT / "benchmarks/pytorch/classify.py")
    _time([os.environ[pytorch.PYTHON], script, "--multirun", *overrides], folder, lap)


def _contest(work: str, sweep: str, overrides: list[str], target: float) -> Contest:
    hydra = Baseline("Hydra's multirun with Lightning", partial(_multirun, overrides), target, needs_pytorch=True)
    return Contest(f"Sixteen 20-step trials over {work}", "trials/s", partial(_ours, sweep), [hydra], warms_up=False)


CONTESTS = {
    "sweep": _contest(
        "seeds and rates",
        f"sweep.grid = {{'LEARNING_RATE': {_RATES}}}\nsweep.seeds = 4",
        [f"learning_rate={','.join(map(str, _RATES))}", "seed=range(4)"],
        2,
    ),
    "architectures": _contest(
        "a layer's width",
        f"sweep.grid = {{'model.convnet.widths': {[[32, 64, width] for width in _WIDTHS]}}}",
        [f"width={','.join(map(str, _WIDTHS))}"],
        0.7,
    ),
}
