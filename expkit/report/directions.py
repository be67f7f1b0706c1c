"""Decides for which metrics it is known whether higher or lower is better."""

from collections.abc import Iterable, Sequence

from expkit.report.run import Goal, Run
from expkit.runs import choosing, directions, leaks

BY_NAME = "its name"
BY_METRIC = "the metric"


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
