"""Runs jobs side by side on this machine."""

import dataclasses
import functools
import importlib
import multiprocessing.connection
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from expkit.engines import processes, workers
from expkit.engines.engine import Ended, Handle, Resources
from expkit.errors import Preempted
from expkit.jobs.job import Job
from expkit.runtime import full_disk, machine, memory_limit

_POLL_SECONDS = 0.5
_MEMORY_MARGIN = 4  # The export takes more, and the next job may be a larger one.


@dataclasses.dataclass
class _Running:
    """`slot` is None once the job has handed over. Its console output begins at byte `start` of `output`."""

    child: processes.Child
    slot: int | None
    output: Path
    start: int
    key: str | None
    is_stopping: bool = False


class LocalEngine:
    """Has `width` slots, each with its share of the cores and GPUs.

    A slot keeps its process for the next job with the same `process_key`. A job without one gives its slot to the
    next when it has almost finished training, if there is memory for both.
    """

    is_queue = False

    def __init__(self, width: int) -> None:
        self.width = width
        threads = os.environ.get("TF_NUM_INTRAOP_THREADS") or str(max(1, machine.cores() // width))
        shares = [{**gpus, "TF_NUM_INTRAOP_THREADS": threads} for gpus in processes.share_gpus(width)]
        self._environments = shares if width > 1 else [{}]
        self._running: dict[Handle, _Running] = {}
        self._waiting: dict[int, tuple[str | None, processes.Child]] = {}  # By slot.

    def has_room(self) -> bool:
        return bool(self._free_slots())

    def submit(self, job: Job, resources: Resources, after: Sequence[Handle] = ()) -> Handle:
        return self.start(job, functools.partial(workers.run, job, resources))

    def start(self, job: Job, work: Callable[[], object], share: Mapping[str, str] | None = None) -> Handle:
        """Calls `work` in the job's process. `share` is that process's environment, in place of its slot's."""
        importlib.import_module(job.preload)
        job.directory.adopt()
        output, handle = job.directory.logs / "console.log", Handle(job)
        start = output.stat().st_size if output.exists() else 0
        key = job.process_key and f"{job.process_key} {share}"
        suitable = {slot for slot, (own, child) in self._waiting.items() if own == key and child.is_waiting}
        slot = min(suitable or self._free_slots())
        if suitable:
            child = self._waiting.pop(slot)[1]
            child.go_on(work, output, job.timeout)
        else:
            for own in [own for own in self._waiting if share or own == slot]:  # It may hold memory on the job's GPU.
                self._waiting.pop(own)[1].dismiss()
            child = processes.Child(work, share or self._environments[slot], output, job.timeout, bool(key))
        self._running[handle] = _Running(child, slot, output, start, key)
        return handle

    def poll(self, *pipes: multiprocessing.connection.Connection) -> list[Ended]:
        """Also returns as soon as one of `pipes` can be read."""
        children = [running.child for running in self._running.values()]
        if all(child.code is None for child in children):
            processes.wait(children, _POLL_SECONDS, *pipes)
        ended = []
        for handle, running in list(self._running.items()):
            if (code := running.child.code) is not None:
                del self._running[handle]
                cause = handle.job.note_timeout() if running.child.has_timed_out else code and _cause(running, code)
                failure = f"{cause} (see {running.output})" if code else ""
                ended.append(Ended(handle, code, running.child.result() or {}, failure))
                if running.slot is not None and running.key:
                    self._waiting[running.slot] = running.key, running.child
            elif running.slot is not None and self._may_overlap(running.child):
                running.slot = None
        return ended

    def stop(self, handle: Handle) -> None:
        """Has a job save and stop, without waiting for that. `poll` reports its end."""
        if not (running := self._running[handle]).is_stopping:
            running.is_stopping = True
            running.child.stop()

    def cancel(self, handles: Sequence[Handle]) -> None:
        """Returns once they have saved and gone. A second Ctrl-C kills them."""
        processes.finish(*(self._running.pop(handle).child for handle in handles if handle in self._running), stop=True)

    def close(self) -> None:
        while self._waiting:
            self._waiting.popitem()[1][1].dismiss()

    def _free_slots(self) -> set[int]:
        return set(range(self.width)) - {running.slot for running in self._running.values()}

    def _may_overlap(self, child: processes.Child) -> bool:
        peak = child.handed_over()
        if not peak or sum(running.slot is None for running in self._running.values()) >= self.width:
            return False
        return memory_limit.available_bytes() > _MEMORY_MARGIN * peak * self.width


def _cause(running: _Running, code: int) -> str:
    if code < 0 or code == Preempted.exit_code:
        return "it was stopped by a signal" if code > 0 else f"it was killed by signal {-code}"
    if full_disk.is_full(running.output):  # It could not say so itself.
        return str(full_disk.DiskFull.at(running.output.parent.parent))
    text = "\n" + running.output.read_bytes()[running.start :].decode(errors="replace").strip()
    _, error, message = text.rpartition("\nError: ")
    return message if error else text.rpartition("\n")[2]
