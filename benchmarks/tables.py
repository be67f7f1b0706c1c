"""Times `dataset.table` on all splits of a large CSV file against `pandas.read_csv`, and compares their peak memory.

Usage: python -m benchmarks.tables [--rows=200000] [--turns=5]
"""

import argparse
import logging
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from expkit.data import table

MEASURES = ("CPU time, s", "Wall time, s", "Peak memory, MiB")


def numbers_and_categories(rows: int) -> pd.DataFrame:
    """Twelve columns of floats, of which three have gaps, three of whole numbers, four of categories, and a class."""
    rng = np.random.default_rng(0)
    columns = {f"float_{n}": rng.normal(size=rows).round(6) for n in range(12)}
    for n in range(3):
        columns[f"float_{n}"][rng.random(rows) < 0.05] = np.nan
    columns |= {f"whole_{n}": rng.integers(0, 10 ** (n + 1), rows) for n in range(3)}
    columns |= {f"category_{n}": rng.choice([f"kind_{k}" for k in range(3 * 4**n)], rows) for n in range(4)}
    return pd.DataFrame(columns | {"y": rng.choice(["yes", "no"], rows)})


def every_kind(rows: int) -> pd.DataFrame:
    """The same, with an identifier, a time and eight words of free text in place of three columns."""
    rng = np.random.default_rng(1)
    words = rng.choice([f"word{n}" for n in range(5000)], (rows, 8))
    return (
        numbers_and_categories(rows)
        .drop(columns=["float_11", "whole_2", "category_3"])
        .assign(
            id=np.arange(rows),
            time=np.datetime64("2020-01-01") + rng.integers(0, 10**8, rows).astype("timedelta64[s]"),
            text=[" ".join(row) for row in words.tolist()],
        )
    )


def all_splits(file: Path) -> object:
    return [table(file, "y", split, validation_fraction=0.2, test_fraction=0.1) for split in ("train", "held_out")]


def _status(name: str) -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(name))
    return int(line.split()[1]) / 1024


def _measure(read: Callable[[Path], object], small: Path, file: Path) -> tuple[float, ...]:
    read(small)  # So that no import counts.
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    memory, cpu, wall = _status("VmRSS"), time.process_time(), time.perf_counter()
    read(file)
    return time.process_time() - cpu, time.perf_counter() - wall, _status("VmHWM") - memory


def _write(make: Callable[[int], pd.DataFrame], rows: int, small: Path, file: Path) -> None:
    make(rows).to_csv(file, index=False)
    make(200).to_csv(small, index=False)


def _in_a_new_process(function: Callable[..., object], *arguments: object) -> object:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    logging.disable()
    print("| Table | Measure | expkit | pandas | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        small, file = Path(folder, "small.csv"), Path(folder, "rows.csv")
        for make in (numbers_and_categories, every_kind):
            _in_a_new_process(_write, make, options.rows, small, file)
            turns = [
                [_in_a_new_process(_measure, read, small, file) for read in (all_splits, pd.read_csv)]
                for _ in range(options.turns)
            ]
            for place, measure in enumerate(MEASURES):
                own, theirs = (statistics.median(turn[side][place] for turn in turns) for side in (0, 1))
                title = f"{make.__name__}, {file.stat().st_size / 1e6:.0f} MB"
                print(f"| {title} | {measure} | {own:.3g} | {theirs:.3g} | {own / theirs:.2f} |")


if __name__ == "__main__":
    main()
