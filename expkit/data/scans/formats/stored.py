"""A scan as its format describes it."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

# DICOM and ITK count to the left and the back. This turns their coordinates into RAS, and back.
LPS = np.diag([-1.0, -1.0, 1.0, 1.0])


@dataclasses.dataclass(frozen=True)
class Stored:
    """A scan's header, and a way to read its voxels. Axes are in the order of the file.

    Attributes:
        shape: The three spatial sizes.
        affines: Each maps an index to millimetres in RAS. The first one counts, and a NIfTI file may have a second.
        voxels: Reads [*shape, channels]. The scan's values are these times `slope`, plus `intercept`.
        is_placed: False if the file does not say where it lies, so that its affine has only the spacing.
        native: The format's own header, from which a mask in the same format takes what it can.
    """

    path: Path
    shape: tuple[int, ...]
    channels: int
    affines: Sequence[np.ndarray]
    voxels: Callable[[], np.ndarray]
    is_placed: bool = True
    slope: float = 1.0
    intercept: float = 0.0
    native: Any = None

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.affines[0][:3, :3], axis=0)
