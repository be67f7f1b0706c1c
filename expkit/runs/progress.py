"""How far a run has got, read quickly enough to be shown every second."""

import contextlib
import json
import os
from typing import NamedTuple

from expkit.errors import ExpkitError
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record

_TAIL_BYTES = 2**17


class Progress(NamedTuple):
    """`latest` has the last value of each metric that was logged lately."""

    step: int
    total_steps: int
    latest: dict[str, float | None]


def of(run: RunDirectory) -> Progress | None:
    """Returns None until the run has begun."""
    try:
        record = Record.read(run)
    except (OSError, ExpkitError):
        return None
    latest = {}
    with (
        contextlib.suppress(OSError),
        (run.draft / run.metrics.name if record.is_job else run.metrics).open("rb") as file,
    ):
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        for line in file:
            with contextlib.suppress(ValueError, TypeError):  # The first and the last may be incomplete.
                latest.update(json.loads(line))
    numbers = {name: value for name, value in latest.items() if isinstance(value, int | float | None)}
    return Progress(int(numbers.pop("step", None) or 0), record.total_steps, numbers)
