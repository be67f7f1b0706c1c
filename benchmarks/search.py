"""Compares a search with halving to random search, and to Optuna's Hyperband pruner with Lightning.

    python -m benchmarks.search FASHION_MNIST.npz FOLDER [--seeds 10] [--pytorch PYTHON]

The .npz has `x_train` and `y_train`. The searches stay in FOLDER, so the command can be interrupted and repeated.
"""

import argparse
import contextlib
import dataclasses
import io
import math
import statistics
import subprocess
import sys
import tempfile
import time
from fractions import Fraction
from pathlib import Path

import expkit
from expkit import report
from expkit.report.run import Run
from expkit.runs import rungs
from expkit.studies.wave import Score, Wave

STEPS, RANDOM_TRIALS, WAVE, MOST_WAVES = 1350, 27, 9, 6
METRIC = "eval/label_top_1_accuracy"
_ROOT = Path(__file__).parents[1]
# benchmarks/pytorch/search.py has the same network, data and space.
_CONFIG = f"""
Experiment.task = @task.classification
task.classification.encoder = @model.mlp
Experiment.train_data = @train/dataset.npz
Experiment.eval_data = {{'eval': @eval/dataset.npz}}
train/dataset.npz.split = 'train[:50000]'
eval/dataset.npz.split = 'train[50000:]'
Experiment.optimizer = @optimizer.adamw
Experiment.schedule = @schedule.warmup_cosine
Experiment.batch_size = 128
Experiment.eval_batch_size = 1000
Experiment.train_steps = {STEPS}
sweep.search = {{
    'Experiment.learning_rate': ('log', 1e-4, 1e-1),
    'optimizer.adamw.weight_decay': ('log', 1e-4, 1.0),
    'task.classification.dropout': ('uniform', 0.0, 0.7),
    'model.mlp.widths': [[32], [64], [128], [256]],
}}
sweep.metric = {METRIC!r}
sweep.direction = 'max'
"""


@dataclasses.dataclass(eq=False)
class _Replayed:
    """A whole run, as halving would have seen it."""

    run: Run
    state: str = "done"

    def aim_at(self, share: Fraction) -> None:
        return

    def score(self, share: Fraction) -> Score:
        curve = self.run.curves[METRIC]
        return Score(float(curve.values[curve.steps == rungs.step_at(share, STEPS)][0]), True, False)


def _best(runs: list[Run]) -> float:
    return max(run.last[METRIC].value for run in runs if run.is_final(METRIC))


def _search(config: Path, name: str, jobs: int, *bindings: str) -> list[Run]:
    with contextlib.redirect_stdout(io.StringIO()):
        expkit.run(config, bindings, run_dir=config.parent / name, jobs=jobs)
    return sorted(report.read(config.parent / name).runs, key=lambda run: run.name)


def _steps_to_reach(target: float, config: Path, seed: int, jobs: int) -> tuple[float, int]:
    """Returns the steps and the trials of all waves up to the first whose winner is as good, or infinity."""
    for trials in range(WAVE, MOST_WAVES * WAVE + 1, WAVE):
        bindings = [f"sweep.search_seed = {1000 + seed}", f"sweep.trials = {trials}", "sweep.pruning = True"]
        runs = [run for run in _search(config, f"halving-{seed}", jobs, *bindings) if int(run.name[:3]) < trials]
        if _best(runs) >= target:
            return sum(run.step or 0 for run in runs), trials
    return math.inf, trials


def _losses_of_halving(runs: list[Run]) -> list[float]:
    """Returns, for each wave of these whole runs, by how much the trial that halving keeps falls short of the best."""
    losses = []
    for first in range(0, len(runs), WAVE):
        trials = {n: [_Replayed(run)] for n, run in enumerate(runs[first : first + WAVE]) if run.is_final(METRIC)}
        wave = Wave(trials, rungs.shares(3, 3), 3, lambda own, share: own[0].score(share))
        wave.advance()
        kept = [trials[number][0].run for number, verdict in wave.verdicts.items() if verdict.state == "complete"]
        losses.append(_best(runs[first : first + WAVE]) - _best(kept))
    return losses


def _seconds(command: list[str]) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        started = time.perf_counter()
        subprocess.run(command, cwd=scratch, check=True, stderr=subprocess.DEVNULL)
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--jobs", type=int, default=1, help="For the steps. The times are always those of one job.")
    parser.add_argument("--pytorch", help="A Python with lightning and optuna.")
    parser.add_argument("--timed", type=int, default=3, help="How many of the seeds to time.")
    arguments = parser.parse_args()
    config, data = arguments.folder.absolute() / "search.gin", arguments.data.absolute()
    config.parent.mkdir(parents=True, exist_ok=True)
    config.write_text(f"{_CONFIG}dataset.npz.path = {str(data)!r}\n")

    whole = ["sweep.sampler = 'random'", f"sweep.trials = {RANDOM_TRIALS}", f"Experiment.eval_every = {STEPS // 9}"]
    seeds = range(arguments.seeds)
    randoms = [_search(config, f"random-{n}", arguments.jobs, *whole, f"sweep.search_seed = {n}") for n in seeds]
    target = statistics.median(map(_best, randoms))
    print(f"The median best {METRIC} of {RANDOM_TRIALS} random trials: {target:.4f}")
    losses = [loss for runs in randoms for loss in _losses_of_halving(runs)]
    lost = [loss for loss in losses if loss]
    print(f"Halving stops the best of {WAVE} in {len(lost)} of {len(losses)} waves.", end=" ")
    print(f"Its winner is then worse by {statistics.median(lost or [0]):.4f} (median), {max(losses):.4f} (most).")

    reached = [_steps_to_reach(target, config, seed, arguments.jobs) for seed in seeds]
    shares = [steps / (RANDOM_TRIALS * STEPS) for steps, _ in reached]
    print(f"Share of their steps in which halving reaches it: {statistics.median(shares):.2f} (median; target 0.33)")
    print("By seed:", *(f"{share:.2f}" for share in shares), flush=True)

    timed = [(seed, trials) for seed, (steps, trials) in enumerate(reached) if steps < math.inf][: arguments.timed]
    for seed, trials in timed if arguments.pytorch else ():
        bindings = [f"sweep.search_seed={1000 + seed}", f"sweep.trials={trials}", "sweep.pruning=True"]
        command = [sys.executable, str(_ROOT / "run.py"), f"--gin_file={config}"]
        ours = _seconds([*command, *(f"--gin_bindings={binding}" for binding in bindings)])
        peer = [arguments.pytorch, _ROOT / "benchmarks/pytorch/search.py", data, STEPS, seed, target]
        theirs = _seconds(list(map(str, peer)))
        print(f"Seed {seed}: {ours:.0f} s, against {theirs:.0f} s: {theirs / ours:.2f} times as fast (target 3)")


if __name__ == "__main__":
    main()
