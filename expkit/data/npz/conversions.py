"""Converts arrays from common storage formats to the conventions of `DataInfo`.

The argument `where` names the array in error messages.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from expkit.errors import UsageError

Layout = Literal["auto", "channels_last", "channels_first", "features"]

_MAX_CHANNELS = 4
_MAX_CLASSES = 100_000
_CHUNK_VALUES = 2**24
_SAMPLED_IMAGES = 256
_MOST_ROUNDING = 0.03  # Of an image's standard deviation.


def inputs(array: np.ndarray, where: str, layout: Layout, pixel_range: Sequence[float] | None) -> dict[str, np.ndarray]:
    """Returns images as uint8 `image` [examples, height, width, channels], and other data as float32 `features`."""
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{where} must hold numbers, not {array.dtype}.")
    if layout == "features" or (layout == "auto" and array.ndim <= 2):
        if pixel_range is not None:
            raise UsageError(f"{where} has shape {list(array.shape)} and is not read as images: unset pixel_range.")
        with np.errstate(over="ignore"):
            features = array.astype(np.float32, copy=False)
        _require_finite(features, where)
        return {"features": features[:, None] if features.ndim == 1 else features}
    _require_finite(array, where)
    return {"image": _pixels(_channels_last(array, where, layout), where, pixel_range)}


def label_values(array: np.ndarray, where: str) -> tuple[np.ndarray, int]:
    """Returns one integer or string per example, and the number of columns if the labels are one-hot (otherwise 0)."""
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.dtype.kind in "SU" and array.ndim == 1:
        return (np.char.decode(array, "utf-8", "backslashreplace") if array.dtype.kind == "S" else array), 0
    if array.dtype.kind not in "biuf" or array.ndim not in (1, 2):
        raise UsageError(f"{where} must hold one class per example, but is {array.dtype} {list(array.shape)}.")
    if array.ndim == 2:
        one_hot = ((array == 1).sum(1) == 1) & (np.count_nonzero(array, axis=1) == 1)
        if not one_hot.all():
            raise UsageError(
                f"{where} has shape {list(array.shape)}, but row {one_hot.argmin()} is not one-hot. "
                "Soft labels and several labels per example need a data set of your own."
            )
        return array.argmax(1), array.shape[1]
    _require_finite(array, where)
    if array.dtype.kind == "f" and (fractions := array[array != np.rint(array)]).size:
        raise UsageError(f"{where} holds {fractions[0]}, which is no class. Regression needs a data set of your own.")
    if array.size and array.max().item() >= _MAX_CLASSES:
        raise UsageError(f"{where} holds {array.max()}. Number the classes from 0, or save the labels as strings.")
    return array.astype(np.int64), 0


def class_names(labels: dict[str, np.ndarray]) -> list[str]:
    """Returns the class names of several label arrays, keyed by `where`. An integer label is its own class index."""
    parsed = [label_values(array, where) for where, array in labels.items() if array.size]
    if len({values.dtype.kind for values, _ in parsed}) > 1:
        raise UsageError(f"Some of {', '.join(labels)} hold strings and others numbers, so their classes cannot match.")
    if len({width for _, width in parsed if width}) > 1:
        raise UsageError(f"The one-hot labels in {', '.join(labels)} differ in width, so their classes cannot match.")
    if parsed[0][0].dtype.kind == "U":
        return sorted({str(name) for values, _ in parsed for name in np.unique(values)})
    return [str(index) for index in range(max(max(int(values.max()) + 1, width) for values, width in parsed))]


def class_indices(values: np.ndarray, where: str, names: Sequence[str]) -> np.ndarray:
    """Converts the values that `label_values` returned into indices into `names`."""
    if values.dtype.kind == "U":
        distinct, inverse = np.unique(values, return_inverse=True)
        index = {name: place for place, name in enumerate(names)}
        if unknown := [str(name) for name in distinct if name not in index]:
            raise UsageError(f"{where} holds the label {unknown[0]!r}, which class_names lacks.")
        return np.array([index[name] for name in distinct])[inverse]
    if values.min() < 0:
        raise UsageError(
            f"{where} holds the label {values.min()}, but classes are numbered from 0. "
            "If it marks examples without a label, leave those out or set label_key = None."
        )
    if values.max() >= len(names):
        raise UsageError(f"{where} holds the label {values.max()}, but class_names has only {len(names)} names.")
    return values


def _require_finite(array: np.ndarray, where: str) -> None:
    if array.dtype.kind == "f" and array.size and not np.isfinite([array.min(), array.max()]).all():
        example = next(index for index, row in enumerate(array) if not np.isfinite(row).all())
        raise UsageError(f"{where} holds NaN or infinity, first in example {example}.")


def _channels_last(array: np.ndarray, where: str, layout: Layout) -> np.ndarray:
    if array.ndim == 3:
        return array[..., None]
    if array.ndim != 4:
        raise UsageError(
            f"{where} has shape {list(array.shape)}, but images are [examples, height, width] with or without "
            "channels. Set layout = 'features' to take it as it is."
        )
    if layout == "auto":
        first, last = array.shape[1] <= _MAX_CHANNELS, array.shape[3] <= _MAX_CHANNELS
        if first == last:
            raise UsageError(
                f"{where} has shape {list(array.shape)}, which does not show where the channels are. "
                "Set layout to 'channels_last' or 'channels_first'."
            )
        layout = "channels_first" if first else "channels_last"
    return array.transpose(0, 2, 3, 1) if layout == "channels_first" else array


def _pixels(array: np.ndarray, where: str, pixel_range: Sequence[float] | None) -> np.ndarray:
    low, high = float(array.min()), float(array.max())
    found = f"{where} holds {array.dtype} values from {low:g} to {high:g}"
    if pixel_range is None:
        if (pixel_range := _evident_range(array.dtype, low, high)) is None:
            raise UsageError(
                f"{found}, so its scale is not evident. Set pixel_range to the values of black and white, such as "
                "(0, 255) or (-1, 1). Save standardised images as they were before: tasks do their own normalising."
            )
        if array.dtype.kind == "f" and _is_lossy(array, white=pixel_range[1]):
            raise UsageError(
                f"{found}, and 8 bits from 0 to {pixel_range[1]} would lose much of their detail. Set pixel_range "
                "to the values of black and white in all splits, or layout = 'features' to keep every value."
            )
    if len(pixel_range) != 2 or pixel_range[0] >= pixel_range[1]:
        raise UsageError(f"pixel_range must be (black, white) with black below white, not {pixel_range}.")
    black, white = pixel_range
    scale = 255 / (white - black)
    if (low - black) * scale <= -0.5 or (high - black) * scale >= 255.5:
        raise UsageError(f"{found}, outside the pixel_range {tuple(pixel_range)}.")
    if array.dtype == np.uint8 and (black, white) == (0, 255):
        return array
    pixels = np.empty(array.shape, np.uint8)
    rows = max(1, _CHUNK_VALUES // array[0].size)
    for start in range(0, len(array), rows):
        pixels[start : start + rows] = np.rint((array[start : start + rows].astype(np.float64) - black) * scale)
    return pixels


def _is_lossy(array: np.ndarray, white: float) -> bool:
    """Whether rounding would drown the differences within a typical image."""
    sample = array[:: -(-len(array) // _SAMPLED_IMAGES)]
    levels = (image.astype(np.float64) * (255 / white) for image in sample)
    shares = [np.std(own - np.rint(own)) / own.std() for own in levels if np.ptp(own)]
    return bool(shares) and bool(np.median(shares) > _MOST_ROUNDING)


def _evident_range(dtype: np.dtype, low: float, high: float) -> tuple[float, float] | None:
    if dtype.kind in "bf" and low > -1e-3 and high < 1 + 1e-3:  # Resizing leaves rounding errors.
        return 0, 1
    # A low maximum may indicate another scale, such as 0 to 16. uint8 is assumed to be 0 to 255 unless it looks like a
    # binary mask.
    least_white = 2 if dtype == np.uint8 else 128
    if low > -0.5 and (least_white <= high < 255.5 or high == 0):
        return 0, 255
    return None
