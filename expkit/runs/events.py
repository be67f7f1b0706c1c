"""Writes TensorBoard's event files, and takes out of them what no longer holds."""

import functools
import hashlib
import io
import socket
import struct
import textwrap
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from PIL import Image
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.plugins.histogram.summary_v2 import histogram_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util import tensor_util

from expkit.storage import atomic

_MOST_IMAGES = 8
_FILES = "events.out.tfevents.*"


class Events:
    """One event file. Unlike `tf.summary` it writes at once, so a kill loses nothing and a failed write is raised."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{uuid.uuid4().hex[:6]}"
        self._path = folder / name
        self._write(0, file_version="brain.Event:2")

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
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:  # Opened each time, since `drop` may have replaced it.
            RecordWriter(file).write(event_pb2.Event(wall_time=time.time(), step=step, **content).SerializeToString())


def drop(folder: Path, is_outdated: Callable[[int, str], bool], before: Callable[[Path], object] = id) -> None:
    """Removes the values for whose step and tag `is_outdated` holds. TensorBoard has no way to be told that.

    Args:
        before: Is called with each file that is about to change.
    """
    for path in sorted(folder.glob(_FILES)):
        if any(is_outdated(event.step, value.tag) for event, _ in _read(path) for value in event.summary.value):
            before(path)
            _replace(path, (_without(event, record, is_outdated) for event, record in _read(path)))


def put_in_order(folder: Path) -> None:
    """Sorts the values by step, and keeps the last of each.

    TensorBoard takes a step that is lower than the one before for a rewind, and its HParams view shows the last value.
    """
    paths = sorted(folder.glob(_FILES))
    found = [(event, record) for path in paths for event, record in _read(path) if event.summary.value]
    found.sort(key=lambda one: one[0].step)
    last = {(event.step, value.tag): event for event, _ in found for value in event.summary.value}

    def is_repeated(event: event_pb2.Event, step: int, tag: str) -> bool:
        return last[step, tag] is not event

    ordered = [_without(event, record, functools.partial(is_repeated, event)) for event, record in found]
    for path in paths:  # The later files stay, with no values, or a mirror would take them for lost.
        headers = [record for event, record in _read(path) if not event.summary.value]
        _replace(path, [*headers, *ordered] if path == paths[0] else headers)


def scalars_in(path: Path) -> Iterator[tuple[int, str, float]]:
    """Yields the step, tag and value of each scalar in an event file, whichever library has written it."""
    for event, _ in _read(path):
        for value in event.summary.value:
            if value.HasField("simple_value"):
                yield event.step, value.tag, value.simple_value
            elif value.HasField("tensor") and value.metadata.plugin_data.plugin_name in ("scalars", ""):
                array = tensor_util.make_ndarray(value.tensor)
                if array.shape == () and array.dtype.kind in "fiu":
                    yield event.step, value.tag, float(array)


def _read(path: Path) -> Iterator[tuple[event_pb2.Event, bytes]]:
    """Yields each event with its record: a length, a checksum, the event and another checksum. It ends at damage."""
    size = path.stat().st_size
    with path.open("rb") as file:
        while (
            len(head := file.read(12)) == 12 and (length := struct.unpack("<Q", head[:8])[0]) + 4 <= size - file.tell()
        ):
            body = file.read(length + 4)
            try:
                yield event_pb2.Event.FromString(body[:-4]), head + body
            except DecodeError:
                return


def _without(event: event_pb2.Event, record: bytes, is_outdated: Callable[[int, str], bool]) -> bytes:
    values = [value for value in event.summary.value if not is_outdated(event.step, value.tag)]
    if len(values) == len(event.summary.value):
        return record
    rest = event_pb2.Event(wall_time=event.wall_time, step=event.step, summary=summary_pb2.Summary(value=values))
    RecordWriter(content := io.BytesIO()).write(rest.SerializeToString())
    return content.getvalue() if values else b""


def _replace(path: Path, records: Iterable[bytes]) -> None:
    # The draft's name must not pass for that of an event file, since a kill would leave it behind.
    draft = path.with_name(".rewritten")
    with atomic.staged(draft) as staged, staged.open("wb") as file:
        file.writelines(records)
    draft.replace(path)


def write_alone(folder: Path, summary: summary_pb2.Summary) -> None:
    """Makes `summary` the folder's only event. The file is named by its content, and left alone if it is there."""
    RecordWriter(content := io.BytesIO()).write(event_pb2.Event(summary=summary).SerializeToString(deterministic=True))
    path = folder / f"events.out.tfevents.{hashlib.sha256(content.getvalue()).hexdigest()[:16]}"
    for earlier in set(folder.glob(_FILES)) - {path}:
        earlier.unlink()
    if not path.exists():
        atomic.write_bytes(path, content.getvalue())
