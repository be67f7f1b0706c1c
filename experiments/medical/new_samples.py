"""Reads the inputs of HDF5 samples that are to be predicted, and need no labels."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from expkit.data.file_names import entries
from expkit.data.hdf5.files import INPUT, opened
from expkit.data.hdf5.survey import SUFFIXES
from expkit.errors import UsageError


def files_at(path: Path) -> list[Path]:
    """Returns the HDF5 files that `path` is or holds."""
    return [file for file in (entries(path) if path.is_dir() else [path]) if file.suffix.lower() in SUFFIXES]


def read(file: Path, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    """Returns the inputs that `shapes` names, as float32."""
    with opened(file, with_labels=False) as sample:
        for name, shape in shapes.items():
            entry = sample.schema.get(INPUT + name)
            if entry is None or entry.shape != shape:
                raise UsageError(f"{file}: /{INPUT}{name} is {entry or 'absent'}, and the model takes {list(shape)}.")
        arrays = sample.inputs()
    return {name: arrays[INPUT + name].astype(np.float32) for name in shapes}
