"""The table with which a sweep or study ends: a row for each setting, with the mean over its seeds and folds."""

from collections.abc import Sequence

from expkit.report import differences, ranking, tables
from expkit.report.ranking import Group
from expkit.runs.sweep import is_repeat
from expkit.runtime import console
from expkit.studies.scores import Scores
from expkit.studies.stage import Stage

_MOST_ROWS, _MOST_METRICS = 20, 3


def text(stage: Stage, scores: Scores) -> str:
    """`scores` has the stage's current runs. If its metric ranks them, the best setting comes first."""
    if not stage.is_planned:
        return f"{stage.name}: waits for {' and '.join(stage.awaited())}"
    runs, goal = scores.runs, scores.goal
    heading = f"{stage.name or 'Trials'}: {sum(run.status == 'completed' for run in runs)} of {len(runs)} runs done"
    if pruned := sum(run.status == "pruned" for run in runs):
        heading += f", {pruned} pruned"
    ranked = ranking.by_merit(scores.groups, goal) if goal else []
    others = [group for group in scores.groups if not any(group is own for own in ranked)]
    groups = [*ranked, *sorted(others, key=lambda group: -_progress(group))]
    if goal and ranked and groups[1:]:
        heading += f", the best first by {goal.metric}"
    # A named case stands for the values that it sets.
    in_cases = {key for node in stage.nodes for key in node.trial.case_keys}
    keys = [key for key in dict.fromkeys(key for run in runs for key in run.swept) if not is_repeat(key)]
    keys = [key for key in keys if key not in in_cases]
    last = {metric: point.value for run in runs for metric, point in run.last.items()}
    metrics = _metrics(goal.metric if goal else None, list(console.headline(last)))

    if not (keys or metrics or any(run.status == "timed out" for run in runs)):
        return heading
    rows = [[*differences.short_names(keys).values(), "runs", *metrics]]
    for group in groups[:_MOST_ROWS]:
        means = (tables.mean(group, metric).text for metric in metrics)
        rows.append([*(group.runs[0].swept.get(key, "") for key in keys), _count(group), *means])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    more = [f"  and {len(groups) - _MOST_ROWS} more settings"] if len(groups) > _MOST_ROWS else []
    return "\n".join([heading, *lines, *more])


def _progress(group: Group) -> float:
    """Returns the share of its steps at which a setting was pruned, or else 0."""
    first = group.runs[0]
    return (first.step or 0) / (first.total_steps or 1) if {run.status for run in group.runs} == {"pruned"} else 0


def _count(group: Group) -> str:
    if _progress(group):
        return f"{len(group.runs)} (pruned at step {group.runs[0].step} of {group.runs[0].total_steps})"
    done, others = sum(run.status == "completed" for run in group.runs), {run.status for run in group.runs}
    others.discard("completed")
    return f"{done} of {len(group.runs)} ({', '.join(sorted(others))})" if others else str(done)


def _metrics(goal: str | None, names: Sequence[str]) -> list[str]:
    """Returns one metric on each evaluation set: the sweep's, or else the first that looks like a score."""
    scored = list(filter(ranking.is_score, names))
    first = goal or next(iter(scored), "")
    same = [name for name in scored if name.partition("/")[2] == first.partition("/")[2]]
    return list(dict.fromkeys(filter(None, [goal, *same])))[:_MOST_METRICS]
