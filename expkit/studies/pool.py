"""Runs trials side by side on this machine, and shows how they are doing."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import rich.live
import rich.table
import rich.text

from expkit.errors import ExpkitError, Preempted
from expkit.launch import processes
from expkit.launch.job import Job
from expkit.runs import history
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.runtime import console, machine, memory_limit, signals

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_MEMORY_MARGIN = 4  # The export takes more, and the next trial may be a larger one.


@dataclasses.dataclass
class Running:
    """A trial's process, and what messages call it."""

    run: RunDirectory
    child: processes.Child
    name: str = ""

    @property
    def output(self) -> Path:
        return output(self.run)


def output(run: RunDirectory) -> Path:
    return run.logs / "console.log"


class Pool(contextlib.ExitStack):
    """Has `size` slots, each with its share of the cores and GPUs. On exit, running trials save and stop.

    Args:
        root: The folder from which trials are named. By default they have their own directory's name.
        overlaps: A trial that has handed over gives its slot to the next, if there is memory for both.

    Attributes:
        waiting: How many trials have yet to start.
    """

    def __init__(self, size: int, total: int, root: Path | None = None, overlaps: bool = False) -> None:
        super().__init__()
        cores = machine.cores()
        threads = {"TF_NUM_INTRAOP_THREADS": os.environ.get("TF_NUM_INTRAOP_THREADS") or str(max(1, cores // size))}
        self._environments = [{**gpus, **threads} for gpus in processes.share_gpus(size)] if size > 1 else [{}]
        self._slots: list[Running | None] = [None] * size
        self._finishing: list[Running] = []
        self._most_finishing = size if overlaps else 0
        self.waiting, self._ended, self._root = total, 0, root
        self._live = rich.live.Live(console=console.errors, auto_refresh=False, transient=True, redirect_stdout=False)
        if console.errors.is_terminal:
            self.enter_context(self._live)
        self.callback(self._stop_all)

    @property
    def running(self) -> list[Running]:
        return [*self._finishing, *filter(None, self._slots)]

    def has_room(self) -> bool:
        return None in self._slots

    def start(self, job: Job) -> None:
        slot, run = self._slots.index(None), RunDirectory(job.run_dir)
        run.adopt()
        name = str(run.path.relative_to(self._root or run.path.parent))
        self._slots[slot] = Running(run, processes.Child(job, self._environments[slot], output(run)), name)
        self.waiting -= 1
        log.info("Started %s.", name, extra={"file_only": console.errors.is_terminal})

    def poll(self) -> Iterator[Running]:
        """Waits a moment, and yields the trials that have ended. Raises Preempted if a signal has come."""
        if all(trial.child.code is None for trial in self.running):
            processes.wait([trial.child for trial in self.running], _POLL_SECONDS)
        signals.check()
        for trial in self.running:
            if trial.child.code is not None:
                self._release(trial)
                self._ended += 1
                yield trial
            elif trial in self._slots and self._may_overlap(trial):
                self._release(trial)
                self._finishing.append(trial)
        if console.errors.is_terminal:
            self._live.update(self._table(), refresh=True)

    def run_all(self, jobs: list[Job], ended: Callable[[Running], None]) -> None:
        waiting = jobs[::-1]
        while waiting or self.running:
            while waiting and self.has_room():
                self.start(waiting.pop())
            for trial in self.poll():
                ended(trial)

    def _release(self, trial: Running) -> None:
        self._slots = [None if other is trial else other for other in self._slots]
        self._finishing = [other for other in self._finishing if other is not trial]

    def _may_overlap(self, trial: Running) -> bool:
        peak = trial.child.handed_over()
        if not peak or len(self._finishing) >= self._most_finishing:
            return False
        return memory_limit.available_bytes() > _MEMORY_MARGIN * peak * len(self._slots)

    def _stop_all(self) -> None:
        for trial in self.running:
            trial.child.stop()
        while any(trial.child.code is None for trial in self.running):
            processes.wait([trial.child for trial in self.running], _POLL_SECONDS)

    def _table(self) -> rich.table.Table:
        caption = f"{self._ended} ended, {self.waiting} waiting"
        table = rich.table.Table("trial", "step", "loss", box=None, caption=caption)
        for trial in self.running:
            step, loss = "starting", ""
            with contextlib.suppress(OSError, ExpkitError, IndexError):
                row = history.read(trial.run)[-1]
                step = f"{row['step']}/{Record.read(trial.run).total_steps}"
                loss = console.number(row["train/total_loss"])
            table.add_row(rich.text.Text(trial.name), step, loss)
        return table


def complaint(trial: Running) -> str:
    """Says why a trial's process ended badly."""
    code = trial.child.code or 0
    if code < 0 or code == Preempted.exit_code:
        return "it was stopped by a signal" if code > 0 else f"it was killed by signal {-code}"
    text = trial.output.read_text("utf-8", "replace").strip()
    _, error, message = text.rpartition("\nError: ")
    return message if error and "\nRun directory" not in message else text.rpartition("\n")[2]
