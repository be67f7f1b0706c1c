"""Times `--mode=report` over sweeps of growing size, from the start of the process to its end.

From a checkout:  python -m benchmarks.report --runs 250 1000 2000
"""

import argparse
import dataclasses
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from expkit.config.settings import Setting
from expkit.runs import predictions
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.runs.results import Results
from expkit.runs.sweep import Entry, SweepRecord
from expkit.statistics.head import UNFITTED, Head
from expkit.statistics.predicted import Predicted

RUN = Path(__file__).parent.parent / "run.py"
SETTINGS, LINES, LOGS, EVALUATIONS, SEEDS = 80, 100, 7, 10, 5


def predicted(seed: int) -> tuple[bytes, dict[str, float]]:
    """Returns the stored predictions of ten classes for 1,000 examples, and their scores."""
    rng, head = np.random.default_rng(seed), Head("class", tuple("0123456789"), accuracy="label_top_1_accuracy")
    rows = np.arange(1000)
    outputs = head.probabilities(rng.normal(size=(len(rows), 10)) + 3 * np.eye(10)[rows % 10])
    hits, writer = head.decide(outputs) == rows % 10, predictions.Writer([(head, UNFITTED)])
    columns = {"index": rows, "unit": rows.astype(np.uint64), "label": head.class_names(rows % 10), head.accuracy: hits}
    writer.add(columns | head.table(outputs, head.decide(outputs)))
    with writer.finish() as file:
        file.seek(0)
        scores = Predicted(head, [rows % 10].__getitem__, outputs.T.__getitem__).scores()
        return file.read(), scores | {head.accuracy: hits.mean(), "examples": len(rows)}


def write_sweep(folder: Path, runs: int, predicts: bool = False) -> None:
    """Writes trials shaped like SimCLR's. It skips the atomic writers, whose flushing would take minutes."""
    chance = random.Random(0)
    sweep = SweepRecord(metric="label_top_1_accuracy", direction="max")
    stored = list(map(predicted, range(SEEDS)))
    for number in range(runs):
        point, seed = divmod(number, SEEDS)
        rate, temperature = f"{1e-4 * 1.5 ** (point % 20):.3g}", str((point // 20 + 1) / 10)
        swept = {"Experiment.learning_rate": rate, "task.simclr.temperature": temperature, "Experiment.seed": str(seed)}
        name = f"learning_rate={rate},temperature={temperature},seed={seed}"
        sweep.trials[name] = Entry(name, swept, "", name)

        values = {f"component.setting_{place}": "1" for place in range(SETTINGS - len(swept))} | swept
        settings = {key: Setting(value=value, role="training", default=False) for key, value in values.items()}
        record = Record(total_steps=10 * LINES, settings=settings)
        record.begin_attempt(0, {})
        record.step = record.total_steps
        record.end_attempt("completed")
        rows = []
        for line in range(1, LINES + 1):
            logs = {f"train/log_{place}": (3 + chance.random()) / line**0.3 for place in range(LOGS)}
            scores = {f"eval/label_top_{k}_accuracy": 1 - (1 + chance.random()) / line**0.5 / k for k in (1, 5)}
            is_evaluated = line % (LINES // EVALUATIONS) == 0
            rows.append({"step": 10 * line, **logs, "learning_rate": float(rate), **(scores if is_evaluated else {})})

        run = RunDirectory(folder / name)
        run.adopt()
        run.record.write_text(json.dumps(dataclasses.asdict(record), indent=2))
        run.metrics.write_text("".join(json.dumps(row) + "\n" for row in rows))
        if predicts:
            scores |= {f"eval/{key}": value for key, value in stored[seed][1].items()}
            for path, content in {
                "predictions/eval.parquet": stored[seed][0],
                "origins/predictions.json": json.dumps({"step": record.step, "sets": ["eval"]}).encode(),
                "details/step-1000/eval/picture.png": chance.randbytes(20_000),
            }.items():
                (run.path / path).parent.mkdir(parents=True)
                (run.path / path).write_bytes(content)
        Results(run).path(record.step).write_text(json.dumps({"global_step": record.step, **scores}))
    sweep.write(RunDirectory(folder))


def _processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, nargs="+", default=[250, 1000, 2000])
    parser.add_argument("--predictions", action="store_true", help="Give each trial predictions and a picture.")
    options = parser.parse_args()
    for runs in options.runs:
        with tempfile.TemporaryDirectory() as folder:
            write_sweep(Path(folder), runs, options.predictions)
            started, used = time.perf_counter(), _processor_seconds()
            command = [sys.executable, str(RUN), "--mode=report", f"--run_dir={folder}"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            wall, processor = time.perf_counter() - started, _processor_seconds() - used
            size = Path(folder, "report.html").stat().st_size / 1e6
            print(f"{runs} runs: {wall:.1f} s, {processor:.1f} s of CPU, report.html {size:.1f} MB", flush=True)


if __name__ == "__main__":
    main()
