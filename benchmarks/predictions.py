"""Measures the memory that scoring and storing predictions takes, without a model, as the set grows.

From a checkout:  python -m benchmarks.predictions --examples 10000 --classes 300
"""

import argparse
import resource
import time

import numpy as np

from expkit.data import ArraySource, leakage
from expkit.data.identities import Identities
from expkit.evaluation.heads import HeadScores, Rows
from expkit.runs.seen import Seen
from expkit.statistics.head import UNFITTED, Head

BATCH = 256


def evaluate(examples: int, classes: int) -> int:
    """Returns the size of the stored predictions."""
    rng, head = np.random.default_rng(0), Head("class", tuple(map(str, range(classes))))
    source = ArraySource({"x": np.zeros(examples, np.float32)})
    rows = Rows(leakage.leave_out("test", source, Identities.of(np.arange(examples) + 1), Seen(), "nothing"))
    scores = HeadScores(head, UNFITTED)
    for start in range(0, examples, BATCH):
        count = min(BATCH, examples - start)
        results = head.results(rng.integers(classes, size=count), rng.normal(size=(count, classes)).astype(np.float32))
        scores.update(results)
        rows.add(results, [scores])
    scores.result()
    return rows.finish().tell()


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=10_000)
    parser.add_argument("--classes", type=int, default=300)
    options = parser.parse_args()
    print(f"At the start: {_peak_megabytes():.0f} MB")
    for examples in (options.examples, 10 * options.examples):
        started = time.process_time()
        size, seconds = evaluate(examples, options.classes) / 1e6, time.process_time() - started
        print(f"{examples:,} examples: peak {_peak_megabytes():.0f} MB, {seconds:.1f} s of CPU, file {size:.0f} MB")


if __name__ == "__main__":
    main()
