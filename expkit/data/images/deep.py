"""Reads images that 8-bit grey or RGB cannot hold: deeper values, signed ones, or more bands."""

import io

import numpy as np
from PIL import Image

_PNG, _TIFF = b"\x89PNG", (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_DEPTH = 24  # The place of that byte in the header.
ORIENTATION, _NO_DATA = 274, 42113  # TIFF tags. The second is GDAL's.
_COLOURS = {1: 1, 2: 3}  # The samples of a grey and of an RGB picture, by their photometric code.
_ALPHA = {1, 2}  # Kinds of extra sample.


def read(data: bytes) -> np.ndarray | None:
    """Returns a file's stored values, upright, as [height, width, bands], or None if it is an ordinary 8-bit picture.

    Transparency is ignored. Where a GeoTIFF declares that it has no data, the values are NaN.
    """
    if data.startswith(_TIFF):
        return _tiff(data)
    if data.startswith(_PNG):
        return _png(data) if data[_PNG_DEPTH] == 16 else None
    with Image.open(io.BytesIO(data)) as image:
        return np.asarray(image)[..., None] if image.mode.startswith(("I", "F")) else None


def _png(data: bytes) -> np.ndarray:
    import imagecodecs  # Pillow reads 16-bit colour as 8 bits.

    values = np.atleast_3d(imagecodecs.png_decode(data))
    return values[..., : 1 if values.shape[2] < 3 else 3]


def _tiff(data: bytes) -> np.ndarray | None:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page, series = file.pages.first, file.series[0]
        colours = page.samplesperpixel - sum(kind in _ALPHA for kind in page.extrasamples)
        # Bands may also be stored as pages: channels in microscopy, or any axis of an array that tifffile has written.
        has_paged_bands = series.ndim == 3 and page.ndim == 2 and series.axes[0] in "CQ"
        is_picture = colours == _COLOURS.get(page.photometric, colours)
        if page.dtype in (np.uint8, np.bool_) and is_picture and not has_paged_bands:
            return None
        if has_paged_bands:
            values = series.asarray()
            values = (
                values if series.axes[0] == "Q" and values.shape[2] < values.shape[0] else np.moveaxis(values, 0, 2)
            )
        else:
            values = page.asarray()
            values = np.atleast_3d(np.moveaxis(values, 0, 2) if page.axes[0] == "S" else values)
            values = values[..., : colours if is_picture else None]
        if values.ndim != 3 or values.dtype.kind not in "iuf":
            raise ValueError(f"it holds {values.dtype} values of the shape {list(values.shape)}")
        if (blank := page.tags.valueof(_NO_DATA)) is not None:
            values = np.where(values.astype(np.float32) == np.float32(blank), np.float32("nan"), values)
        return upright(values, page.tags.valueof(ORIENTATION, 1))


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Undoes an EXIF orientation, from 1 to 8, of an image [height, width, bands]."""
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
