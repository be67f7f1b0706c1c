"""Measures each workload alternately with its baselines, and prints the median ratios with their range.

    python -m benchmarks.speed [NAME ...] [--rounds 5]

It makes its own data, and needs about 4 GB in the temporary folder. Leave the machine otherwise idle.
"""

import argparse
import os

from expkit.runtime import startup


def main() -> None:
    stock_environment = {"TF_CPP_MIN_LOG_LEVEL": "2", **os.environ}
    startup.import_components()
    from benchmarks.speed import reading, running, saving, training, views

    contests = training.CONTESTS | views.CONTESTS | reading.CONTESTS | saving.CONTESTS | running.CONTESTS
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"By default all of: {', '.join(contests)}.")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(contests):
        parser.error(f"There is no {min(unknown)}. Choose from {', '.join(contests)}.")
    print("| Work | Baseline | expkit | Baseline's | Ratio (range) | Target |\n|---|---|---|---|---|---|", flush=True)
    for name in arguments.names or contests:
        for row in contests[name].rows(arguments.rounds, stock_environment):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
