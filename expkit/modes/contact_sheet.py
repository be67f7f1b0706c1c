"""A picture of labelled training examples as the network sees them, which `--mode=check` keeps."""

import io
import logging
import math
import warnings
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from expkit import data
from expkit.runs import naming
from expkit.storage import atomic
from expkit.training.loop import Loop

log = logging.getLogger(__name__)

_MOST = 32
_COLUMNS = 8
_LONGEST_CAPTION = 28


def write(loop: Loop) -> None:
    """Writes the task's previews of the first batch to runs/checks/, if it has any."""
    datasets, info = loop.session.datasets, loop.session.built.data
    if not (previews := loop.stepper.preview()):
        return
    with data.reading(datasets.training):
        labels = next(iter(datasets.training_batches(0, tf.distribute.InputContext()))).get("label")
    count = len(next(iter(previews.values())))
    has_labels = labels is not None and info.class_names and len(labels) == count
    captions = [_caption(label, info) for label in labels.numpy()] if has_labels else [""] * count
    path = naming.ROOT / "checks" / f"{naming.default_directory(loop.session.provenance.spec).path.name}.png"
    try:
        atomic.write_bytes(path, _drawn(previews, captions))
        log.info("Examples as the network sees them: %s", path.absolute())
    except OSError as error:
        log.warning("The picture of examples cannot be written to %s: %s.", path.absolute(), error.strerror)


def _caption(label: np.ndarray, info: data.DataInfo) -> str:
    kind = info.facts.get("target", {}).get("kind")
    if kind == "values":
        return ", ".join(f"{name} {value:.4g}" for name, value in zip(info.class_names, label, strict=True))
    if kind == "labels":
        return " | ".join(info.class_names[index] for index in np.flatnonzero(label)) or "(none)"
    return info.class_names[label] if label.ndim == 0 and label.dtype.kind in "iu" else ""


def _drawn(previews: Mapping[str, np.ndarray], captions: list[str]) -> bytes:
    from matplotlib.figure import Figure  # It takes a second to import.

    tiles = [
        (images[row], caption[:_LONGEST_CAPTION] + (f"\n{name}" if len(previews) > 1 else ""))
        for row, caption in enumerate(captions[: max(1, _MOST // len(previews))])
        for name, images in previews.items()
        if row < len(images)
    ]
    rows = math.ceil(len(tiles) / _COLUMNS)
    figure = Figure(figsize=(1.6 * _COLUMNS, 1.9 * rows))
    for place, (image, title) in enumerate(tiles, 1):
        axes = figure.add_subplot(rows, _COLUMNS, place)
        shown = np.nan_to_num(image).clip(0, 1)
        axes.imshow(shown if shown.shape[-1] == 3 else shown[..., 0], "gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set_title(title, fontsize=8, parse_math=False)
        axes.set_axis_off()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # The font lacks some scripts.
        figure.savefig(png := io.BytesIO(), format="png", dpi=100, bbox_inches="tight")
    return png.getvalue()
