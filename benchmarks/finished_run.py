"""Times the command that checks a finished run against its unchanged image folder, and only prints the result."""

import argparse
import contextlib
import io
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

import expkit


def write_images(folder: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    for index in range(count):
        path = folder / f"class{index % 10}" / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(path)
    time.sleep(2.5)  # A file that is younger than two seconds is always hashed again.


def seconds(work: Callable[[], object], repeats: int = 5) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def measure(count: int, scratch: Path) -> str:
    write_images(images := scratch / "images", count)
    bindings = [f"DATA_DIR = '{images}'", "Experiment.train_steps = 1", "Experiment.eval_steps = 1"]

    def command() -> object:
        return expkit.run("classify_folder.gin", bindings, run_dir=scratch / "run")

    seconds(command, repeats=1)
    listing = seconds(lambda: [path.stat() for path in images.rglob("*")])
    return f"{count:>7,} files: the command {seconds(command):.2f} s, listing them with their sizes {listing:.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[100, 10_000, 40_000, 160_000])
    for count in parser.parse_args().files:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["XDG_CACHE_HOME"] = scratch
            print(measure(count, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
