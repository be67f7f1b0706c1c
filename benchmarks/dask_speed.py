"""Times the Dask engine against this machine's own, on loopback.

python -m benchmarks.dask_speed dispatch|trials|scale

dispatch  What a job takes on Dask beyond what it takes here, on a shared disk.
trials    Sixteen trials of classify.gin on two one-core workers, and with --jobs=2.
scale     How busy 10,000 jobs keep 500 workers. The planner, the scheduler and the engine are real and take the time
          that they take. The cluster is a fake, whose jobs last --seconds on average by a clock that skips idle time.
"""

import argparse
import contextlib
import heapq
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from benchmarks.jobs import ENVIRONMENT, STEPS, expkit, seconds

ON_DASK = "--gin_bindings=dask.scheduler_file='cluster.json'"


@contextlib.contextmanager
def cluster(folder: Path, workers: int) -> Iterator[None]:
    flags = ["--scheduler-file=cluster.json", "--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--no-dashboard"]
    roles = [["distributed.cli.dask_scheduler", "--port=0"]]
    roles += [["distributed.cli.dask_worker", "--nthreads=1", "--no-nanny"]] * workers
    options: dict[str, Any] = {"cwd": folder, "env": ENVIRONMENT, "stderr": subprocess.DEVNULL}
    processes = [subprocess.Popen([sys.executable, "-m", *role, *flags], **options) for role in roles]
    try:
        time.sleep(8)
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def write_sweep(folder: Path, count: int) -> str:
    (folder / "steps.py").write_text(STEPS)
    grid = f"sweep.grid = {{'job.note.number': {list(range(count))}}}"
    (folder / f"{count}.gin").write_text(f"import steps\nJob.function = @job.note\n{grid}\n")
    return f"--gin_file={count}.gin"


def dispatch(folder: Path, arguments: argparse.Namespace) -> None:
    def each(name: str, *flags: str) -> float:
        one, many = (seconds(expkit(write_sweep(folder, n), f"--run_dir={name}{n}", *flags), folder) for n in (1, 51))
        return (many - one) / 50

    here = each("here")
    with cluster(folder, 1):
        there = each("there", ON_DASK)
    print(f"A job takes {here:.3f} s here and {there:.3f} s on Dask, which adds {there - here:.3f} s.")


def trials(folder: Path, arguments: argparse.Namespace) -> None:
    bindings = ["sweep.seeds=16", f"Experiment.train_epochs={arguments.epochs}"]
    sweep = expkit("--gin_file=classify.gin", *(f"--gin_bindings={own}" for own in bindings))
    ratios = []
    for repeat in range(arguments.repeats):
        here = seconds([*sweep, f"--run_dir=here{repeat}", "--jobs=2"], folder)
        with cluster(folder, 2):
            there = seconds([*sweep, f"--run_dir=there{repeat}", ON_DASK], folder)
        ratios.append(there / here)
        print(f"--jobs=2 takes {here:.1f} s, and two workers {there:.1f} s.", flush=True)
    print(f"The median ratio is {statistics.median(ratios):.2f}.")


def scale(folder: Path, arguments: argparse.Namespace) -> None:
    from expkit import run
    from expkit.commands import study
    from expkit.engines.dask import agent, engine, launcher, shares
    from expkit.engines.dask.cluster import Host, Joined

    chance, ends, spans, skipped = random.Random(0), [], [], [0.0]

    def now() -> float:
        return time.process_time() + skipped[0]  # So that other programs do not count.

    class Simulated(engine.DaskEngine):
        def connect(self) -> None:
            for name in map(str, range(0 if self._hosts else 500)):
                offer = agent.Offer(name, shares.Capacity(name, 8, ("0",), 64), True)
                self._handle(Joined(Host(name, name, offer, True, name, name, None)))
            self._threads = SimpleNamespace(submit=self.begin)

        def begin(self, attempt: Any, task: Any, host: Host, *details: Any) -> Any:
            spans.append((now(), now() + arguments.seconds * chance.uniform(0.5, 1.5)))
            heapq.heappush(ends, (spans[-1][1], len(spans), task, host))
            return SimpleNamespace(add_done_callback=lambda function: None)

        def _listen(self, seconds: float) -> None:
            skipped[0] += max(0, ends[0][0] - now())
            while ends and ends[0][0] <= now():
                outcome = SimpleNamespace(result=lambda: launcher.Outcome(0, {}))
                self._handle(engine._Returned(*heapq.heappop(ends)[2:], outcome))

        def _verify(self, task: Any) -> None:
            """No job has written anything."""

    os.chdir(folder)
    write_sweep(folder, 10_000)
    quiet = contextlib.redirect_stderr((folder / "log").open("w"))
    with mock.patch.object(study, "DaskEngine", Simulated), mock.patch.object(study, "_finish"), quiet:
        run("10000.gin", "dask.address='127.0.0.1:1'")
    first, last = spans[0][0], spans[-1][0]
    busy = sum(min(end, last) - start for start, end in spans) / (500 * (last - first))
    print(f"{len(spans):,} jobs kept the workers {busy:.1%} busy, from the first job's start to the last one's.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["dispatch", "trials", "scale"])
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        {"dispatch": dispatch, "trials": trials, "scale": scale}[arguments.what](Path(folder), arguments)


if __name__ == "__main__":
    main()
