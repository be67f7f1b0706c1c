"""Times `--mode=status` and the training command on a finished study: python -m benchmarks.study --runs=1000

Two runs are trained. The others are copies of them with their own settings.
"""

import argparse
import contextlib
import dataclasses
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from expkit.jobs.job import isolated
from expkit.modes.job import ExperimentJob
from expkit.runs import origin
from expkit.runs.directory import RunDirectory
from expkit.runs.options import Options
from expkit.runs.record import Record
from expkit.runs.results import Results
from expkit.storage import atomic
from expkit.studies import files, plan

RUN = Path(__file__).resolve().parents[1] / "run.py"
RATES = 9

FILES = {
    "pretrain.gin": "include 'simclr.gin'\nExperiment.train_steps = 2\nsweep.seeds = {seeds}\n",
    "linear.gin": """include 'simclr_linear_eval.gin'
Experiment.train_steps = 2
study.after = {{'PRETRAINED': 'pretrain.gin'}}
sweep.grid = {{'LEARNING_RATE': {rates}}}
""",
}


def write_files(seeds: int, rates: int) -> None:
    for name, text in FILES.items():
        Path(name).write_text(text.format(seeds=seeds, rates=[(step + 1) / 1000 for step in range(rates)]))


def command(*flags: str) -> tuple[float, str]:
    started = time.perf_counter()
    done = subprocess.run([sys.executable, RUN, *flags], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return time.perf_counter() - started, done.stdout + done.stderr


def fill_with_copies() -> None:
    with isolated(), plan.imported(files.read(["linear.gin"], []), ExperimentJob) as planner:
        planned = planner.plan(Options(), planner.default_folder())
        planned.begin()
    for stage in planned.stages:
        for node in stage.nodes[1:]:
            _copy(stage.nodes[0].run, node.run, node.trial.inputs)


def _copy(trained: RunDirectory, run: RunDirectory, inputs: dict) -> None:
    unread = shutil.ignore_patterns("export", "tensorboard")
    shutil.copytree(trained.path, run.path, ignore=unread, dirs_exist_ok=True)
    record = Record.read(run)
    inputs = inputs | origin.files_of(record.training.inputs)  # All parents have the same weights.
    weights = origin.Training(uuid.uuid4().hex, origin.for_training(inputs)).as_json()
    settings = {key: inputs[key] for key in record.settings}
    dataclasses.replace(record, id=weights["run_id"], settings=settings, origin=weights).write(run)
    stored = Results(run).origins / Results(run).path(record.step).name
    atomic.write_json(stored, atomic.read_json(stored) | {"weights": weights})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--folder", type=Path, help="An empty folder in which to keep the study.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(arguments.folder or scratch):
        write_files(seeds=1, rates=1)
        command("--gin_file=linear.gin")
        write_files(seeds=arguments.runs // (1 + RATES), rates=RATES)
        fill_with_copies()
        for name, flags, proof in (
            (
                "The same command, which has to write the report and the exports",
                ["--gin_file=linear.gin"],
                ": 0 to run",
            ),
            ("The same command again", ["--gin_file=linear.gin"], ": 0 to run"),
            ("--mode=status with the gin file", ["--gin_file=linear.gin", "--mode=status"], " done.\n"),
            ("--mode=status with --run_dir alone", ["--run_dir=runs/linear", "--mode=status"], " done.\n"),
        ):
            seconds, printed = command(*flags)
            assert proof in printed, printed[-2000:]
            print(f"{name}: {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()
