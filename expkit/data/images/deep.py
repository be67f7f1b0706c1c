"""Reads images that 8-bit grey or RGB cannot hold: deeper values, signed ones, or more bands."""

import io
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

_PNG, _TIFF = b"\x89PNG", (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_DEPTH = 24  # The place of that byte in the header.
ORIENTATION, NO_DATA = 274, 42113  # TIFF tags. The second is GDAL's.
_COLOURS = {1: 1, 2: 3}  # The samples of a grey and of an RGB picture, by their photometric code.
_ALPHA = {1, 2}  # Kinds of extra sample.

# How to read a TIFF of several pages. None refuses it.
Pages = Literal["first", "bands"] | None


class Deep(NamedTuple):
    """Upright `values` [height, width, bands], with NaN for no data, and whether the file itself has floats."""

    values: np.ndarray
    is_float: bool


def read(data: bytes, pages: Pages) -> Deep | None:
    """Returns a file's stored values without transparency, or None if it is an ordinary 8-bit picture."""
    if data.startswith(_TIFF):
        return _tiff(data, pages)
    if data.startswith(_PNG):
        return Deep(_png(data), False) if data[_PNG_DEPTH] == 16 else None
    with Image.open(io.BytesIO(data)) as image:
        return Deep(np.asarray(image)[..., None], image.mode == "F") if image.mode.startswith(("I", "F")) else None


def is_stack(data: bytes) -> bool:
    """Whether `data` is a TIFF with several pages that are not known to be bands."""
    if not data.startswith(_TIFF):
        return False
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        return _is_stack(file)


def frames_in(data: bytes) -> int:
    """Counts the frames of an animation. Any other file has one."""
    if data.startswith(_TIFF) or (data.startswith(_PNG) and b"acTL" not in data):
        return 1
    with Image.open(io.BytesIO(data)) as image:
        return getattr(image, "n_frames", 1)


def _png(data: bytes) -> np.ndarray:
    import imagecodecs  # Pillow reads 16-bit colour as 8 bits.

    values = np.atleast_3d(imagecodecs.png_decode(data))
    return values[..., : 1 if values.shape[2] < 3 else 3]


def _band_axis(file: Any) -> int | None:
    """Pages are channels in microscopy. In an array that tifffile has written, the bands are its one shortest axis."""
    series = file.series[0]
    if series.ndim != 3 or file.pages.first.ndim != 2 or series.axes[0] not in "CQ":
        return None
    first, middle, last = series.shape
    return 0 if series.axes[0] == "C" or first < min(middle, last) else 2 if last < min(first, middle) else None


def _is_stack(file: Any) -> bool:
    """Overviews and masks do not count. ImageJ may describe a whole stack in its first page."""
    own = [series for series in file.series if not (series.keyframe.is_reduced or series.keyframe.is_mask)]
    return len(own) > 1 or (file.series[0].size > file.pages.first.size and _band_axis(file) is None)


def _tiff(data: bytes, pages: Pages) -> Deep | None:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page, series = file.pages.first, file.series[0]
        colours = page.samplesperpixel - sum(kind in _ALPHA for kind in page.extrasamples)
        if not pages and _is_stack(file):
            raise ValueError("it has several pages, and dataset.image_folder.pages did not say how to read them")
        is_picture = colours == _COLOURS.get(page.photometric, colours)
        if pages == "bands" and (_is_stack(file) or _band_axis(file)):
            parts = [np.moveaxis(own.asarray(), [own.axes.index(axis) for axis in "YX"], (0, 1)) for own in file.series]
            if any(part.shape[:2] != parts[0].shape[:2] or part.dtype != parts[0].dtype for part in parts):
                raise ValueError("its pages differ in size or depth, so they are no bands")
            values = np.concatenate([part.reshape(*part.shape[:2], -1) for part in parts], axis=2)
        elif pages != "first" and (axis := _band_axis(file)) is not None:
            values = np.moveaxis(series.asarray(), axis, 2)
        elif page.dtype in (np.uint8, np.bool_) and is_picture:
            return None
        else:
            values = page.asarray()
            values = np.atleast_3d(np.moveaxis(values, 0, 2) if page.axes[0] == "S" else values)
            values = values[..., : colours if is_picture else None]
        if values.ndim != 3 or values.dtype.kind not in "iuf":
            raise ValueError(f"it holds {values.dtype} values of the shape {list(values.shape)}")
        is_float = values.dtype.kind == "f"
        if (blank := page.tags.valueof(NO_DATA)) is not None:
            with np.errstate(over="ignore"):
                values = np.where(values.astype(np.float32) == np.float32(blank), np.float32("nan"), values)
        return Deep(upright(values, page.tags.valueof(ORIENTATION, 1)), is_float)


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Undoes an EXIF orientation, from 1 to 8, of an image [height, width, bands]."""
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
