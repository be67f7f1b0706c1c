"""Runs many random histories of a run, and counts what they did: python -m benchmarks.histories --histories=500"""

import argparse
import collections
import multiprocessing
import os
import time
import traceback

from expkit.runtime import startup

_PER_PROCESS = 25  # TensorFlow keeps some memory for every graph that it has traced.


def explore(part):
    from benchmarks.histories import machine

    seed, histories, commands = part
    try:
        machine.explore(histories, commands, seed)
    except Exception:
        return machine.tally, f"Seed {seed}:\n{traceback.format_exc()}"
    return machine.tally, None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--histories", type=int, default=500)
    parser.add_argument("--commands", type=int, default=8, help="The most commands in a history.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    os.environ["TF_NUM_INTRAOP_THREADS"] = "1"
    startup.import_components()
    started, tally, failures = time.monotonic(), collections.Counter(), 0
    firsts = range(0, options.histories, _PER_PROCESS)
    parts = [(options.seed + first, min(_PER_PROCESS, options.histories - first), options.commands) for first in firsts]
    with multiprocessing.get_context("fork").Pool(options.jobs, maxtasksperchild=1) as pool:
        for counts, failure in pool.imap_unordered(explore, parts):
            tally += counts
            failures += bool(failure)
            print(failure or f"{tally['histories']} histories", flush=True)
    for name, count in sorted(tally.items()):
        print(f"{count:>6}  {name}")
    print(f"{failures} failure(s), in {time.monotonic() - started:.0f} s")
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
