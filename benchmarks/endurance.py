"""Shows memory and open files of a trainer and its watcher over 1,000 checkpoints.

From a checkout with the dev extra:  python -m benchmarks.endurance
"""

import tempfile
from pathlib import Path

import psutil

from tests.processes import Process
from tests.runs_on_disk import toy

MARKS = (100, 400, 700, 1000)


def main() -> None:
    settings = [
        "Experiment.train_steps=1200",
        "Experiment.checkpoint_every=1",
        "Experiment.log_every=1",
        "Experiment.keep_for_watchers=1200",
        "task.toy.width=5000",
    ]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        watcher = Process(*toy(*settings, mode="eval"), cwd=folder).until("No trainer is running")
        trainer = Process(*toy(*settings), cwd=folder)
        due = [(role, mark) for mark in MARKS for role in ("trainer", "watcher")]

        def measure() -> bool:
            for role, mark in due[:]:
                process, text = (trainer, f"step {mark}/") if role == "trainer" else (watcher, f"step {mark} ")
                if text in process.stderr:
                    system = psutil.Process(process.pid)
                    print(f"{role} at {mark:4}: {system.memory_info().rss / 2**20:.0f} MiB, {system.num_fds()} files")
                    due.remove((role, mark))
            return not due

        watcher.until(measure, timeout=1800)
        trainer.wait(0)
        watcher.wait(0)


if __name__ == "__main__":
    main()
