"""Measures how start-up and peak memory of the HDF5 reader grow with the data, without caching.

    python -m benchmarks.medical_scaling --examples 200 2000

An example is a 48×48×48 volume of two channels with a one-hot mask, 1.1 MB. The files are links to one, so they need
little disk and are read from the page cache. Each size runs in a fresh process, which draws one epoch of batches.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.speed.contest import in_child

SPACE = (48, 48, 48)


def write(path: Path) -> None:
    import h5py

    with h5py.File(path, "w") as file:
        file["feature/feature"] = np.ones((*SPACE, 2), np.float32)
        file["label/label"] = np.eye(2, dtype=np.uint8)[np.random.default_rng(0).integers(2, size=SPACE)]
        file["label/label"].attrs["one_hot"] = True


def measure(folder: Path) -> None:
    import tensorflow as tf

    from expkit import data

    tf.zeros([])  # Starts the runtime now, so that it is not counted in the reader's time.
    started = time.process_time()
    source = data.hdf5(folder, cache=False)
    seconds = time.process_time() - started
    assert isinstance(source, data.Source)
    batches = data.training_batches(
        source, seed=0, batch_size=4, first_step=0, context=tf.distribute.InputContext(), prepare=lambda x, *_: x
    )
    for _ in batches.take(source.info.examples // 4):
        pass
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{source.info.examples:,} examples: start-up {seconds:.2f} CPU s, peak memory {peak:,.0f} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--examples", type=int, nargs="+", default=[200, 2000])
    sizes = parser.parse_args().examples
    with tempfile.TemporaryDirectory() as scratch:
        write(original := Path(scratch, "original.hdf5"))
        for examples in sizes:
            (folder := Path(scratch, str(examples), "train")).mkdir(parents=True)
            for number in range(examples):
                (folder / f"subject{number}_patch_0.hdf5").symlink_to(original)
            in_child(measure, folder.parent)


if __name__ == "__main__":
    main()
