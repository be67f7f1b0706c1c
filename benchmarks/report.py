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

from expkit.config.settings import Setting
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.runs.results import Results
from expkit.runs.sweep import Entry, SweepRecord

RUN = Path(__file__).parent.parent / "run.py"
SETTINGS, LINES, LOGS, EVALUATIONS, SEEDS = 80, 100, 7, 10, 5


def write_sweep(folder: Path, runs: int) -> None:
    """Writes trials shaped like SimCLR's. It skips the atomic writers, whose flushing would take minutes."""
    chance = random.Random(0)
    sweep = SweepRecord(metric="label_top_1_accuracy", direction="max")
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
        Results(run).path(record.step).write_text(json.dumps({"global_step": record.step, **scores}))
    sweep.write(RunDirectory(folder))


def _processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, nargs="+", default=[250, 1000, 2000])
    for runs in parser.parse_args().runs:
        with tempfile.TemporaryDirectory() as folder:
            write_sweep(Path(folder), runs)
            started, used = time.perf_counter(), _processor_seconds()
            command = [sys.executable, str(RUN), "--mode=report", f"--run_dir={folder}"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            wall, processor = time.perf_counter() - started, _processor_seconds() - used
            size = Path(folder, "report.html").stat().st_size / 1e6
            print(f"{runs} runs: {wall:.1f} s, {processor:.1f} s of CPU, report.html {size:.1f} MB", flush=True)


if __name__ == "__main__":
    main()
