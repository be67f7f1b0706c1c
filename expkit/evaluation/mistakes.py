"""Keeps a set's most confident mistakes, each with a small picture or its row, for the report to show."""

import base64
import heapq
import io
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from expkit import data
from expkit.data.source import untuned
from expkit.statistics.head import Decision, Head

_KEPT, _SIDE, _MOST_CELLS, _LONGEST_TEXT, _SKIPPED_AT_ONCE = 12, 96, 24, 200, 64


class Mistakes:
    """Ranks by how unlikely the model found the truth, or for values by the size of the error."""

    def __init__(self, head: Head, decision: Decision) -> None:
        self._head, self._decision = head, decision
        self._worst: list[tuple[float, int, dict[str, Any]]] = []

    def update(self, results: Mapping[str, np.ndarray], first_row: int) -> None:
        head, (truth, logits) = self._head, (results[key] for key in self._head.inputs)
        outputs = head.probabilities(logits, self._decision)
        decided = outputs if head.kind == "values" else head.decide(outputs, self._decision)
        if head.kind == "class":
            is_wrong = (truth >= 0) & (truth < len(head.names)) & (decided >= 0) & (decided != truth)
            sizes = is_wrong * outputs[np.arange(len(outputs)), decided]
        else:
            is_wrong = head.kind == "values" or (truth == ~decided)
            sizes = np.nan_to_num(is_wrong * np.abs(outputs - truth), posinf=0).max(axis=1)
        for row in np.argsort(-sizes, kind="stable")[:_KEPT].tolist():
            if sizes[row] > 0:
                about = {"truth": self._text(truth[row]), "predicted": self._text(decided[row])}
                about["error" if head.kind == "values" else "probability"] = f"{sizes[row]:.4g}"
                self._worst.append((-float(sizes[row]), first_row + row, about))
        self._worst = heapq.nsmallest(_KEPT, self._worst)

    def file(self, source: data.Source, name: Callable[[int], str]) -> bytes:
        """Reads those examples again, and returns them as JSON."""
        examples = dict(_examples(source, [row for _, row, _ in self._worst]))
        found = [{"name": name(row), **about, **_shown(examples[row])} for _, row, about in self._worst]
        return json.dumps(found).encode()

    def _text(self, value: np.ndarray) -> str:
        if self._head.kind == "values":
            return ", ".join(f"{own:.4g}" for own in value)
        return " | ".join(self._head.names[at] for at in (np.flatnonzero(value > 0) if value.ndim else [int(value)]))


def _examples(source: data.Source, rows: list[int]) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
    start = 0
    for batch in untuned(source.ordered(max(rows) + 1, _SKIPPED_AT_ONCE)).as_numpy_iterator() if rows else ():
        count = len(tf.nest.flatten(batch)[0])
        for row in (row for row in rows if start <= row < start + count):
            reference = tf.nest.map_structure(lambda part, at=row - start: tf.constant(part[at]), batch)
            yield row, {name: np.asarray(value) for name, value in source.load(reference).items()}
        start += count


def _shown(example: Mapping[str, np.ndarray]) -> dict[str, Any]:
    inputs = {name: own for name, own in example.items() if not name.startswith("label")}
    pictures = (own for own in inputs.values() if own.ndim >= 2 and own.dtype.kind in "iuf" and min(own.shape[:2]) > 3)
    if (pixels := next(pictures, None)) is not None:
        return {"image": _thumbnail(pixels)}
    return {"row": [[name, _cell(own)] for name, own in inputs.items()][:_MOST_CELLS]}


def _cell(values: np.ndarray) -> str:
    cells = values.ravel()[:_MOST_CELLS].tolist()
    text = " ".join(own.decode(errors="replace") if isinstance(own, bytes) else f"{own:.7g}" for own in cells)
    return text[:_LONGEST_TEXT] + "…" * (len(text) > _LONGEST_TEXT or values.size > _MOST_CELLS)


def _thumbnail(pixels: np.ndarray) -> str:
    """Returns a data URL. A volume shows its middle slice, and other channels than RGB their first."""
    from PIL import Image

    while pixels.ndim > 3:
        pixels = pixels.take(pixels.shape[-2] // 2, axis=-2)
    pixels = pixels[..., 0] if pixels.ndim == 3 and pixels.shape[2] != 3 else pixels
    if pixels.dtype != np.uint8:
        pixels = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
        pixels = (255 * (pixels - pixels.min()) / (np.ptp(pixels) or 1)).astype(np.uint8)
    image, content = Image.fromarray(pixels), io.BytesIO()
    kind = "png" if max(image.size) <= 48 else "jpeg"
    image.thumbnail((_SIDE, _SIDE))
    image.save(content, kind)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
