"""Converts between image files and 8-bit pixels with Pillow."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from expkit.data.images import deep, jpeg
from expkit.errors import UsageError

Size = tuple[int, int]

# In the `info` of what `picture` returns, the number of pixels that had no data.
FILLED = "filled pixels"

# HEIC and JPEG XL need a Pillow plug-in. They are listed so that such files raise an error that names them, instead of
# being skipped.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".jp2", ".pbm", ".pgm", ".ppm", ".pnm", ".tga", ".heic", ".heif", ".jxl"),
)


class UnreadableImage(UsageError):
    """A file cannot be decoded. The message starts with its path."""


def picture(data: bytes, channels: int, size: Size | None) -> Image.Image:
    """Returns a file's first frame, upright and opaque, as grey or RGB. A JPEG may be reduced to twice `size`."""
    with Image.open(io.BytesIO(jpeg.with_end_marker(data))) as stored:
        if size:
            # A large JPEG decodes much faster at a reduced scale. Keeping at least twice the target size leaves the
            # antialiasing to the final resize.
            stored.draft(None, (2 * max(size), 2 * max(size)))
        blank = getattr(stored, "tag_v2", {}).get(deep.NO_DATA)
        ImageOps.exif_transpose(stored, in_place=True)
        image = stored if blank is None or stored.mode not in ("L", "RGB") else _filled(stored, float(blank))
        return _opaque(_eight_bits(image)).convert("L" if channels == 1 else "RGB")


def explained(path: str | Path, error: Exception) -> Exception:
    """Returns the error to raise for whatever a decoder has raised, which is anything from OSError to SyntaxError."""
    if isinstance(error, MemoryError):
        return error
    if isinstance(error, Image.UnidentifiedImageError):
        return UnreadableImage(f"{path} is not an image in a format that Pillow reads.")
    return UnreadableImage(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.")


def encode_png(pixels: np.ndarray) -> bytes:
    """Encodes uint8 pixels [height, width, 1 or 3] as the bytes of a PNG file."""
    Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scales integer and floating-point greyscale images to 8 bits. Pillow's own conversion would clip them."""
    if not image.mode.startswith(("I", "F")):
        return image
    values, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values run from {values.min():g} to {values.max():g}, outside 0 to {white}")
    levels = np.rint(values * (255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        levels[values == image.info["transparency"]] = 255
    return Image.fromarray(levels)


def _filled(image: Image.Image, blank: float) -> Image.Image:
    """Gives the pixels of an 8-bit GeoTIFF that have no data the mean of the others."""
    values = np.array(image)
    if (is_blank := (np.atleast_3d(values) == blank).all(axis=2)).all():
        raise ValueError("it has no data")
    values[is_blank] = np.rint(values[~is_blank].mean(axis=0))
    filled = Image.fromarray(values)
    filled.info[FILLED] = int(is_blank.sum())
    return filled


def _opaque(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
