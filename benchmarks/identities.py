"""Measures what the identities of a million examples add to a run's size and to its second start.

The baseline is the same command with a data set that claims to have no identities.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

CODE = """
import numpy as np

import expkit
from expkit.data import ArraySource
from expkit.data.identities import Identities


class Anonymous(ArraySource):
    def identities(self):
        return Identities.of(np.zeros(self.info.examples))


@expkit.register("dataset")
def rows(split: str = "train", identified: bool = True):
    kind = ArraySource if identified else Anonymous
    return kind(dict(np.load(f"{split}.npz")), ["a", "b"])


@expkit.register("model")
def linear():
    import keras

    return keras.Sequential([keras.Input([16]), keras.layers.Dense(2, "softmax")])
"""
CONFIG = """
import million
Experiment.task = @task.supervised
task.supervised.model = @model.linear
task.supervised.loss = 'sparse_categorical_crossentropy'
Experiment.train_data = @dataset.rows
Experiment.eval_data = {'eval': @eval/dataset.rows}
eval/dataset.rows.split = 'validation'
Experiment.train_steps = 1
Experiment.eval_steps = 1
"""


def start(folder: Path, name: str, identified: bool) -> float:
    """Returns the CPU seconds of a whole command, which vary less than the wall time of a shared machine."""
    flags = ["--gin_file=million.gin", f"--run_dir={name}", f"--gin_bindings=dataset.rows.identified={identified}"]
    before = os.times()
    subprocess.run([Path(sys.executable).with_name("expkit"), *flags], cwd=folder, check=True, capture_output=True)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def size(run: Path) -> int:
    return sum(file.stat().st_size for file in run.rglob("*") if file.is_file())


def measure(folder: Path, decimals: int, repeats: int) -> str:
    rng = np.random.default_rng(0)
    for split, count in (("train", 1_000_000), ("validation", 100_000)):
        values = rng.normal(size=(count, 16)).round(decimals).astype(np.float32)
        np.savez(folder / f"{split}.npz", features=values, label=rng.integers(2, size=count))
    (folder / "million.py").write_text(CODE)
    (folder / "million.gin").write_text(CONFIG)
    time.sleep(2.5)  # A file that is younger than two seconds is always hashed again.
    first = {identified: start(folder, f"first-{identified}", identified) for identified in (False, True)}
    pairs = [[start(folder, f"{n}-{identified}", identified) for identified in (False, True)] for n in range(repeats)]
    without, with_them = map(statistics.median, zip(*pairs, strict=True))
    added = size(folder / "first-True") - size(folder / "first-False")
    return (
        f"{decimals} decimal(s): the run grows by {added / 1e6:.1f} MB; the first start takes {first[True]:.1f} s "
        f"against {first[False]:.1f} s, and a later one {with_them:.1f} s against {without:.1f} s "
        f"({with_them / without - 1:+.1%})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    # Coarse values may repeat by chance, so each of those rows needs a second hash.
    for decimals in (6, 0):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["XDG_CACHE_HOME"] = scratch
            print(measure(Path(scratch), decimals, repeats), flush=True)


if __name__ == "__main__":
    main()
