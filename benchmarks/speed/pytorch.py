"""Starts the baselines of benchmarks/pytorch with the Python that `--pytorch` names."""

import os
import subprocess
from pathlib import Path

from benchmarks.speed.contest import Lap

PYTHON = "EXPKIT_BENCHMARK_PYTORCH"  # An environment variable, so that every contender's process has it.
ROOT = Path(__file__).parents[2]


def laps(work: str, batch_size: int, steps: int, units: int, folder: Path, lap: Lap) -> None:
    """Reports the rate of each lap of `steps` steps, which counts as `units` of work."""
    arguments = map(str, [work, folder / "arrays.npz", batch_size, steps])
    command = [os.environ[PYTHON], "-m", "benchmarks.pytorch.laps", *arguments]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdin and process.stdout
        for line in process.stdout:
            if line == "lap\n":
                lap.rate(units)
                print(file=process.stdin, flush=True)
