"""Decodes ordinary JPEG files with a fraction of Pillow's overhead, and at a reduced scale where that suffices."""

import io

import numpy as np
import simplejpeg
from PIL import Image

from expkit.data.images.deep import ORIENTATION, upright

_START, _END, _SCAN = b"\xff\xd8\xff", b"\xff\xd9", 0xDA


def is_jpeg(data: bytes) -> bool:
    return data.startswith(_START)


def with_end_marker(data: bytes) -> bytes:
    """Adds the end marker to a JPEG that lacks nothing else. Any other file is returned as it is."""
    if not is_jpeg(data) or data.endswith(_END):
        return data
    try:
        simplejpeg.decode_jpeg(data + _END, "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError:
        return data
    return data + _END


def size(data: bytes) -> tuple[int, int]:
    """Returns the upright height and width."""
    height, width, *_ = simplejpeg.decode_jpeg_header(data, strict=False)
    return (width, height) if _orientation(data) > 4 else (height, width)


def pixel_data(data: bytes) -> bytes:
    """Returns the compressed pixels, without the metadata before them and the marker after them."""
    return data[_first_scan(data) :].removesuffix(_END) or data


def _first_scan(data: bytes) -> int:
    place = 2
    while place + 4 < len(data) and data[place] == 0xFF and data[place + 1] != _SCAN:
        place += 1 if data[place + 1] == 0xFF else 2 + int.from_bytes(data[place + 2 : place + 4])
    return place


def decode(data: bytes, channels: int, least: tuple[int, int] | None) -> np.ndarray | None:
    """Returns upright uint8 pixels [height, width, channels], or None if the file is unusual or damaged.

    Given the `least` height and width that are needed, it decodes at a half, a quarter or an eighth if that covers
    them. libjpeg averages over the pixels that it leaves out.
    """
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        if colours in ("CMYK", "YCCK") or height * width > (Image.MAX_IMAGE_PIXELS or height * width):
            return None
        orientation, factor = _orientation(data), 1
        if least:
            rows, columns = least[::-1] if orientation > 4 else least
            while factor < 8 and height >= 2 * factor * rows and width >= 2 * factor * columns:
                factor *= 2
        pixels = simplejpeg.decode_jpeg(
            data if data.endswith(_END) else data + _END,
            "GRAY" if channels == 1 else "RGB",
            min_height=-(-height // factor) if factor > 1 else 0,
            min_width=-(-width // factor) if factor > 1 else 0,
        )
    except (ValueError, OSError, SyntaxError):
        return None
    return pixels if orientation == 1 else upright(pixels, orientation)


def _orientation(data: bytes) -> int:
    head = data[: _first_scan(data)]
    if b"Exif\0" not in head and b"tiff:Orientation" not in head:
        return 1
    with Image.open(io.BytesIO(data)) as image:
        found = image.getexif().get(ORIENTATION, 1)
    return found if found in range(1, 9) else 1
