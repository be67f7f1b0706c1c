"""The 2D pictures of nnU-Net's layout. Each is one slice with pixels of 1 mm, whose columns run left to right."""

from pathlib import Path

import numpy as np
from PIL import Image

from expkit.data.images import decoding, deep
from expkit.data.scans.formats.stored import Stored
from expkit.errors import UsageError

SUFFIXES = (".png", ".bmp", ".tif", ".tiff")


def read(path: Path, is_mask: bool) -> Stored:
    try:
        values = _values(path, is_mask)
    except Exception as error:
        raise decoding.explained(path, error) from None
    if is_mask and values.shape[2] > 1:
        colours = values[..., : 3 if values.shape[2] > 2 else 1]
        if (colours != colours[..., :1]).any():
            raise UsageError(f"{path} has colours. A mask is grey or has a palette, with a number for each structure.")
        values = values[..., :1]
    voxels = values.swapaxes(0, 1)[:, :, None]
    top_down = np.diag([1.0, -1.0, 1.0, 1.0])
    return Stored(path, voxels.shape[:3], voxels.shape[3], [top_down], lambda: voxels, is_placed=False)


def write(path: Path, labels: np.ndarray, like: Stored, note: str) -> None:
    Image.fromarray(np.ascontiguousarray(labels[..., 0].T)).save(path)


def _values(path: Path, is_mask: bool) -> np.ndarray:
    """Returns [height, width, channels] as stored. As in nnU-Net, alpha is a channel. A mask's palette is ignored."""
    data = path.read_bytes()
    stored = None if (is_stack := deep.is_stack(data)) else deep.read(data, None)
    if is_stack or (stored and stored.values.shape[2] > 4):
        raise ValueError("it has several pages, and no spacing between them. Save a volume as NIfTI or NRRD")
    if stored:
        return stored.values
    with Image.open(path) as image:
        values = np.asarray(image.convert("RGB") if image.mode == "P" and not is_mask else image)
    return np.atleast_3d(values != 0 if values.dtype == bool else values)  # Pillow's True has all bits set.
