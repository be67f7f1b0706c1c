"""Kills a trainer and its watcher at random moments, and checks that nothing is lost.

From a checkout with the dev extra:  python -m benchmarks.faults --kills=100 [--study | --search]
"""

import argparse
import collections
import random
import re
import tempfile
import time
from pathlib import Path

from benchmarks import study_faults
from expkit.session.checkpoint import Checkpoint
from expkit.storage import atomic
from tests.processes import Process
from tests.runs_on_disk import assert_same_run, evaluated, load, steps, toy

SAVE_EVERY = 3
STEPS_PER_KILL = 15


def survive(folder: Path, kills: int, seed: int) -> dict[str, int]:
    """Raises AssertionError if any work is lost. Returns the number of kills of each kind."""
    chance = random.Random(seed)
    total = STEPS_PER_KILL * kills
    settings = [
        f"Experiment.train_steps={total}",
        f"Experiment.checkpoint_every={SAVE_EVERY}",
        "Experiment.eval_every=10",
        "Experiment.actions=[@action.gate]",
        "Experiment.keep_checkpoints=1",
        f"Experiment.keep_for_watchers={total}",
        "task.toy.width=20000",  # Wide, so that a fair share of the kills lands inside a save.
    ]
    run = folder / "run"
    _open_gate(folder, 0)
    commands = {"trainer": toy(*settings), "watcher": toy(*settings, mode="eval")}
    at_work = {"trainer": r"step \d+/", "watcher": "Evaluated|Waiting"}
    alive = {"watcher": Process(*commands["watcher"], cwd=folder).until("No trainer is running")}
    alive["trainer"] = Process(*commands["trainer"], cwd=folder)
    watchers, first_written = [alive["watcher"]], {}
    tally: collections.Counter[str] = collections.Counter()
    try:
        while tally["trainer"] + tally["watcher"] < kills:
            role = chance.choice(["trainer", "trainer", "watcher"])
            victim = alive[role]
            if chance.random() < 0.85:  # Otherwise it may still be starting, restoring or clearing up.
                victim.until(lambda: re.search(at_work[role], victim.stderr))  # noqa: B023
            _open_gate(folder, STEPS_PER_KILL * (tally["trainer"] + tally["watcher"] + 1))
            time.sleep(chance.uniform(0, 0.3))
            assert victim.code is None, f"The {role} ended by itself:\n{victim.stderr}"
            victim.kill()
            tally[role] += 1
            if role == "trainer":
                tally["inside a save"] += any(run.glob("checkpoints/.*.draft"))
                _check_readable(run)
            for path in run.glob("result_*.json"):
                assert first_written.setdefault(path, path.stat().st_mtime_ns) == path.stat().st_mtime_ns, path
            alive[role] = Process(*commands[role], cwd=folder)
            watchers += [alive[role]] if role == "watcher" else []
        _open_gate(folder, total + 1)
        for role in ("trainer", "watcher"):
            alive[role].wait(0, timeout=900)
    finally:
        for process in alive.values():
            process.kill()

    Process(*toy(*settings, run_dir="whole"), cwd=folder).wait(0, timeout=900)
    assert_same_run(run, folder / "whole")
    assert evaluated(run) == list(range(SAVE_EVERY, total + 1, SAVE_EVERY))
    announced = [step for watcher in watchers for step in re.findall(r"Evaluated step (\d+)", watcher.stderr)]
    assert len(announced) == len(set(announced))
    assert not (run / "set_aside").exists()
    return {**tally, "checkpoints, each evaluated once": len(evaluated(run))}


def _open_gate(folder: Path, step: int) -> None:
    """Lets the trainer go on to `step`, which spreads the kills over the run on a machine of any speed."""
    atomic.write_text(folder / "gate", str(step))


def _check_readable(run: Path) -> None:
    if (run / "run.json").exists():
        assert load(run / "run.json")["step"] <= max(steps(run), default=0)
    if steps(run):
        Checkpoint.read(run / f"checkpoints/ckpt-{steps(run)[-1]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--study", action="store_true", help="Kill a study's command and its runs instead.")
    parser.add_argument("--search", action="store_true", help="Kill those of a search with halving instead.")
    arguments = parser.parse_args()
    kill = study_faults.survive if arguments.study else study_faults.survive_search if arguments.search else survive
    with tempfile.TemporaryDirectory() as folder:
        for name, count in kill(Path(folder), arguments.kills, arguments.seed).items():
            print(f"{name}: {count}")
    print("Final weights, optimizer state and metrics.jsonl equal those of an uninterrupted run.")


if __name__ == "__main__":
    main()
