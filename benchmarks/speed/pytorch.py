"""Starts the baselines of benchmarks/pytorch with the Python that `--pytorch` names."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.speed.contest import Lap

PYTHON = "EXPKIT_BENCHMARK_PYTORCH"  # An environment variable, so that every contender's process has it.
ROOT = Path(__file__).parents[2]


def laps(work: str, batch_size: int, steps: int, units: int, folder: Path, lap: Lap) -> None:
    """Reports the rate of each lap of `steps` steps, which counts as `units` of work."""
    arguments = map(str, [work, folder / "arrays.npz", batch_size, steps])
    relay([os.environ[PYTHON], "-m", "benchmarks.pytorch.laps", *arguments], units, lap)


def relay(command: Sequence[str], units: int, lap: Lap, environment: Mapping[str, str] | None = None) -> None:
    """Times a program that prints the line 'lap' after each `units` of work, and then waits for a line."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdin=pipe, stdout=pipe, text=True) as process:
        assert process.stdin and process.stdout
        for line in process.stdout:
            if line == "lap\n":
                lap.rate(units)
                print(file=process.stdin, flush=True)
