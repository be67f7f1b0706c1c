"""Writes run directories and sweeps with expkit's own writers, without training."""

import json
from pathlib import Path

import numpy as np

from expkit.runs import history, predictions
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.runs.results import Results
from expkit.runs.sweep import Entry, StudyRecord, SweepRecord
from expkit.statistics.head import UNFITTED, Head
from expkit.statistics.predicted import Predicted
from tests.runs_on_disk import csv_rows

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


def study(path):
    """Pretraining at two temperatures; fine-tuning on each at two rates; and training from scratch. Three seeds.

    The rate that is better on the validation set is the worse one on the test set.
    """
    stages = {
        "pretrain": SweepRecord(),
        "finetune": SweepRecord(metric="accuracy", direction="max"),
        "scratch": SweepRecord(),
    }

    def add(stage, name, seed, swept, valid, test, settings, parent=None):
        name, folder = f"{name}seed={seed}", path / stage
        parents = {"PRETRAINED": str(parent.path)} if parent else {}
        swept = swept | {"Experiment.seed": str(seed)}
        stages[stage].trials[name] = Entry(name, swept, "configs/all.gin", name, parents=parents)
        origin = parent and {"run_dir": str(parent.path), "run_id": Record.read(parent).id, "step": 20}
        made = run(folder / name, valid / 2, valid, seed=seed, settings=settings, parent=origin)
        Results(made).write(20, {ACCURACY: valid, "eval/examples": 50, "test/accuracy": test, "test/examples": 50}, {})
        return made

    for seed in range(3):
        add("scratch", "", seed, {}, 0.5, 0.50 + 0.01 * seed**2, {})
        for temperature, gain in (("0.1", 0.1), ("0.5", 0.0)):
            own = {"task.simclr.temperature": temperature}
            parent = add("pretrain", f"t={temperature},", seed, own, 0.99, 0.99, own)
            for rate, valid, test in (("%FT_RATE", 0.8, 0.6), ("0.03", 0.7, 0.8)):
                swept = {"pretrain:task.simclr.temperature": temperature, "RATE": rate}
                settings = {"Experiment.learning_rate": rate.replace("%FT_RATE", "0.003")}
                add(
                    "finetune",
                    f"t={temperature},r={rate[1:]},",
                    seed,
                    swept,
                    valid + gain / 10,
                    test + gain + 0.01 * seed,
                    settings,
                    parent,
                )
    for stage, record in stages.items():
        record.write(RunDirectory(path / stage))
        (path / stage / "configs").mkdir()
        (path / stage / "configs/all.gin").write_text("FT_RATE = 0.003\nRATE = %FT_RATE\n")
    StudyRecord(stages=list(stages)).write(RunDirectory(path))


def predict(folder, truth, logits, scores=()):
    """Gives a run a result with the predictions of two classes, for pairs of examples, as both `eval` and `test`."""
    head = Head("class", ("no", "yes"))
    outputs, rows = head.probabilities(logits), np.arange(len(truth))
    columns = {"index": rows, "group": list(map(str, rows // 2)), "unit": (rows // 2).astype(np.uint64)}
    columns |= {"label": head.class_names(truth)} | head.table(outputs, head.decide(outputs))
    own = Predicted(head, [truth].__getitem__, outputs.T.__getitem__)
    found = {"accuracy": own.estimate("accuracy").value, **own.scores(), "examples": len(truth)}
    writers = {name: predictions.Writer([(head, UNFITTED)]) for name in ("eval", "test")}
    for writer in writers.values():
        writer.add(columns)
    mistakes = [{"name": "row 7", "truth": "<b>no", "predicted": "yes", "probability": "0.99", "row": [["age", "71"]]}]
    Results(folder).write(
        Record.read(folder).step,
        {f"{name}/{score}": value for name in writers for score, value in found.items()} | dict(scores),
        {"eval/mistakes.json": json.dumps(mistakes).encode()},
        predictions={name: writer.finish() for name, writer in writers.items()},
    )


def predicting_study(path):
    """A stage whose rate matters more than its decay, and one without a sweep. Returns the truth and the logits."""
    rng, logits = np.random.default_rng(0), {}
    truth, ease = rng.integers(2, size=200), rng.normal(size=100).repeat(2)
    grid = {(rate, decay): gain - decay / 4 for rate, gain in ((0.003, 0.2), (0.01, 1.2)) for decay in (0, 1)}
    for stage, points in (("finetune", grid), ("scratch", {(): 1.1})):
        record = SweepRecord(metric="accuracy", direction="max")
        for point, gain in points.items():
            for seed in range(3):
                swept = dict(zip(("RATE", "DECAY"), map(str, point), strict=False))
                name = "".join(f"{key}={text}," for key, text in swept.items()) + f"seed={seed}"
                record.trials[name] = Entry(name, swept | {"Experiment.seed": str(seed)}, "", name)
                margins = (2 * truth - 1) * (gain + ease + rng.normal(size=200) / 3)
                own = logits[f"{stage}/{name}"] = np.stack([0 * margins, margins], axis=1)
                settings = {"optimizer.decay": swept.get("DECAY", "0")}
                made = run(
                    path / stage / name, 0.4 + seed / 50, 0.5, rate=(*point, 0.003)[0], seed=seed, settings=settings
                )
                predict(made, truth, own, {"train/accuracy": 1.0})
        record.write(RunDirectory(path / stage))
    StudyRecord(stages=["finetune", "scratch"]).write(RunDirectory(path))
    return truth, logits


def sheet(folder):
    """Returns the rows of report.csv by run."""
    return {row["run"]: row for row in csv_rows(Path(folder, "report.csv"))}
