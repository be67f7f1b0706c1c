"""Segments a whole scan in its own grid, with one model or several."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from expkit.data.scans import resampling, volumes
from expkit.errors import RunError
from expkit.evaluation import windows
from expkit.experiments.medical.segmentation.plan import Plan
from expkit.experiments.medical.segmentation.targets import Targets


@dataclasses.dataclass(frozen=True)
class Segmenter:
    """A model and its plan. `serve` is `Task.serve` for arrays."""

    plan: Plan
    targets: Targets
    serve: Callable[..., dict[str, np.ndarray]]
    overlap: float
    batch_size: int

    def probabilities(self, files: Sequence[Path]) -> Iterator[np.ndarray]:
        """Yields [y, z, classes] for each x of the scan's own grid. They are never all in memory."""
        grid, size = self.plan.grid, self.plan.patch_size
        image, header = grid.resampled(files)

        def predict(corners: Sequence[windows.Corner]) -> np.ndarray:
            found = self.serve(image=np.stack([grid.box(image, corner, size) for corner in corners]))["probabilities"]
            if not np.isfinite(found).all():  # Otherwise they would pass for background.
                raise RunError("The model's probabilities are not finite. Choose a checkpoint from before it diverged.")
            return found

        shape = image.shape[:3]
        axes = [windows.starts(side, window, self.overlap) for side, window in zip(shape, size, strict=True)]
        planes = windows.blended(predict, shape, size, axes, self.batch_size)
        yield from resampling.resized(planes, shape[0], header.shape)


def classes_of(files: Sequence[Path], segmenters: Sequence[Segmenter], scratch: Path | None = None) -> np.ndarray:
    """Returns uint8 [x, y, z]: the classes that the mean probabilities give.

    Each fold has its own plan, so models are averaged in the scan's grid. They take turns, and their sum waits in a
    temporary file in `scratch`.
    """
    shape = volumes.Header.read(files[0]).shape
    classes = np.empty(shape, np.uint8)
    with tempfile.TemporaryFile(dir=scratch) as sums:
        for turn, segmenter in enumerate(segmenters):
            for x, plane in enumerate(segmenter.probabilities(files)):
                if turn:
                    sums.seek(x * plane.nbytes)
                    plane = plane + np.frombuffer(sums.read(plane.nbytes), np.float32).reshape(plane.shape)
                if turn == len(segmenters) - 1:
                    classes[x] = segmenter.targets.classes(plane / len(segmenters))
                else:
                    sums.seek(x * plane.nbytes)
                    sums.write(plane.tobytes())
    return classes
