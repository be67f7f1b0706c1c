"""Whether higher or lower values of a score are better: as its metric declares, or else judging by its name."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from expkit.runs.directory import RunDirectory
from expkit.runs.results import Results
from expkit.storage import atomic

Direction = Literal["max", "min"]
# By the name of the score, without its set.
Declared = Mapping[str, Direction]

# Whole names only: `accuracy_drop` and `negative_loss` contain a known word and mean the opposite.
_CERTAIN: dict[Direction, re.Pattern[str]] = {
    "max": re.compile(
        r"(label_)?(top_\d+_|balanced_)?(accuracy|acc)|(macro_|weighted_|mean_)?(f1|precision|recall|auc|dice|iou|psnr|ssim)"
    ),
    "min": re.compile(r"(total_)?loss|mae|mse|rmse"),
}


def of(score: str, declared: Declared) -> Direction | None:
    """Returns the direction of `<set>/<name>`, where the main set may be left out, or None if it is unknown."""
    names = (score.partition("/")[2], score)
    return next(filter(None, [*map(declared.get, names), *map(by_name, names)]), None)


def by_name(name: str) -> Direction | None:
    return next((direction for direction, names in _CERTAIN.items() if names.fullmatch(name)), None)


def read(run: RunDirectory) -> dict[str, Direction]:
    """Returns what the run's metrics have declared."""
    return atomic.read_json(_file(run)) if _file(run).exists() else {}


def write(run: RunDirectory, declared: Declared) -> None:
    if (merged := read(run) | dict(declared)) != read(run):
        atomic.write_json(_file(run), merged)


def _file(run: RunDirectory) -> Path:
    return Results(run).origins / "directions.json"
