"""Writes run directories and sweeps with expkit's own writers, without training."""

import csv
from pathlib import Path

from expkit.runs import history
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.runs.results import Results
from expkit.runs.sweep import Entry, SweepRecord

ACCURACY = "eval/accuracy"


def setting(value, role="training", default=False):
    return {"value": value, "role": role, "default": default}


def run(path, *scores, rate=0.1, seed=0, status="completed", metric=ACCURACY, settings=(), result=True, **attempt):
    """Writes a run that logged one of `scores` every ten steps, and has a result for the last if it is complete."""
    folder = RunDirectory(path)
    folder.adopt()
    texts = {"Experiment.learning_rate": repr(rate), "Experiment.seed": repr(seed), "Experiment.batch_size": "32"}
    stored = {key: setting(v) if isinstance(v, str) else v for key, v in (texts | dict(settings)).items()}
    record = Record(total_steps=10 * len(scores) if status == "completed" else 100, settings=stored)
    record.begin_attempt(0, {"changes": [], "parent": None, **attempt})
    for place, score in enumerate(scores, 1):
        record.step = 10 * place
        logs = {"train/total_loss": 1 / place, "learning_rate": rate}
        history.append(folder, record.step, logs | ({} if score is None else {metric: score, "eval/examples": 50}))
    if status != "running":
        record.end_attempt(status)
    record.write(folder)
    if status == "completed" and result and scores[-1] is not None:
        Results(folder).write(record.step, {metric: scores[-1], "eval/examples": 50}, {})
    return folder


def sweep(path, trials, metric="accuracy", direction="max"):
    """Writes a sweep over the macro RATE and the seed. A trial is (rate, seed, outcome, *scores)."""
    record = SweepRecord(metric=metric, direction=direction)
    for rate, seed, outcome, *scores in trials:
        name = f"RATE={rate},seed={seed}"
        swept = {"RATE": repr(rate), "Experiment.seed": repr(seed)}
        record.trials[name] = Entry(name, swept, "", name, outcome if outcome in ("pruned", "failed") else None, 1)
        if scores:
            status = "preempted" if outcome == "pruned" else outcome
            run(path / name, *scores, rate=rate, seed=seed, status=status, metric=f"eval/{metric}")
    record.write(RunDirectory(path))


def sheet(folder):
    """Returns the rows of report.csv by run."""
    with Path(folder, "report.csv").open(encoding="utf-8-sig", newline="") as file:
        return {row["run"]: row for row in csv.DictReader(file)}
