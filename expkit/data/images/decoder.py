"""How one run turns its image files into arrays, in training, evaluation and prediction alike."""

import dataclasses
import functools
import importlib.metadata
from collections.abc import Mapping
from typing import Any

import numpy as np

from expkit.data.images import decoding, deep, jpeg, resizing
from expkit.data.images.decoding import Size

_LIBRARIES = ("pillow", "simplejpeg", "opencv-python-headless", "tifffile", "imagecodecs")


@dataclasses.dataclass(frozen=True)
class Decoder:
    """It is stored as `DataInfo.facts['decoder']`.

    Attributes:
        size: The (height, width) that images are scaled to cover and are cropped to, or None.
        stored_bands: How many bands the files have, if their values are kept as float32. 0 gives uint8 pixels.
        bands: The bands to keep of those, or None for all.
        is_eight_bit: Whether those values have 8 bits. They cannot be compared with deeper ones.
    """

    channels: int
    size: Size | None
    stored_bands: int = 0
    bands: tuple[int, ...] | None = None
    is_eight_bit: bool = True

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
        """All that decides the result for given bytes."""
        return repr((self, _versions()))

    def __call__(self, path: str, data: bytes | None = None) -> np.ndarray:
        """Returns [height, width, channels] from the file, or from its `data`. Raises `UnreadableImage`."""
        try:
            data = read_file(path) if data is None else data
            values = self._values(data) if self.stored_bands else self._pixels(data)
        except Exception as error:
            raise decoding.explained(path, error) from None
        values = resizing.fitted(values, self.size) if self.size else values
        return values.repeat(self.channels, 2) if values.shape[2] < self.channels else values

    def _pixels(self, data: bytes) -> np.ndarray:
        pixels = jpeg.decode(data, self.channels, self.size) if jpeg.is_jpeg(data) else None
        if pixels is None:
            pixels = np.atleast_3d(np.asarray(decoding.picture(data, self.channels, self.size)))
        return pixels

    def _values(self, data: bytes) -> np.ndarray:
        values = deep.read(data)
        if values is None:
            values = np.atleast_3d(np.asarray(decoding.picture(data, 1 if self.stored_bands == 1 else 3, None)))
        if (values.dtype == np.uint8) != self.is_eight_bit and not np.isnan(values).any():
            raise ValueError(f"it has {values.dtype} values, unlike the training images")
        if values.shape[2] != self.stored_bands:
            raise ValueError(f"it has {values.shape[2]} band(s), and the training images have {self.stored_bands}")
        values = (values[..., list(self.bands)] if self.bands else values).astype(np.float32)
        return values.mean(axis=2, keepdims=True) if values.shape[2] > self.channels else values


def read_file(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - For a small image, a Path costs as much as the read.
        return file.readall()


@functools.cache
def _versions() -> list[str]:
    return list(map(importlib.metadata.version, _LIBRARIES))
