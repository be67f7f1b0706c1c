"""Decides for which metrics it is known whether higher or lower is better."""

import re
from collections.abc import Iterable, Sequence

from expkit.report.run import Goal, Run

BY_NAME = "its name"

# Whole names only: `accuracy_drop` and `negative_loss` contain a known word and mean the opposite.
_CERTAIN = {
    "max": re.compile(
        r"(label_)?(top_\d+_|balanced_)?accuracy|(macro_|weighted_|mean_)?(f1|precision|recall|auc|dice|iou|psnr|ssim)"
    ),
    "min": re.compile(r"(total_)?loss|mae|mse|rmse"),
}


def is_score(metric: str) -> bool:
    """Whether `metric` comes from an evaluation, and is not the number of examples."""
    return "/" in metric and not metric.startswith("train/") and not metric.endswith("/examples")


def goals(runs: Sequence[Run], metrics: Iterable[str]) -> tuple[dict[str, Goal], list[str]]:
    """Returns the goals by metric, the most important first, and the metrics about which the runs disagree."""
    declared = sorted((goal for run in runs for goal in run.goals), key=lambda goal: goal.source == "keep_best")
    found: dict[str, Goal] = {}
    disputed = {goal.metric for goal in declared if found.setdefault(goal.metric, goal).direction != goal.direction}
    named = [
        Goal(metric, direction, BY_NAME)
        for metric in filter(is_score, metrics)
        for direction, names in _CERTAIN.items()
        if names.fullmatch(metric.partition("/")[2])
    ]
    # The main set comes first, so that runs are not chosen by their test scores; then the order of the records.
    for goal in sorted(named, key=lambda goal: (not goal.metric.startswith("eval/"), goal.direction)):
        found.setdefault(goal.metric, goal)
    return {metric: goal for metric, goal in found.items() if metric not in disputed}, sorted(disputed)


def describe(goal: Goal) -> str:
    better = "higher" if goal.direction == "max" else "lower"
    return f"{better} is better, {'judging by' if goal.source == BY_NAME else 'according to'} {goal.source}"
