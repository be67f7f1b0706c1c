"""Reads and checks every case once before training, and sums up what a plan needs to know."""

import collections
import concurrent.futures
import dataclasses
import itertools
import json
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from expkit.data.scans import formats, volumes
from expkit.data.scans.cases import Case, words
from expkit.errors import UsageError
from expkit.runtime import console, signals
from expkit.storage import cache, file_index

log = logging.getLogger(__name__)

# Each whole scan in memory can take gigabytes, so few are read at once, however many cores there are.
AT_ONCE = 2

_VERSION = 2
_QUANTILES = 200
_SAMPLED_VOXELS = 2**18
_AIR_HOUNSFIELD = -900
_ANISOTROPY = 3
_NOT_CT = {"mr", "mri", "t", "flair", "adc", "dwi", "phase", "ph", "fieldmap", "qsm", "pet", "non", "nonct", "zscore"}


@dataclasses.dataclass(frozen=True)
class Measures:
    """What one case holds.

    Attributes:
        digest: A hash of its files.
        pixels: A hash of its image's voxels alone, which is equal for copies.
        labels: The values in its mask.
        sides: For each label, the mean and the standard deviation of its voxels' places from left to right.
        filled: The share of the scan that the box around its non-zero voxels takes.
        is_placed: Whether its image says where it lies.
        lowest: Each channel's minimum.
        quantiles: Evenly spaced quantiles of each channel inside the mask, or of all of it if there is no mask. Empty
            for an empty mask.
    """

    digest: str
    pixels: int
    shape: list[int]
    spacing: list[float]
    labels: list[int]
    sides: list[list[float]]
    filled: float
    is_placed: bool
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


def digest(scans: Sequence[Path]) -> str:
    whole = xxhash.xxh3_128()
    for file in _files_of(scans):
        with file.open("rb") as stream:
            while chunk := stream.read(2**22):
                whole.update(chunk)
    return whole.hexdigest()


def summary(cases: Sequence[Measures], channels: Sequence[str], is_nnunet: bool) -> dict[str, Any]:
    """Returns the typical geometry and intensities, by the rules of nnU-Net (Isensee et al., 2021).

    `spacing` is the median, except that an axis of thick slices gets its 10th percentile. It has three significant
    digits, so that the folds of a data set mostly agree, and share their prepared scans. Extents are in millimetres.
    With `is_nnunet`, a channel's name alone says whether it is CT.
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
        seems_ct = (reaches_air and not words(name) & _NOT_CT) or ("ct" in words(name) and "non" not in words(name))
        is_ct = name.casefold() == "ct" if is_nnunet else seems_ct
        intensities.append({"is_ct": bool(is_ct), **{key: float(f"{value:.6g}") for key, value in figures.items()}})
    return {
        "spacing": [float(f"{size:.3g}") for size in spacing],
        "median_extent": np.median(extents, axis=0).round(3).tolist(),
        "largest_extent": extents.max(axis=0).round(3).tolist(),
        "intensities": intensities,
        "is_mostly_zero": bool(np.median([case.filled for case in cases]) < 0.75),
        "side_by_side": _side_by_side(cases),
    }


def _side_by_side(cases: Sequence[Measures]) -> list[list[int]]:
    """Returns the pairs of labels of which the first lies to the left of the second in nearly all cases with both."""
    both, apart = collections.Counter[tuple[int, int]](), collections.Counter[tuple[int, int]]()
    for case in cases:
        for (one, left), (other, right) in itertools.permutations(zip(case.labels, case.sides, strict=True), 2):
            both[one, other] += 1
            apart[one, other] += left[0] + left[1] < right[0] - right[1]
    return [list(pair) for pair, count in sorted(both.items()) if apart[pair] >= 0.8 * count]


def _files_of(scans: Sequence[Path]) -> list[Path]:
    return [file for scan in scans for file in formats.parts(scan)]


def _remembered(case: Case) -> Measures:
    signals.check()
    files = [*case.images, *([case.mask] if case.mask else [])]
    try:
        stamp = file_index.joint_stamp(_files_of(files))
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
    image, header, not_finite = volumes.read_image(case.images)
    mask = volumes.read_mask(case.mask, header) if case.mask else None
    voxels = image.reshape(-1, image.shape[-1]) if mask is None else image[mask > 0]
    sample = voxels[:: len(voxels) // _SAMPLED_VOXELS | 1]
    places = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
    labels = [] if mask is None else np.unique(mask[mask > 0]).tolist()
    used = [np.flatnonzero(image.any(axis=others)) for others in ((1, 2, 3), (0, 2, 3), (0, 1, 3))]
    return Measures(
        digest=files_digest,
        pixels=xxhash.xxh3_64_intdigest(image.data),
        shape=list(header.shape),
        spacing=list(header.spacing),
        labels=labels,
        sides=[] if mask is None else _sides(mask, labels),
        filled=math.prod(int(np.ptp(own)) + 1 if own.size else 0 for own in used) / math.prod(header.shape),
        is_placed=header.stored.is_placed,
        lowest=image.min(axis=(0, 1, 2)).tolist(),
        quantiles=[np.quantile(channel, places).tolist() if channel.size else [] for channel in sample.T],
        not_finite=not_finite,
    )


def _sides(mask: np.ndarray, labels: list[int]) -> list[list[float]]:
    counts = np.array([np.bincount(np.searchsorted(labels, plane[plane > 0]), minlength=len(labels)) for plane in mask])
    shares, places = counts / counts.sum(axis=0), np.arange(len(mask))[:, None]
    means = (shares * places).sum(axis=0)
    return np.column_stack([means, np.sqrt((shares * (places - means) ** 2).sum(axis=0))]).tolist()
