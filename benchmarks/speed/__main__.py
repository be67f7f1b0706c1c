"""Measures each workload alternately with its baselines, and prints the median ratios with their range.

    python -m benchmarks.speed [NAME ...] [--rounds 5] [--pytorch PYTHON]

It makes its own data, and needs about 4 GB in the temporary folder. Leave the machine otherwise idle.
"""

import argparse
import dataclasses
import os
from pathlib import Path

from expkit.runtime import startup


def main() -> None:
    stock_environment = {"TF_CPP_MIN_LOG_LEVEL": "2", **os.environ}
    startup.import_components()
    from benchmarks.speed import pytorch, reading, running, saving, segmenting, sweeping, training, views

    parts = (sweeping, training, segmenting, views, reading, saving, running)
    contests = {name: contest for part in parts for name, contest in part.CONTESTS.items()}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"By default all of: {', '.join(contests)}.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--pytorch", help="A Python with torchvision, lightning, hydra-core, scikit-learn, tensorboard."
    )
    parser.add_argument("--hippocampus", help="The folder Task04_Hippocampus, in place of synthetic scans.")
    arguments = parser.parse_args()
    if arguments.hippocampus:
        os.environ[segmenting.SCANS] = str(Path(arguments.hippocampus).absolute())
    os.environ[pytorch.PYTHON] = str(Path(arguments.pytorch or "").absolute())
    if unknown := set(arguments.names) - set(contests):
        parser.error(f"There is no {min(unknown)}. Choose from {', '.join(contests)}.")
    print("| Work | Baseline | expkit | Baseline's | Ratio (range) | Target |\n|---|---|---|---|---|---|", flush=True)
    for name in arguments.names or contests:
        baselines = [one for one in contests[name].baselines if arguments.pytorch or not one.needs_pytorch]
        for row in dataclasses.replace(contests[name], baselines=baselines).rows(arguments.rounds, stock_environment):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
