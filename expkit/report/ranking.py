"""Ranks settings, for the report, the console, `after_best` and ensembles alike.

A setting is a group of runs that differ only in their seed or fold. It is ranked by its mean of a metric whose
direction is known.
"""

import collections
import dataclasses
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from expkit.report import differences
from expkit.report.run import SEED, Goal, Run
from expkit.runs import choosing, directions, leaks
from expkit.runs.sweep import is_repeat, setting

BY_SWEEP, BY_METRIC, BY_NAME = "the sweep", "the metric", "its name"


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
        return run.sweep, setting(run.swept)

    # A trial without a record joins the others of its point, so that their mean shows as incomplete.
    known = {point(run): identity(run) for run in runs if run.settings}
    found: dict[object, Group] = {}
    for run in runs:
        key = identity(run) if run.settings else known.get(point(run), point(run)) if run.sweep else run.name
        found.setdefault(key, Group([])).runs.append(run)
    return list(found.values())


def is_score(metric: str) -> bool:
    """Whether `metric` comes from an evaluation, and is not a count of examples."""
    return "/" in metric and not metric.startswith("train/") and not leaks.is_count(metric)


def is_test(metric: str, runs: Iterable[Run]) -> bool:
    """Whether `metric` is a score of a test split in any of these runs. Nothing is ranked by such a score."""
    return any(choosing.is_test(metric, run.test_splits) for run in runs)


def goals(runs: Sequence[Run], metrics: Iterable[str]) -> tuple[dict[str, Goal], list[str]]:
    """Returns the goals by metric, the most important first, and the metrics about which the runs disagree."""
    declared = sorted(
        (goal for run in runs for goal in run.goals if goal.direction), key=lambda goal: goal.source == "keep_best"
    )
    found: dict[str, Goal] = {}
    disputed = {goal.metric for goal in declared if found.setdefault(goal.metric, goal).direction != goal.direction}
    stated = {name: direction for run in runs for name, direction in run.directions.items()}
    named = [
        Goal(metric, known, BY_METRIC if metric.partition("/")[2] in stated else BY_NAME)
        for metric in filter(is_score, metrics)
        if metric.count("/") == 1 and (known := directions.of(metric, stated))
    ]
    opposed = {name for run in runs for name, direction in run.directions.items() if direction != stated[name]}
    disputed |= {goal.metric for goal in named if goal.metric.partition("/")[2] in opposed and goal.metric not in found}
    # The main set comes first; then the order of the records.
    for goal in sorted(named, key=lambda goal: (not goal.metric.startswith("eval/"), goal.direction)):
        found.setdefault(goal.metric, goal)
    return {metric: goal for metric, goal in found.items() if metric not in disputed}, sorted(disputed)


def describe(goal: Goal) -> str:
    better = "higher" if goal.direction == "max" else "lower"
    return f"{better} is better, {'judging by' if goal.source == BY_NAME else 'according to'} {goal.source}"


def sweep_goal(runs: Sequence[Run]) -> Goal | None:
    """Returns the metric by which their sweep ranks these runs, unless it has no direction or is a test score."""
    stated = (goal for run in runs for goal in run.goals if goal.source == BY_SWEEP and goal.direction)
    return next((goal for goal in stated if not is_test(goal.metric, runs)), None)


class Ranking(NamedTuple):
    """The outcome for one sweep, or for the runs outside sweeps.

    Attributes:
        run: Has the best final value. None if there is none, and then `remarks` say why.
        group: Has the best mean, with that mean, if any group has several seeds.
        order: The groups that could be best, the best first.
        groups: All groups.
    """

    sweep: str | None
    goal: Goal | None
    run: Run | None
    group: tuple[Group, Spread] | None
    remarks: list[str]
    order: Sequence[Group] = ()
    groups: Sequence[Group] = ()


def rankings(groups: Sequence[Group]) -> list[Ranking]:
    by_sweep = collections.defaultdict(list)
    for group in groups:
        by_sweep[group.runs[0].sweep].append(group)
    return [_rank(sweep, own) for sweep, own in by_sweep.items() if sweep or own[1:] or own[0].runs[1:]]


def _rank(sweep: str | None, groups: list[Group]) -> Ranking:
    runs = [run for group in groups for run in group.runs]
    known, _ = goals(runs, dict.fromkeys(metric for run in runs for metric in run.curves))
    goal = sweep_goal(runs) or next((goal for goal in known.values() if not is_test(goal.metric, runs)), None)
    if not goal:
        why = "No metric has a certain direction. sweep.direction, or `higher_is_better` of a metric, gives one."
        why = "Only a test split could rank them. Evaluate validation data too." if known else why
        return Ranking(sweep, None, None, None, [why])

    metric, sign = goal.metric, 1 if goal.direction == "max" else -1
    ranked = [run for run in runs if run.is_final(metric) and not math.isnan(run.last[metric].value)]
    if not ranked:
        return Ranking(sweep, goal, None, None, [f"No completed run has a finite {metric} for its last step."])
    remarks = []
    if unlike := _scored_differently(ranked):
        remarks.append(f"The runs are scored differently ({unlike}), so their scores may not be comparable.")
        if not sweep:
            return Ranking(sweep, goal, None, None, remarks)

    best = max(ranked, key=lambda run: sign * run.last[metric].value)
    if ties := sum(run.last[metric].value == best.last[metric].value for run in ranked) - 1:
        remarks.append(f"It is tied with {ties} more.")
    if len(ranked) < len(runs):
        remarks.append(f"Only {len(ranked)} of {len(runs)} runs have a finite final value and are ranked.")
    own = next(group for group in groups if any(run is best for run in group.runs))
    if failed := own.failures(metric):
        remarks.append(f"{failed} of the {own.seeds} seeds of its setting failed.")
    order = by_merit(groups, goal)
    has_choice = len(groups) > 1 and any(group.seeds > 1 for group in groups)
    best_mean = (order[0], spread) if has_choice and order and (spread := order[0].spread(metric)) else None
    return Ranking(sweep, goal, best, best_mean, remarks, order, groups)


def _scored_differently(runs: Sequence[Run]) -> str | None:
    """Returns a differing setting that decides how, or on which data, the runs are evaluated."""
    for key in differences.differing(runs):
        roles = {run.settings[key]["role"] for run in runs if key in run.settings}
        # A dataset without a scope may serve for evaluation too, and then it has the role of training.
        is_shared_data = key.startswith("dataset.") and any(
            f"@{key.rpartition('.')[0]}" in (run.value("Experiment.eval_data") or "") for run in runs
        )
        if key != "Experiment.eval_batch_size" and ("evaluation" in roles or is_shared_data):
            return key
    return None
