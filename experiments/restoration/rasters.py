"""Reads one GeoTIFF of a scene, without letting the values that stand for missing data through."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from expkit.errors import UsageError

log = logging.getLogger(__name__)

# The first row and the one after the last, and the same for columns.
Window = tuple[tuple[int, int], tuple[int, int]]

_ROWS = 256


class Raster:
    """One GeoTIFF. A hole is a value that is the file's nodata, is not finite, or is hidden by a mask or an alpha band.

    Args:
        bands: The number of bands that the model takes. One further alpha band is read as their mask.

    Attributes:
        file: The open dataset of rasterio.
        bands: The numbers of the bands with data, from 1.
    """

    def __init__(self, path: Path, bands: int, stack: contextlib.ExitStack) -> None:
        import rasterio
        from rasterio.enums import ColorInterp, MaskFlags

        with _reading(path):
            # Other drivers can follow references in a file, to other files or to servers.
            self.file: Any = stack.enter_context(rasterio.open(path.absolute(), driver="GTiff"))
        self._has_alpha = self.file.count == bands + 1 and self.file.colorinterp[-1] == ColorInterp.alpha
        self.bands = list(self.file.indexes[: -1 if self._has_alpha else None])
        # GDAL calls any fourth band of bytes alpha. If the model takes it, it is infrared or the like, and no mask.
        self._is_masked = not {MaskFlags.alpha, MaskFlags.all_valid} & set(self.file.mask_flag_enums[0])
        self.holes, self._means = 0, np.zeros(len(self.bands))

    def survey(self) -> None:
        """Counts the holes, and finds the means that fill a tile without any data."""
        sums, counts = np.zeros((2, len(self.bands)))
        for top in range(0, self.file.height, _ROWS):
            values, is_valid = self.read(((top, min(top + _ROWS, self.file.height)), (0, self.file.width)))
            sums += values.sum(axis=(0, 1), dtype=np.float64, where=is_valid)
            counts += is_valid.sum(axis=(0, 1))
        if not counts.all():
            raise UsageError(f"{self.file.name} has no data in its band {counts.argmin() + 1}.")
        self.holes, self._means = int((self.file.height * self.file.width - counts).sum()), sums / counts
        if self.holes:
            log.info("%s lacks %s value(s). The model gets the nearest others.", self.file.name, f"{self.holes:,}")

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Returns the stored values [height, width, bands], and which of them are no holes."""
        with _reading(self.file.name):
            values = self.file.read(self.bands, window=window)
            is_valid = np.isfinite(values)
            if self._is_masked:
                is_valid &= self.file.read_masks(self.bands, window=window) > 0
            if self._has_alpha:
                is_valid &= self.file.read(self.file.count, window=window) > 0
        if self.file.nodata is not None:  # GDAL ignores it in a file that has a mask too.
            is_valid &= values != self.file.nodata
        return np.moveaxis(values, 0, -1), np.moveaxis(is_valid, 0, -1)

    def filled(self, window: Window) -> np.ndarray:
        """Returns the values, with the nearest one of its band in each hole."""
        from scipy import ndimage

        values, is_valid = self.read(window)
        for band in np.flatnonzero(~is_valid.all(axis=(0, 1))):
            if is_valid[..., band].any():
                nearest = ndimage.distance_transform_edt(
                    ~is_valid[..., band], return_distances=False, return_indices=True
                )
                values[..., band] = values[..., band][tuple(nearest)]
            else:
                values[..., band] = self._means[band]
        return values

    def of_bands(self, attribute: str) -> tuple[Any, ...]:
        """Returns an attribute that rasterio has for each band, such as 'scales'."""
        return tuple(getattr(self.file, attribute)[: len(self.bands)])

    def projection(self) -> Any:
        """Returns the CRS without its vertical datum, which an elevation model often has and which moves no pixel."""
        from rasterio.crs import CRS

        parts = self.file.crs.to_dict(projjson=True).get("components") if self.file.crs else None
        return CRS.from_dict(parts[0]) if parts else self.file.crs


@contextlib.contextmanager
def _reading(file: object) -> Iterator[None]:
    from rasterio.errors import RasterioError

    try:
        yield
    except RasterioError as error:
        raise UsageError(f"{file} is truncated, damaged or not a GeoTIFF: {error.__cause__ or error}") from None
