"""How one run turns its image files into arrays, in training, evaluation and prediction alike."""

import dataclasses
import functools
import importlib.metadata
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from expkit.data.images import decoding, deep, jpeg
from expkit.data.images.decoding import Size
from expkit.errors import UsageError

# Images are decoded in parallel already, and a pool of threads would not survive a fork.
cv2.setNumThreads(0)

_LIBRARIES = ("pillow", "simplejpeg", "opencv-python-headless", "tifffile", "imagecodecs")


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Turns an image file into an array. Its settings are stored as `DataInfo.facts['decoder']`.

    Attributes:
        size: The (height, width) that images are scaled to cover and are cropped to, or None.
        stored_bands: How many bands the files have, if their values are kept as float32. 0 gives uint8 pixels.
        bands: The bands to keep of those, or None for all.
        is_eight_bit: Whether the stored values have 8 bits. Their scale is not that of deeper files.
        is_float: Whether the files have floating-point values, whose scale is not that of integers. None takes both.
        scales_deep: Whether uint8 pixels are also made from deep files, by their type's range.
    """

    channels: int
    size: Size | None
    stored_bands: int = 0
    bands: tuple[int, ...] | None = None
    is_eight_bit: bool = True
    is_float: bool | None = None
    scales_deep: bool = False
    pages: deep.Pages = None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Decoder":
        fields: dict[str, Any] = {name: tuple(own) if isinstance(own, list) else own for name, own in stored.items()}
        return cls(**fields)

    def as_json(self) -> dict[str, Any]:
        return {name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items()}

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32 if self.stored_bands else np.uint8)

    @property
    def identity(self) -> str:
        """The settings and library versions that decide the pixels, as a cache key."""
        return repr((self, _versions()))

    def __call__(self, path: str, data: bytes | None = None) -> np.ndarray:
        """Returns [height, width, channels] from the file, or from its `data`. Raises `UnreadableImage`."""
        try:
            data = read_file(path) if data is None else data
            values = self._values(data) if self.stored_bands else self._pixels(data)
        except Exception as error:
            raise decoding.explained(path, error) from None
        if self.size and self.stored_bands and (is_missing := np.isnan(values)).any():
            # Otherwise one NaN would spread to every pixel that it touches.
            shares = _fitted((~is_missing).astype(np.float32), self.size)
            values = _fitted(np.nan_to_num(values), self.size) / np.where(shares > 0, shares, np.float32("nan"))
        elif self.size:
            values = _fitted(values, self.size)
        return values.repeat(self.channels, 2) if values.shape[2] < self.channels else values

    def _pixels(self, data: bytes) -> np.ndarray:
        pixels = jpeg.decode(data, self.channels, self.size) if jpeg.is_jpeg(data) else None
        if pixels is None:
            if not jpeg.is_jpeg(data) and deep.read(data, self.pages) and not self.scales_deep:
                raise ValueError("it has more bits or bands than the training images, which are 8-bit grey or RGB")
            pixels = np.atleast_3d(np.asarray(decoding.picture(data, self.channels, self.size)))
        return pixels

    def _values(self, data: bytes) -> np.ndarray:
        values, is_float = deep.read(data, self.pages) or (
            np.atleast_3d(np.asarray(decoding.picture(data, 1 if self.stored_bands == 1 else 3, None))),
            False,
        )
        has_other_bits = (values.dtype == np.uint8) != self.is_eight_bit and not np.isnan(values).any()
        if has_other_bits or self.is_float not in (None, is_float):
            raise ValueError(f"it has {values.dtype} values, unlike the training images")
        if values.shape[2] != self.stored_bands:
            raise ValueError(f"it has {values.shape[2]} band(s), and the training images have {self.stored_bands}")
        values = (values[..., list(self.bands)] if self.bands else values).astype(np.float32)
        values[np.isinf(values)] = np.nan
        if np.isnan(values).all(axis=(0, 1)).any():
            raise ValueError("it has only NaN or no data, in one band or in all")
        return values.mean(axis=2, keepdims=True) if values.shape[2] > self.channels else values


def decode(path: str | Path, channels: int, size: Size | None = None) -> np.ndarray:
    """Returns an image file's first frame as uint8 [height, width, channels], exactly as `dataset.image_folder` does.

    The format is detected from the file's contents, not its suffix. The EXIF orientation is applied, and transparent
    areas are composited on white. 16-bit and floating-point greyscale images are scaled to 8 bits, from the ranges 0 to
    65535 and 0 to 1, as with `full_precision = False`. Raises `UnreadableImage`, a `UsageError`, if the file cannot be
    read or decoded.

    Args:
        path: The image file.
        channels: 1 to convert the image to greyscale, or 3 to convert it to RGB.
        size: The (height, width) of the result. The image is centre-cropped to that aspect ratio and resized with
            antialiasing. None keeps the original size.
    """
    return np.array(Decoder(channels, size and (size[0], size[1]), scales_deep=True, pages="first")(str(path)))


def choose_decoder(
    plain: Decoder, paths: Sequence[str], facts: np.ndarray, bands: Sequence[int] | None, has_window: bool, skips: bool
) -> Decoder:
    """Keeps the values if the files are deep, or if bands or a window are set. `facts` covers all splits.

    Args:
        plain: The decoder for 8-bit pictures.
        skips: Whether the caller leaves out the files that the decoder refuses, which are those of the rarer formats.
    """
    rows, channels = np.flatnonzero(facts["height"] > 0), plain.channels
    is_deep = facts["bands"][rows] > 0
    if not (is_deep.any() or bands or has_window) or not rows.size:
        return plain
    counts = np.where(is_deep, facts["bands"][rows], channels)
    formats = np.column_stack([counts, facts["bits"][rows] > 8, facts["is_float"][rows]])
    kinds, sizes = np.unique(formats, axis=0, return_counts=True)
    is_usual = (formats == kinds[sizes.argmax()]).all(axis=1)
    if not (is_usual.all() or skips):
        raise UsageError(
            f"{np.sum(~is_usual):,} of {len(rows):,} images, such as {paths[rows[is_usual.argmin()]]}, differ in their "
            f"depth or their number of bands from the others, such as {paths[rows[is_usual.argmax()]]}. "
            "Convert them, or leave them out with dataset.image_folder.skip_unreadable = True. If "
            "every file uses its type's whole range, dataset.image_folder.full_precision = False reads all with 8 bits."
        )
    if not (is_deep[is_usual].any() or bands or has_window):
        return plain
    stored, is_wide, is_float = kinds[sizes.argmax()].tolist()
    if bands and max(bands) >= stored:
        raise UsageError(f"dataset.image_folder.bands has {max(bands)}, but the {stored} band(s) count from 0.")
    kept = len(bands) if bands else stored
    if channels == 1 and kept not in (1, 3):
        raise UsageError(f"dataset.image_folder.channels is 1, and the images have {kept} bands. Choose with `bands`.")
    own = channels if kept in (1, 3) else kept
    return Decoder(
        own, plain.size, stored, tuple(bands) if bands else None, not is_wide, bool(is_float), pages=plain.pages
    )


def read_file(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - For a small image, a Path costs as much as the read.
        return file.readall()


@functools.cache
def _versions() -> list[str]:
    return list(map(importlib.metadata.version, _LIBRARIES))


def _fitted(image: np.ndarray, size: Size) -> np.ndarray:
    """Crops the centre of [height, width, channels] to the aspect ratio of `size`, and resizes it to that.

    To shrink it by half or more, each pixel is the mean over its area. For less, the image is blurred in proportion
    and then interpolated.
    """
    height, width, channels = image.shape
    if (height, width) == size:
        return image
    scale = min(height / size[0], width / size[1])
    rows, columns = (max(1, round(side * scale)) for side in size)
    top, left = (height - rows) // 2, (width - columns) // 2
    centre = image[top : top + rows, left : left + columns]
    if channels <= 4:
        return _resized(centre, size, scale).reshape(*size, channels)
    return np.stack([_resized(centre[..., band], size, scale) for band in range(channels)], 2)


def _resized(image: np.ndarray, size: Size, scale: float) -> np.ndarray:
    if 1 < scale < 2:  # Here the mean over areas would take longer than decoding the image.
        image = cv2.GaussianBlur(image, (3, 3), math.sqrt(scale**2 - 1) / 2)
    return cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA if scale >= 2 else cv2.INTER_LINEAR)
