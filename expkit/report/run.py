"""What a report knows about one run."""

import dataclasses
import math
from collections.abc import Container
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from expkit.config.settings import Settings
from expkit.runs import leaks
from expkit.runs.directions import Direction
from expkit.runs.marks import Marks
from expkit.runs.sweep import SEED as SEED
from expkit.runs.sweep import is_repeat


class Point(NamedTuple):
    step: int
    value: float


class Curve(NamedTuple):
    """A metric over ascending steps. It has at least one point, and NaN where a value was not finite."""

    steps: np.ndarray
    values: np.ndarray


class Goal(NamedTuple):
    """A metric, whether its 'max' or 'min' is best, and the source of that direction."""

    metric: str
    direction: str
    source: str

    def completed(self, metrics: Container[str]) -> "Goal":
        """Returns the goal with the metric's full name. Sweeps and actions may leave out the main set."""
        full = f"eval/{self.metric}"
        is_short = self.metric not in metrics and (full in metrics or "/" not in self.metric)
        return self._replace(metric=full) if is_short else self


@dataclasses.dataclass
class Run:
    """A run, or a trial that is yet to become one.

    Attributes:
        name: Its path below the report's folder.
        status: That of run.json, or 'not started', 'killed', 'pruned', 'timed out' or 'damaged'.
        step: The latest that was saved or logged.
        sweep: The path of its sweep below the report's folder, if it is a trial.
        swept: The gin text of its swept values, by the sweep's names for them, which may be macros.
        goals: Its sweep's first, then that of `keep_best`.
        directions: What its metrics have declared.
        changes: The step, key and earlier value of each training setting, data set or module that changed on the way.
        code: The git commit of its latest attempt.
        sources: The entries of its origin for code, and for the files that the code has read.
        data: Describes the training data and each evaluation set.
        test_splits: Whether each evaluation set is a test split.
        is_verified: False if the run or one of its results was stored without a complete origin.
        has_planned_parents: A study has chosen its parents, and `swept` has their swept values too.
        last: The newest value of every metric.
        curves: Each metric over the steps. A per-class score has a curve only if it is a goal.
        stage: The name of its stage, in a study.
        study: The path of that study, if the report has several.
        parent_stages: The stages of the runs that its study has bound it to.
        won: The keys of the swept values that it has from the best setting of the stage `won_in`.
        is_job: It calls a function or runs a command.
        inherited: Its ancestors' swept values, under the keys that it does not have itself.
        error: The whole message, if it failed.
        cause: The gist of `error`.
        log: The file that tells more, relative to `path`.
    """

    name: str
    status: str = "not started"
    step: int | None = None
    total_steps: int | None = None
    id: str | None = None
    settings: Settings = dataclasses.field(default_factory=dict)
    sweep: str | None = None
    swept: dict[str, str] = dataclasses.field(default_factory=dict)
    goals: list[Goal] = dataclasses.field(default_factory=list)
    changes: tuple[tuple[int, str, str], ...] = ()
    code: str = ""
    parent: dict[str, Any] | None = None
    last: dict[str, Point] = dataclasses.field(default_factory=dict)
    curves: dict[str, Curve] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    data: dict[str, str] = dataclasses.field(default_factory=dict)
    test_splits: dict[str, bool] = dataclasses.field(default_factory=dict)
    is_verified: bool = True
    has_planned_parents: bool = False
    directions: dict[str, Direction] = dataclasses.field(default_factory=dict)
    path: Path | None = None
    stage: str | None = None
    study: str = ""
    parent_stages: tuple[str, ...] = ()
    won: tuple[str, ...] = ()
    won_in: str = ""
    is_job: bool = False
    inherited: dict[str, str] = dataclasses.field(default_factory=dict)
    attempts: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    marks: Marks = dataclasses.field(default_factory=Marks)
    error: str = ""
    cause: str = ""
    log: str = ""
    sources: Settings = dataclasses.field(default_factory=dict)

    @property
    def repeat(self) -> tuple[str | None, ...]:
        """Tells it from the other runs of its setting: its seed, and its fold and its parents' seeds if it has any."""
        return self.value(SEED), *(text for key, text in self.swept.items() if is_repeat(key) and key != SEED)

    @property
    def full_stage(self) -> str | None:
        """Its stage, after its study if there are several."""
        return f"{self.study}/{self.stage}" if self.study else self.stage

    def value(self, key: str) -> str | None:
        """Returns the gin text of a setting or swept macro, if the run has it."""
        return self.settings[key]["value"] if key in self.settings else self.swept.get(key) or self.inherited.get(key)

    def is_final(self, metric: str) -> bool:
        """Whether the run is complete and has `metric` for its last step. Only such values are averaged or ranked."""
        return self.status == "completed" and metric in self.last and self.last[metric].step == self.step

    def caveats(self, metric: str) -> list[str]:
        """Says how many examples its newest `metric` leaves out, or counts although the weights have seen them."""
        name = metric.partition("/")[0]
        counts = {key: self.last[key].value for count in leaks.COUNTS if (key := f"{name}/{count}") in self.last}
        return [] if leaks.is_count(metric) else leaks.caveats(name, counts)

    def has_failed(self, metric: str) -> bool:
        """Whether it crashed, or ended on a value that is not finite."""
        return self.status in ("failed", "timed out") or (self.is_final(metric) and math.isnan(self.last[metric].value))

    def best(self, goal: Goal) -> Point | None:
        """Returns the earliest of the best finite values."""
        curve = self.curves.get(goal.metric)
        if curve is None or np.isnan(curve.values).all():
            return None
        place = (np.nanargmax if goal.direction == "max" else np.nanargmin)(curve.values)
        return Point(int(curve.steps[place]), float(curve.values[place]))
