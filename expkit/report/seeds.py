"""Groups runs that differ only in their seed or fold, and averages over each group."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from expkit.report.run import SEED, Goal, Run
from expkit.runs.sweep import is_repeat


class Spread(NamedTuple):
    """The mean of `seeds` final values and, from two on, their sample standard deviation."""

    mean: float
    deviation: float | None
    seeds: int


@dataclasses.dataclass
class Group:
    runs: list[Run]

    def value(self, key: str) -> str | None:
        """Returns a setting on which the group agrees."""
        values = {run.value(key) for run in self.runs} - {None}
        return values.pop() if len(values) == 1 else None

    @property
    def seeds(self) -> int:
        """The number of seeds once every run is complete."""
        return len({run.repeat if run.value(SEED) else run.name for run in self.runs})

    def counted(self, metric: str) -> list[Run]:
        """Returns the first run of each seed with a final value. A repeat would shrink the standard deviation."""
        return list({run.repeat: run for run in self.runs[::-1] if run.is_final(metric)}.values())[::-1]

    def failures(self, metric: str) -> int:
        """Returns how many seeds crashed or ended on NaN, and have no repeat that did better."""
        sound = {run.repeat for run in self.runs if run.is_final(metric) and not run.has_failed(metric)}
        failed = (run for run in self.runs if run.has_failed(metric) and run.repeat not in sound)
        return len({run.repeat if run.value(SEED) else run.name for run in failed})

    def caveat(self, metric: str) -> str:
        """Returns words such as '1 of 5 seeds, 4 failed', or '' if every seed has a finite final value."""
        counted, failed = len(self.counted(metric)), self.failures(metric)
        parts = [f"{counted} of {self.seeds} seeds"] if counted < self.seeds else []
        return ", ".join([*parts, *([f"{failed} failed"] if failed else [])])

    def spread(self, metric: str) -> Spread | None:
        """A seed that ended on NaN makes the mean NaN: leaving it out would make the settings look better."""
        values = [run.last[metric].value for run in self.counted(metric)]
        if not values:
            return None
        if any(map(math.isnan, values)):
            return Spread(math.nan, None, len(values))
        return Spread(statistics.mean(values), statistics.stdev(values) if values[1:] else None, len(values))


def by_merit(groups: Sequence[Group], goal: Goal) -> list[Group]:
    """Returns the groups that can be called best, the best first.

    The mean of the seeds that survived flatters a setting. So the share of failed seeds decides before the mean, and a
    setting of which half or more have failed is left out.
    """
    sign, merits = 1 if goal.direction == "max" else -1, []
    for group in groups:
        spread, failed = group.spread(goal.metric), group.failures(goal.metric) / group.seeds
        if spread and not math.isnan(spread.mean) and failed < 0.5:
            merits.append(((failed, -sign * spread.mean), group))
    return [group for _, group in sorted(merits, key=lambda pair: pair[0])]


def groups(runs: Sequence[Run], differing: Sequence[str]) -> list[Group]:
    """Puts each run in one group. Sweeps are kept apart, and so are runs with other parents or histories."""

    def identity(run: Run) -> tuple:
        parent = {} if run.has_planned_parents else run.parent or {}
        values = tuple(run.value(key) for key in differing if key != SEED)
        values += tuple(text for key, text in run.swept.items() if ":" in key and not is_repeat(key))
        return run.sweep, values, run.changes, repr((parent.get("run_id"), parent.get("step")))

    def point(run: Run) -> tuple:
        return run.sweep, frozenset(item for item in run.swept.items() if not is_repeat(item[0]))

    # A trial without a record joins the others of its point, so that their mean shows as incomplete.
    known = {point(run): identity(run) for run in runs if run.settings}
    found: dict[object, Group] = {}
    for run in runs:
        key = identity(run) if run.settings else known.get(point(run), point(run)) if run.sweep else run.name
        found.setdefault(key, Group([])).runs.append(run)
    return list(found.values())
