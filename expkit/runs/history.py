"""metrics.jsonl: one line for each logged step."""

import json
import math
import os
from collections.abc import Callable
from typing import Any

from expkit.runs.directory import RunDirectory
from expkit.storage import atomic


def append(run: RunDirectory, step: int, numbers: dict[str, float]) -> None:
    with run.metrics.open("a") as file:
        file.write(json.dumps({"step": step, **atomic.json_numbers(numbers)}) + "\n")


def flush(run: RunDirectory) -> None:
    """Puts the lines on disk. A checkpoint waits for this, since a resume never writes earlier lines again."""
    with run.metrics.open("a") as file:
        os.fsync(file.fileno())


def read(run: RunDirectory) -> list[dict[str, Any]]:
    """Returns the complete lines. A kill or a full disk can leave an incomplete one."""
    rows = []
    for line in run.metrics.read_bytes().splitlines() if run.metrics.exists() else []:
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return rows


def curve(run: RunDirectory, metric: str) -> dict[int, float]:
    """Returns a metric's value at each step that has it, with NaN where it was not finite."""
    return {row["step"]: math.nan if row[metric] is None else row[metric] for row in read(run) if metric in row}


def drop_from(run: RunDirectory, step: int) -> None:
    """Removes the lines of `step` and later, which a resume is about to write again."""
    lines = run.metrics.read_bytes().splitlines() if run.metrics.exists() else []
    while lines and not _is_before(lines[-1], step):  # From the end, so that a long run resumes as fast as a short one.
        lines.pop()
    atomic.write_bytes(run.metrics, b"\n".join([*lines, b""]))


def _is_before(line: bytes, step: int) -> bool:
    try:
        return json.loads(line)["step"] < step
    except ValueError:
        return False


def keep_only(run: RunDirectory, is_wanted: Callable[[str], bool]) -> None:
    """Removes the other metrics from every line."""
    rows = ({name: value for name, value in row.items() if is_wanted(name)} for row in read(run))
    atomic.write_text(run.metrics, "".join(f"{json.dumps(row)}\n" for row in rows))
