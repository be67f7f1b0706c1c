"""Names the best trial of each sweep, and the best of the other runs."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

from expkit.report import differences, directions
from expkit.report.run import Goal, Run
from expkit.report.seeds import Group, Spread, by_merit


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
    goals, _ = directions.goals(runs, dict.fromkeys(metric for run in runs for metric in run.curves))
    stated = (goal for run in runs for goal in run.goals if goal.source == "the sweep" and goal.direction)
    goal = next((goal for goal in (*stated, *goals.values()) if not directions.is_test(goal.metric, runs)), None)
    if not goal:
        why = "No metric has a certain direction. sweep.direction, or `higher_is_better` of a metric, gives one."
        why = "Only a test split could rank them. Evaluate validation data too." if goals else why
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
