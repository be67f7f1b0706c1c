"""Chooses between 8-bit pixels and the files' own values."""

import logging
from collections.abc import Sequence

import numpy as np

from expkit.data.images.decoder import Decoder
from expkit.data.images.decoding import Size
from expkit.errors import UsageError

log = logging.getLogger(__name__)


def choose_decoder(
    paths: Sequence[str],
    facts: np.ndarray,
    channels: int,
    size: Size | None,
    bands: Sequence[int] | None,
    has_window: bool,
) -> Decoder:
    """Keeps the values if the files are deep, or if bands or a window are set. `facts` covers all splits."""
    rows = np.flatnonzero(facts["height"] > 0)
    is_deep = facts["bands"][rows] > 0
    if not (is_deep.any() or bands or has_window) or not rows.size:
        return Decoder(channels, size)
    formats = np.column_stack([np.where(is_deep, facts["bands"][rows], channels), facts["bits"][rows] > 8])
    if (unlike := (formats != formats[0]).any(axis=1)).any():
        pair = f"{paths[rows[0]]} and {paths[rows[unlike.argmax()]]} differ in their depth or their number of bands"
        if bands or has_window or formats[:, 0].max() > 3:
            raise UsageError(f"{pair}, so their values cannot be compared. Convert the images to one format.")
        log.warning("%s, so all images are read with 8 bits. For full precision, convert them to one format.", pair)
        return Decoder(channels, size)
    stored, is_wide = formats[0].tolist()
    if bands and max(bands) >= stored:
        raise UsageError(f"dataset.image_folder.bands has {max(bands)}, but the {stored} band(s) count from 0.")
    kept = len(bands) if bands else stored
    if channels == 1 and kept not in (1, 3):
        raise UsageError(f"dataset.image_folder.channels is 1, and the images have {kept} bands. Choose with `bands`.")
    own = channels if kept in (1, 3) else kept
    return Decoder(own, size, stored, tuple(bands) if bands else None, not is_wide)
