"""Describes a sweep or study to TensorBoard's HParams view."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from expkit.config import syntax
from expkit.errors import UsageError
from expkit.report import ranking
from expkit.runs.directory import RunDirectory
from expkit.runs.results import Result
from expkit.runs.sweep import Entry, Resolver, SweepRecord
from expkit.runtime import console

_MOST_SCORES = 5  # The view opens with its first five metrics.


def describe_trial(folder: RunDirectory, entry: Entry, stage: str) -> None:
    """The view merges trials of the same name, and finds their metrics in the folders below this event file."""
    from tensorboard.plugins.hparams import summary_v2  # Late, since --mode=status has no use for it.

    swept, run = Resolver(folder).values(entry), RunDirectory(folder.path / entry.name)
    values = {key: _plain(text) for key, text in ({"stage": repr(stage), **swept} if stage else swept).items()}
    run.adopt()
    write_alone(run.tensorboard, summary_v2.hparams_pb(values, trial_id=f"{stage}/{entry.name}".removeprefix("/")))


def describe_all(folder: RunDirectory, stages: Sequence[RunDirectory], results: Iterable[Result] = ()) -> None:
    """Names the settings and the few metrics to show. Without this, the view lists every tag of every folder."""
    from tensorboard.plugins.hparams import summary_v2

    values: dict[str, set[Any]] = {}
    goals = []
    for stage in stages:
        record, resolver = SweepRecord.read(stage), Resolver(stage)
        goals += [record.metric if "/" in record.metric else f"eval/{record.metric}"] if record.metric else []
        named = {"stage": repr(stage.path.name)} if folder.study.exists() else {}
        for entry in (entry for entry in record.trials.values() if entry.is_superseded):
            # That takes the trial out of the view. `describe_trial` brings it back if it becomes current again.
            for description in RunDirectory(stage.path / entry.name).tensorboard.glob("events.*"):
                description.unlink()
        for entry in record.current():
            for key, text in (named | resolver.values(entry)).items():
                values.setdefault(key, set()).add(_plain(text))
    scores = [name for result in results for name in console.headline(result) if ranking.is_score(name)]
    twins = [name for goal in goals for name in scores if name.partition("/")[2] == goal.partition("/")[2]]
    shown = list(dict.fromkeys([*goals, *twins, *scores]))[: _MOST_SCORES - 1]
    # Final scores are in the folder `eval`. `train` has the logs, and the scores of evaluations on the way.
    metrics = [
        summary_v2.Metric(name, group="eval" if name in scores else "train", display_name=name)
        for name in dict.fromkeys([*shown, "train/total_loss"])
    ]
    settings = [summary_v2.HParam(key, _domain(summary_v2, own)) for key, own in values.items()]
    write_alone(folder.path, summary_v2.hparams_config_pb(settings, metrics, time_created_secs=0))


def write_alone(folder: Path, summary: Any) -> None:
    from expkit.runs import events

    events.write_alone(folder, summary)


@functools.cache
def _plain(text: str) -> bool | float | str:
    with contextlib.suppress(UsageError):
        value = syntax.read([], [f"x = {text}"]).bindings[0].value
        if isinstance(value, bool | int | float | str):
            return value
    return text


def _domain(summary_v2: Any, values: set[Any]) -> Any:
    kinds = {float if type(value) is int else type(value) for value in values}
    return summary_v2.Discrete(sorted(map(kind, values)), kind) if len(kinds) == 1 and (kind := kinds.pop()) else None
