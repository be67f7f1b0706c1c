"""Reads and checks every case once before training, and sums up what a plan needs to know."""

import concurrent.futures
import dataclasses
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from expkit.data.scans import nifti
from expkit.data.scans.cases import Case, words
from expkit.errors import UsageError
from expkit.runtime import console, signals
from expkit.storage import cache, file_index

log = logging.getLogger(__name__)

# Each whole scan in memory can take gigabytes, so few are read at once, however many cores there are.
AT_ONCE = 2

_VERSION = 1
_QUANTILES = 200
_SAMPLED_VOXELS = 2**18
_AIR_HOUNSFIELD = -900
_ANISOTROPY = 3


@dataclasses.dataclass(frozen=True)
class Measures:
    """What one case holds.

    Attributes:
        digest: A hash of its files.
        pixels: A hash of its image's voxels alone, which is equal for copies.
        labels: The values in its mask.
        lowest: Each channel's minimum.
        quantiles: Evenly spaced quantiles of each channel inside the mask, or of all of it if there is no mask. Empty
            for an empty mask.
    """

    digest: str
    pixels: int
    shape: list[int]
    spacing: list[float]
    labels: list[int]
    lowest: list[float]
    quantiles: list[list[float]]
    not_finite: int


def measure_all(cases: Sequence[Case]) -> list[Measures]:
    """Reads only the cases whose files have changed since an earlier call, in any process."""
    found = []
    with concurrent.futures.ThreadPoolExecutor(AT_ONCE) as pool, console.progress("Scans", 0, len(cases)) as show:
        for case, measures in zip(cases, pool.map(_remembered, cases), strict=True):
            found.append(measures)
            if len(measures.lowest) != len(found[0].lowest):
                raise UsageError(
                    f"{case.images[0]} gives {len(measures.lowest)} channel(s), and {cases[0].images[0]} gives "
                    f"{len(found[0].lowest)}."
                )
            show(advance=1)
    if broken := [case for case, measures in zip(cases, found, strict=True) if measures.not_finite]:
        log.warning("NaN and infinity are read as 0 in %d scan(s), such as %s.", len(broken), broken[0].images[0])
    return found


def digest(files: Sequence[Path]) -> str:
    whole = xxhash.xxh3_128()
    for file in files:
        with file.open("rb") as stream:
            while chunk := stream.read(2**22):
                whole.update(chunk)
    return whole.hexdigest()


def summary(cases: Sequence[Measures], channels: Sequence[str]) -> dict[str, Any]:
    """Returns the typical geometry and intensities, by the rules of nnU-Net (Isensee et al., 2021).

    `spacing` is the median, except that an axis of thick slices gets its 10th percentile. It has three significant
    digits, so that the folds of a data set mostly agree, and share their prepared scans. Extents are in millimetres.
    """
    spacings = np.array([case.spacing for case in cases])
    extents = spacings * [case.shape for case in cases]
    spacing = np.median(spacings, axis=0)
    coarsest, others = spacing.argmax(), np.sort(spacing)[1]
    if spacing[coarsest] > _ANISOTROPY * others:
        spacing[coarsest] = max(np.percentile(spacings[:, coarsest], 10), others)
    intensities = []
    for place, name in enumerate(channels):
        pooled = np.concatenate([case.quantiles[place] for case in cases])
        pooled = pooled if pooled.size else np.zeros(1)
        reaches_air = np.median([case.lowest[place] for case in cases]) <= _AIR_HOUNSFIELD
        low, high = np.percentile(pooled, [0.5, 99.5])
        clipped = pooled.clip(low, high)
        figures = {"low": low, "high": high, "mean": clipped.mean(), "deviation": clipped.std() or 1.0}
        is_ct = "ct" in words(name) or (reaches_air and not words(name) & {"mr", "mri", "zscore", "t", "flair", "adc"})
        intensities.append({"is_ct": bool(is_ct), **{key: float(f"{value:.6g}") for key, value in figures.items()}})
    return {
        "spacing": [float(f"{size:.3g}") for size in spacing],
        "median_extent": np.median(extents, axis=0).round(3).tolist(),
        "largest_extent": extents.max(axis=0).round(3).tolist(),
        "intensities": intensities,
    }


def _remembered(case: Case) -> Measures:
    signals.check()
    files = [*case.images, *([case.mask] if case.mask else [])]
    try:
        stamp = file_index.joint_stamp(files)
        key = _VERSION, stamp, bool(case.mask)
        if stamp and (known := cache.read("scan-surveys", key)):
            return Measures(**json.loads(known))
        measures = _measure(case, digest(files))
    except OSError as error:
        raise UsageError(f"{error.filename} cannot be read: {error.strerror}.") from None
    if stamp:
        cache.write("scan-surveys", key, json.dumps(dataclasses.asdict(measures)).encode())
    return measures


def _measure(case: Case, files_digest: str) -> Measures:
    image, header, not_finite = nifti.read_image(case.images)
    mask = nifti.read_mask(case.mask, header) if case.mask else None
    voxels = image.reshape(-1, image.shape[-1]) if mask is None else image[mask > 0]
    sample = voxels[:: len(voxels) // _SAMPLED_VOXELS | 1]
    places = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
    return Measures(
        digest=files_digest,
        pixels=xxhash.xxh3_64_intdigest(image.data),
        shape=list(header.shape),
        spacing=list(header.spacing),
        labels=[] if mask is None else np.unique(mask[mask > 0]).tolist(),
        lowest=image.min(axis=(0, 1, 2)).tolist(),
        quantiles=[np.quantile(channel, places).tolist() if channel.size else [] for channel in sample.T],
        not_finite=not_finite,
    )
