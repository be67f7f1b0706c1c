"""Brings whole scans to one shape, so that `task.medical` can treat them like HDF5 samples."""

import dataclasses
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from expkit.build_facts import remembered
from expkit.data.faults import read_in_python
from expkit.data.hdf5.files import INPUT
from expkit.data.scans.grid import Grid, Normalization, require_three
from expkit.data.scans.prepared import Scan, prepared
from expkit.data.scans.source import FACTS, FEATURE
from expkit.data.source import DataInfo, Features
from expkit.errors import UsageError

NAME = "image"
_MOST_VOXELS = 96**3


class WholeScans:
    """Resamples and normalises a scan, and pads or crops it about its centre.

    By default the shape holds the largest training scan, at the median spacing or as much coarser as 96³ voxels need.
    """

    def __init__(
        self,
        data: DataInfo,
        spacing: Sequence[float] | None,
        shape: Sequence[int] | None,
        normalization: Normalization | Sequence[Normalization] | None,
    ) -> None:
        if not data.facts["labels"]:
            absent = "task.medical needs a table of labels beside the scans. To learn masks, use segment.gin."
            raise UsageError(data.facts[FACTS].get("table_fault", absent))
        self._data, self.scans = data, data.facts[FACTS]
        key = f"scans {json.dumps([spacing, shape, normalization])}"
        chosen = remembered(key, lambda: self._choose(spacing, shape, normalization))
        self._grid, self._shape = Grid(**chosen["grid"]), chosen["shape"]
        self._spec = {INPUT + NAME: tf.TensorSpec([*self._shape, len(self.scans["channels"])])}

    def info(self) -> DataInfo:
        """Describes the examples that `prepare` returns."""
        features = {key: spec for key, spec in self._data.features.items() if key != FEATURE}
        return dataclasses.replace(self._data, features=features | self._spec)

    def prepare(self, example: Features) -> Features:
        def read(feature: bytes) -> dict[str, np.ndarray]:
            return {INPUT + NAME: self._centred(prepared(Scan.decode(feature), self._grid).image)}

        if FEATURE not in example:
            raise UsageError("This model was trained on @dataset.nifti, so it is evaluated on such data too.")
        rest = {key: values for key, values in example.items() if key != FEATURE}
        return rest | read_in_python(read, [example[FEATURE]], self._spec)

    def read(self, files: Sequence[Path]) -> np.ndarray:
        """Returns what `prepare` would, without the cache."""
        return self._centred(self._grid.resampled(files)[0])

    def __str__(self) -> str:
        settings = {"spacing": self._grid.spacing, "shape": self._shape, "normalization": self._grid.normalization}
        return "\n".join(f"  task.medical.{name} = {value}" for name, value in settings.items())

    def _centred(self, image: np.ndarray) -> np.ndarray:
        corner = [(side - size) // 2 for side, size in zip(image.shape, self._shape, strict=False)]
        return self._grid.box(image, corner, self._shape)

    def _choose(
        self,
        spacing: Sequence[float] | None,
        shape: Sequence[int] | None,
        normalization: Normalization | Sequence[Normalization] | None,
    ) -> dict[str, Any]:
        require_three(shape, "task.medical.shape")
        extent, sizes = np.array(self.scans["largest_extent"]), np.array(self.scans["spacing"])
        while np.ceil(extent / sizes).prod() > _MOST_VOXELS:
            sizes = np.maximum(sizes, 1.02 * sizes.min())
        planned = [float(f"{size:.3g}") for size in (extent / shape if shape else sizes)]
        grid = Grid.choose(self.scans, spacing or planned, normalization, "task.medical")
        fitting = [max(1, math.ceil(round(side / size, 2))) for side, size in zip(extent, grid.spacing, strict=True)]
        return {"grid": dataclasses.asdict(grid), "shape": list(shape or fitting)}
