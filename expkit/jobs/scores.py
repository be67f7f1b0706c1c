"""Reads the scores and curves that a job has left in its output."""

import json
import logging
import math
import numbers
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from expkit.errors import RunError
from expkit.runs import score_names
from expkit.runs.results import Result

log = logging.getLogger(__name__)

Rows = dict[int, dict[str, float]]

_STEP_NAMES = ("step", "global_step", "iteration", "epoch")
_MOST_RESULT_BYTES = 10_000_000
_NUMBER = re.compile(r"\s*[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)\s*", re.IGNORECASE | re.ASCII)


def returned(value: object, function: object) -> Result:
    """Checks what a job's function has returned."""
    if value is None:
        return {}
    scores = dict(_numbers(value)) if isinstance(value, Mapping) else {}
    if not isinstance(value, Mapping) or (
        odd := value.keys() - {name.split("/")[0] for name in scores} - scores.keys()
    ):
        what = f"{type(value).__name__}" if not isinstance(value, Mapping) else f"no number as {min(map(str, odd))!r}"
        raise RunError(f"{function!r} must return None or a dict of numbers, and has returned {what}.")
    return scores


def in_file(output: Path) -> Result:
    """Returns the numbers in result.json. Those in a nested object are named by their path, with slashes."""
    if not (file := output / "result.json").is_file():
        return {}
    if file.stat().st_size > _MOST_RESULT_BYTES:
        raise RunError(f"{file} holds a job's scores, and may have {_MOST_RESULT_BYTES:,} bytes at most.")
    try:
        content = json.loads(file.read_bytes(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise RunError(f"{file} holds a job's scores, and is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise RunError(f'{file} must hold an object of scores, such as {{"accuracy": 0.9}}.')
    return dict(_numbers(content))


def curves(output: Path, scores: Result) -> Rows:
    """Returns the values in metrics.jsonl or else in TensorBoard's events, by step and under their full names."""
    rows: Rows = {}
    file = output / "metrics.jsonl"
    for step, name, value in _in_lines(file) if file.is_file() else _in_events(output):
        rows.setdefault(step, {})[score_names.full(name, is_final=name in scores)] = value  # A resume repeats steps.
    return dict(sorted(rows.items()))


def _in_lines(file: Path) -> Iterator[tuple[int, str, float]]:
    """A line that is no JSON object does not fail the job, since the kill of an earlier attempt may have cut it."""
    content, unread = file.read_bytes(), []
    text = content.decode(json.detect_encoding(content), "replace")
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):  # `splitlines` would also cut within a string.
        try:
            row = dict(_numbers(json.loads(line, object_pairs_hook=_with_numbers)))
        except (ValueError, AttributeError, RecursionError):
            unread += [number] if line.strip() else []
            continue
        step = next((row.pop(name) for name in _STEP_NAMES if name in row), number)
        yield from ((int(step), name, value) for name, value in row.items() if math.isfinite(step))
    if unread:
        message = "The curves leave out %d line(s) of %s, first line %d. Each line must be one whole JSON object."
        log.warning(message, len(unread), file.name, unread[0])


def _in_events(output: Path) -> Iterator[tuple[int, str, float]]:
    if files := sorted(output.rglob("*tfevents*")):
        from expkit.runs import events  # Late, since few jobs need TensorBoard's imports.

        for file in files:
            # Keras writes the same tags into the folders `train` and `validation`.
            folder = file.parent.name if file.parent.name in score_names.SETS else ""
            for step, tag, value in events.scalars_in(file):
                tag = tag.removeprefix("epoch_") if folder else tag
                yield step, f"{folder}/{tag}" if folder and not tag.startswith(f"{folder}/") else tag, value


def _numbers(content: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in content.items():
        value = value.item() if getattr(value, "shape", None) == () and hasattr(value, "item") else value
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{name}/")
        elif value is None:  # JSON has no NaN.
            yield f"{prefix}{name}", math.nan
        elif isinstance(value, numbers.Real) and not isinstance(value, bool):
            yield f"{prefix}{name}", math.nan if isinstance(value, int) and value.bit_length() > 1000 else float(value)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if len(set(names)) < len(names):
        raise ValueError(f"it has {next(name for n, name in enumerate(names) if name in names[:n])!r} twice")
    return _with_numbers(pairs)


def _with_numbers(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Shell scripts quote their numbers, and so does `json.dump(default=str)` with those of NumPy."""
    return {name: float(own) if isinstance(own, str) and _NUMBER.fullmatch(own) else own for name, own in pairs}
