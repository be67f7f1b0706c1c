"""Groups trials into settings, which differ in more than seed and fold, and finds the best. It needs no TensorFlow."""

import math
import statistics
from collections.abc import Iterable, Mapping

from expkit.errors import UsageError
from expkit.runs import choosing, directions, history, origin
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.runs.results import Result, Results
from expkit.runs.sweep import SweepRecord, is_repeat

Setting = tuple[tuple[str, str], ...]


def settings(swept: Mapping[str, Mapping[str, str]]) -> dict[Setting, list[str]]:
    """Returns the names of each setting's trials, from the swept values of each trial by its name."""
    found: dict[Setting, list[str]] = {}
    for name, values in swept.items():
        found.setdefault(tuple(item for item in values.items() if not is_repeat(item[0])), []).append(name)
    return found


def named(metric: str | None, numbers: Mapping[str, float]) -> Result:
    """Returns `metric` among `numbers`, if it is there. Its name may leave out the main set."""
    return {key: numbers[key] for key in (f"{metric}", f"eval/{metric}") if key in numbers}


def mean(folder: RunDirectory, names: Iterable[str], metric: str | None) -> float:
    """Returns the mean final value of these finished trials. It is NaN if one of them is not finite."""
    values = []
    for run in (RunDirectory(folder.path / name) for name in names):
        choosing.require_no_test("sweep.metric", metric, origin.sets_of(Results(run).evaluation() or {}))
        numbers = origin.result_of(Results(run), Record.read(run))
        if not named(metric, numbers):
            numbers = {**(history.read(run) or [{}])[-1], **numbers}
        if not (score := named(metric, numbers)):
            raise UsageError(f"sweep.metric: there is no '{metric}' in {run}. There are: {', '.join(numbers)}.")
        values.append(next(iter(score.values())))
    return statistics.fmean(values) if all(value is not None and math.isfinite(value) for value in values) else math.nan


def best(folder: RunDirectory, record: SweepRecord, candidates: Iterable[list[str]]) -> list[str] | None:
    """Returns the first of these lists of finished trials with the best mean, or None if no mean is finite."""
    means = [(mean(folder, names, record.metric), names) for names in candidates]
    if not (finite := [pair for pair in means if not math.isnan(pair[0])]):
        return None
    sign = 1 if direction(RunDirectory(folder.path / finite[0][1][0]), record.metric, record.direction) == "max" else -1
    return max(finite, key=lambda pair: sign * pair[0])[1]


def direction(run: RunDirectory, metric: str | None, chosen: str | None) -> str:
    """Returns the direction that the sweep has `chosen`, or else that of the metric in a trial that has scored."""
    if found := chosen or directions.of(f"{metric}", directions.read(run)):
        return found
    raise UsageError(
        f"sweep.direction is required, since nothing says whether a higher {metric} is better. "
        "Set it to 'max' or 'min'."
    )
