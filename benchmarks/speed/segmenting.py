"""The training speed of `segment.gin` on scans of the hippocampus, or on synthetic ones with the same plan."""

import functools
import os
from pathlib import Path

from benchmarks import segmentation
from benchmarks.speed import pytorch, training
from benchmarks.speed.contest import Baseline, Contest, Lap

SCANS = "EXPKIT_BENCHMARK_HIPPOCAMPUS"  # An environment variable, so that every contender's process has it.
_PATCH, _DEPTH, _LAP = (32, 48, 40), 4, 2


def _write_scans(folder: Path) -> None:
    if SCANS not in os.environ:
        segmentation.write_scans(folder / "scans", 20, _PATCH, structures=2)


def _segment(folder: Path, lap: Lap) -> None:
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    bindings = [
        f"DATA_DIR = {os.environ.get(SCANS, str(folder / 'scans'))!r}",
        f"task.segment.patch_size = {list(_PATCH)}",
        f"task.segment.depth = {_DEPTH}",
        f"Experiment.log_every = {_LAP}",
        "Experiment.eval_data = None",
    ]
    training.train("segment.gin", bindings, folder, lap, _LAP, _LAP)


def _pytorch(layout: str, folder: Path, lap: Lap) -> None:
    arguments = map(str, [layout, _LAP, _DEPTH, *_PATCH])
    pytorch.relay([os.environ[pytorch.PYTHON], "-m", "benchmarks.pytorch.unet", *arguments], _LAP, lap)


CONTESTS = {
    "segment": Contest(
        "`segment.gin` on the hippocampus",
        "steps/s",
        _segment,
        [
            Baseline(name, functools.partial(_pytorch, layout), 1, needs_pytorch=True)
            for name, layout in [("PyTorch", "contiguous_format"), ("PyTorch, channels last", "channels_last_3d")]
        ],
        _write_scans,
    )
}
