"""Cuts the recordings into windows, and gives each subject to one split."""

import csv
import itertools
from pathlib import Path

import numpy as np

import expkit


def windows_of(recording: Path, length: int, stride: int) -> tuple[np.ndarray, list[str]]:
    """Returns float32 [windows, length, 3] in g, and the activity of each. No window spans two activities."""
    windows, activities = [], []
    with recording.open(newline="") as file:
        for activity, rows in itertools.groupby(csv.DictReader(file), lambda row: row["activity"]):
            signal = np.array([[row[axis] for axis in "xyz"] for row in rows], np.float32) / 100
            starts = range(0, len(signal) - length + 1, stride)
            windows += [signal[start : start + length] for start in starts]
            activities += [activity] * len(starts)
    return np.stack(windows), activities


@expkit.register("job")
def prepare(output: Path, /, raw: Path, length: int = 40, stride: int = 10, held_out: int = 3) -> None:
    """Writes windows.npz. Windows overlap, so a split by window would score what training has nearly seen."""
    recordings = sorted(raw.glob("*.csv"))
    splits = {
        "train": recordings[: -2 * held_out],
        "val": recordings[-2 * held_out : -held_out],
        "test": recordings[-held_out:],
    }
    arrays = {}
    for split, files in splits.items():
        parts = {file.stem: windows_of(file, length, stride) for file in files}
        arrays[f"x_{split}"] = np.concatenate([windows for windows, _ in parts.values()])
        arrays[f"y_{split}"] = np.concatenate([activities for _, activities in parts.values()])
        arrays[f"subject_{split}"] = np.array([name for name, (windows, _) in parts.items() for _ in windows])
    np.savez(output / "windows.npz", **arrays)
