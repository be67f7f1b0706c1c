"""Between image files and 8-bit pixels, in one way for training, evaluation and prediction."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from expkit.errors import UsageError

Size = tuple[int, int]

# HEIC and JPEG XL need a Pillow plug-in. They are listed so that such photos fail by name instead of being left out.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".jp2", ".pbm", ".pgm", ".ppm", ".pnm", ".tga", ".heic", ".heif", ".jxl"),
)


class UnreadableImage(UsageError):
    """A file cannot be decoded. The message starts with its path."""


def decode(path: str | Path, channels: int, size: Size | None = None) -> np.ndarray:
    """Returns a file's first frame as uint8 [height, width, 1 or 3]: upright, and on white where it is transparent.

    The content decides the format, not the suffix. With `size`, (height, width), the image is scaled to cover that
    size and cropped about its centre.
    """
    try:
        # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles it if it is to be rotated.
        with Path(path).open("rb") as file, Image.open(file) as stored:
            if size:
                # A large JPEG decodes much faster at a reduced scale. Twice the size keeps the final filter effective.
                stored.draft(None, (2 * max(size), 2 * max(size)))
            ImageOps.exif_transpose(stored, in_place=True)
            image = _opaque(_eight_bits(stored)).convert("L" if channels == 1 else "RGB")
    except Image.UnidentifiedImageError:
        raise UnreadableImage(f"{path} is not an image in a format that Pillow reads.") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise anything from OSError to SyntaxError.
        raise UnreadableImage(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    if size and image.size != size[::-1]:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.BICUBIC)
    return np.asarray(image).reshape(image.height, image.width, channels)


def encode_png(pixels: np.ndarray) -> bytes:
    """Returns a PNG file of uint8 [height, width, 1 or 3]."""
    Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scales deep grey images, which Pillow's own conversion would clip."""
    if not image.mode.startswith(("I", "F")):
        return image
    values, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values run from {values.min():g} to {values.max():g}, outside 0 to {white}")
    pixels = np.rint(values * (255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        pixels[values == image.info["transparency"]] = 255
    return Image.fromarray(pixels)


def _opaque(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
