"""best/, and the former best checkpoints that going back to an earlier step would need."""

import dataclasses
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from expkit.config.settings import Settings
from expkit.runs import migration
from expkit.runs.directory import RunDirectory
from expkit.storage import atomic

RECORD = "best.json"
ORIGIN = "origin.json"
_UNTIL = "until.json"


@dataclasses.dataclass(frozen=True)
class Best:
    """The weights in `folder`/checkpoint, and the score that they were chosen by.

    Attributes:
        origin: The inputs that decided that score. None if they are unknown.
    """

    folder: Path
    step: int
    metric: str
    direction: Literal["max", "min"]
    value: float
    origin: Settings | None

    @classmethod
    def read(cls, folder: Path) -> "Best | None":
        if not (folder / RECORD).exists():
            return None
        origin = migration.best_origin(atomic.read_json(folder / ORIGIN)) if (folder / ORIGIN).exists() else None
        return cls(folder, **atomic.read_json(folder / RECORD), origin=origin)

    def write(self, draft: Path) -> None:
        record = {"step": self.step, "metric": self.metric, "direction": self.direction, "value": self.value}
        atomic.write_json(draft / RECORD, record)
        if self.origin is not None:
            atomic.write_json(draft / ORIGIN, self.origin)


def former(run: RunDirectory) -> list[Best]:
    found = (Best.read(folder) for folder in run.former_best.glob("step-*"))
    return sorted((best for best in found if best), key=lambda best: best.step)


def keep_as_former(run: RunDirectory, best: Best, weights: Path, until: int, saved: Collection[int]) -> None:
    """Keeps what was the best up to the step `until`, if the run can go back to a step in between."""
    if _is_needed(best.step, until, saved):
        with atomic.staged(run.former_best / f"step-{best.step}") as draft:
            shutil.copytree(weights, draft / "checkpoint")
            best.write(draft)
            atomic.write_json(draft / _UNTIL, until)


def prune_former(run: RunDirectory, saved: Collection[int]) -> None:
    """Deletes the former best weights that no checkpoint in `saved` needs."""
    if run.former_best.exists():
        with run.lock("best"):
            for best in former(run):
                if not _is_needed(best.step, atomic.read_json(best.folder / _UNTIL), saved):
                    atomic.remove(best.folder)


def _is_needed(step: int, until: int, saved: Collection[int]) -> bool:
    # A checkpoint of the step itself has the weights.
    return any(step < other < until for other in saved)
