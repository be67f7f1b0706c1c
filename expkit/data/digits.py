"""scikit-learn's handwritten digits, a small data set that needs no download."""

import functools
import importlib.util
from pathlib import Path

import numpy as np

from expkit.data.arrays import ArraySource
from expkit.data.source import Source
from expkit.data.splits import Split
from expkit.errors import UsageError, suggest
from expkit.registry import register

_SPLITS = {"train": slice(0, 1297), "test": slice(1297, None)}


@register("dataset")
def digits(split: str = "train") -> Source:
    """scikit-learn's handwritten digits: 8×8 greyscale images, 1,297 in 'train' and 500 in 'test'.

    Args:
        split: 'train' or 'test', with an optional slice such as 'train[80%:]'.
    """
    chosen = Split.parse(split)
    if chosen.name not in _SPLITS:
        raise UsageError(
            f"dataset.digits has the splits 'train' and 'test', not {chosen.name!r}.{suggest(chosen.name, _SPLITS)} "
            "For validation, hold out a slice such as 'train[80%:]'."
        )
    table = _table()[_SPLITS[chosen.name]]
    table = table[chosen.rows(len(table))]
    images = np.rint(table[:, :-1] * (255 / 16)).astype(np.uint8).reshape(-1, 8, 8, 1)
    return ArraySource(
        {"image": images, "label": table[:, -1]}, [str(digit) for digit in range(10)], chosen.name == "test"
    )


@functools.cache  # Each split of each trial asks for it.
def _table() -> np.ndarray:
    """Returns an array [1797, 65]. Each row holds 64 pixel values from 0 to 16, followed by the digit."""
    # Reading the file directly avoids importing scikit-learn, which takes seconds.
    package = importlib.util.find_spec("sklearn")
    if package and package.origin and (file := Path(package.origin).parent / "datasets/data/digits.csv.gz").exists():
        return np.loadtxt(file, delimiter=",")
    from sklearn.datasets import load_digits

    return np.column_stack(load_digits(return_X_y=True))
