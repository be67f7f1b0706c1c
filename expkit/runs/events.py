"""Writes TensorBoard's event files."""

import hashlib
import io
import socket
import textwrap
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.plugins.histogram.summary_v2 import histogram_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from expkit.storage import atomic

_MOST_IMAGES = 8


class Events:
    """One event file. Unlike `tf.summary` it writes at once, so a kill loses nothing and a failed write is raised."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{uuid.uuid4().hex[:6]}"
        self._writer = RecordWriter((folder / name).open("wb"))
        self._write(0, file_version="brain.Event:2")

    def close(self) -> None:
        self._writer.close()

    def restart(self, step: int) -> None:
        """Tells TensorBoard to forget what earlier files hold for `step` and later."""
        self._write(step, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))

    def scalars(self, step: int, numbers: Mapping[str, float]) -> None:
        values = [summary_pb2.Summary.Value(tag=tag, simple_value=value) for tag, value in numbers.items()]
        self._write(step, summary=summary_pb2.Summary(value=values))

    def text(self, step: int, tag: str, text: str) -> None:
        # TensorBoard renders Markdown, in which an indented block stays as it is written.
        self._write(step, summary=text_pb(tag, textwrap.indent(text, "    ")))

    def histogram(self, step: int, tag: str, values: np.ndarray) -> None:
        values = np.asarray(values, np.float64)
        self._write(step, summary=histogram_pb(tag, values[np.isfinite(values)]))

    def images(self, step: int, tag: str, images: np.ndarray) -> None:
        """Shows the first of `images`, [count, height, width, 1 or 3] in [0, 1], side by side."""
        strip = np.concatenate(list(images[:_MOST_IMAGES].astype(np.float32)), axis=1)
        pixels = np.rint(255 * np.nan_to_num(strip).clip(0, 1)).astype(np.uint8)
        Image.fromarray(pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0]).save(png := io.BytesIO(), "PNG")
        self.pictures(step, {f"{tag}.png": png.getvalue()})

    def pictures(self, step: int, files: Mapping[str, bytes]) -> None:
        """Shows those of `files` that are PNG images."""
        for name, content in files.items():
            if name.endswith(".png"):
                width, height = Image.open(io.BytesIO(content)).size
                image = summary_pb2.Summary.Image(height=height, width=width, encoded_image_string=content)
                value = summary_pb2.Summary.Value(tag=name.removesuffix(".png"), image=image)
                self._write(step, summary=summary_pb2.Summary(value=[value]))

    def summary(self, step: int, summary: summary_pb2.Summary) -> None:
        self._write(step, summary=summary)

    def graph(self, graph: Any) -> None:
        self._write(0, graph_def=graph.as_graph_def().SerializeToString())

    def _write(self, step: int, **content: Any) -> None:
        self._writer.write(event_pb2.Event(wall_time=time.time(), step=step, **content).SerializeToString())
        self._writer.flush()


def write_alone(folder: Path, summary: summary_pb2.Summary) -> None:
    """Makes `summary` the folder's only event. The file is named by its content, and left alone if it is there."""
    RecordWriter(content := io.BytesIO()).write(event_pb2.Event(summary=summary).SerializeToString(deterministic=True))
    path = folder / f"events.out.tfevents.{hashlib.sha256(content.getvalue()).hexdigest()[:16]}"
    for earlier in set(folder.glob("events.out.tfevents.*")) - {path}:
        earlier.unlink()
    if not path.exists():
        with atomic.staged(path) as draft:
            draft.write_bytes(content.getvalue())
