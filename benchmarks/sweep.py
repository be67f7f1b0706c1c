"""Times sixteen short trials as a sweep and as a shell loop over run.py.

From a checkout:  python -m benchmarks.sweep
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUN = [sys.executable, str(Path(__file__).parent.parent / "run.py"), "--gin_file=classify.gin", "--mode=train"]
SHORT = "--gin_bindings=Experiment.train_steps=20"
TRIALS = 16


def seconds(commands: list[list[str]]) -> tuple[float, float]:
    """Returns the wall and CPU time of running `commands` one after another, in an empty directory."""

    def now() -> tuple[float, float]:
        return time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    with tempfile.TemporaryDirectory() as folder:
        before = now()
        for command in commands:
            subprocess.run([*RUN, SHORT, *command], cwd=folder, check=True, capture_output=True)
        wall, cpu = (end - start for start, end in zip(before, now(), strict=True))
    return wall, cpu


def main() -> None:
    loop = seconds([[f"--gin_bindings=Experiment.seed={seed}"] for seed in range(TRIALS)])
    print(f"shell loop: {loop[0]:.0f} s, {loop[1]:.0f} CPU s")
    for jobs in (1, 2):
        wall, cpu = seconds([[f"--gin_bindings=sweep.seeds={TRIALS}", f"--jobs={jobs}"]])
        print(f"--jobs={jobs}: {wall:.0f} s, {cpu:.0f} CPU s, {loop[0] / wall:.1f} times as fast")


if __name__ == "__main__":
    main()
