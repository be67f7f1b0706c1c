"""Measures how start-up and peak memory of the record reader grow with the data.

    python -m benchmarks.restoration_scaling --examples 1000 10000

Tiles have decloud's default keys and sizes, 2.9 MB an example. The shards are links to one file, so they need little
disk and are read from the page cache. Each size runs in a fresh process, which draws 200 batches of 4.
"""

import argparse
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.speed.contest import in_child

PER_SHARD = 20
STEPS = 200


def write(folder: Path) -> None:
    from expkit.experiments.restoration.example import write_records

    example = {"s2_target": np.ones((256, 256, 4), np.int16), "dem": np.ones((128, 128, 1), np.int16)}
    for date in ("tm1", "t", "tp1"):
        example |= {f"s2_{date}": example["s2_target"], f"s1_{date}": np.ones((256, 256, 2), np.uint16)}
    write_records(folder, [example] * PER_SHARD)


def measure(folder: Path) -> None:
    import tensorflow as tf

    from expkit import data
    from expkit.experiments.restoration.records import tensor_records

    tf.zeros([])  # Starts the runtime now, so that it is not counted in the reader's time.
    seconds = []
    for _ in range(2):
        started = time.process_time()
        source = tensor_records(folder)
        seconds.append(time.process_time() - started)
    batches = data.training_batches(
        source, seed=0, batch_size=4, first_step=0, context=tf.distribute.InputContext(), prepare=lambda x, *_: x
    )
    for _ in batches.take(STEPS):
        pass
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{source.info.examples:,} examples: first start {seconds[0]:.3f} CPU s, later starts {seconds[1]:.3f} CPU s, "
        f"peak memory {peak:,.0f} MiB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--examples", type=int, nargs="+", default=[1000, 10000])
    sizes = parser.parse_args().examples
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        in_child(write, original := Path(scratch, "original"))
        for examples in sizes:
            (folder := Path(scratch, str(examples))).mkdir()
            for file in original.glob("*.json"):
                (folder / file.name).symlink_to(file)
            for shard in range(examples // PER_SHARD):
                (folder / f"{shard}.records").symlink_to(original / "0.records")
            in_child(measure, folder)


if __name__ == "__main__":
    main()
