"""Trains with several worker processes on this machine."""

import contextlib
import dataclasses
import logging
import socket
from typing import Annotated

from expkit import registry
from expkit.engines import processes
from expkit.engines.engine import Resources
from expkit.errors import Preempted, RunError, UsageError
from expkit.jobs.job import Job, isolated
from expkit.parameters import Range, Role
from expkit.runs.results import Result
from expkit.runtime import gpus, memory_limit, signals
from expkit.runtime.topology import Topology

log = logging.getLogger(__name__)

_LEAST_WORKER_BYTES = 100 * 2**20


@dataclasses.dataclass(frozen=True)
class LocalWorkers:
    """Starts `count` workers on this machine, which share out its GPUs, and waits for them.

    Attributes:
        count: There must be a GPU for each worker, or none at all, since NCCL refuses two workers on one.
    """

    count: Annotated[int, Range(at_least=1, at_most=256)] = 2


def run(job: Job, resources: Resources) -> Result:
    """Calls the job in this process, or in as many workers as it asks for."""
    if "local_workers" not in resources:
        return job()
    check(resources)
    with isolated(job.directory):
        return _on_workers(job, resources["local_workers"].count)


def check(resources: Resources, jobs: int = 1) -> None:
    """Refuses more workers than the memory holds, or than a run has GPUs if they are divided among `jobs` runs."""
    count = resources["local_workers"].count if "local_workers" in resources else 1
    if count > 1 and 0 < (free := memory_limit.shared_bytes()) < count * _LEAST_WORKER_BYTES:
        raise UsageError(f"local_workers.count is {count}, but {free / 2**30:.1f} GiB of memory cannot hold so many.")
    if gpus.visible() and (present := max(1, len(gpus.visible()) // jobs)) < count:
        raise UsageError(
            f"local_workers.count is {count}, but there are only {present} GPU(s) for this run, and NCCL refuses two "
            "workers on one. Lower it, or set CUDA_VISIBLE_DEVICES=-1 to run the workers on the CPU."
        )


def _on_workers(job: Job, count: int) -> Result:
    addresses, logs = _free_addresses(count), job.directory.logs
    log.info("Starting %d workers. All but the first write to %s.", count, logs / "worker-<n>.log")
    workers = [
        processes.Child(
            job,
            {"TF_CONFIG": Topology(addresses, index, "").tf_config(), **share},
            logs / f"worker-{index}.log" if index else None,
        )
        for index, share in enumerate(processes.share_gpus(count))
    ]
    try:
        failed = _supervise(workers)
    finally:
        for worker in workers:
            worker.kill()
    if failed is not None:
        where = f"See {logs}/worker-{failed}.log." if failed else "Its message is above."
        error = UsageError if workers[failed].code == UsageError.exit_code else RunError
        raise error(f"Worker {failed} ended with code {workers[failed].code}. {where}")
    if any(worker.code for worker in workers):
        raise Preempted(stop.name if (stop := signals.received()) else "a signal to a worker")
    return workers[0].result()


def _supervise(workers: list[processes.Child]) -> int | None:
    """Waits for all, and returns the index of the first that failed."""
    failed, patience, stopped = None, 50, False
    while True:
        codes = [worker.code for worker in workers]  # Read once, since a worker could end between two reads.
        if failed is None:
            failed = next((i for i, code in enumerate(codes) if code not in (None, 0, Preempted.exit_code)), None)
        # The others get five seconds to record the failure. One that has not joined yet would wait far longer.
        patience -= any(codes)
        if None not in codes or not patience:
            return failed
        processes.wait(workers, 0.1)
        if signals.received() and not stopped:
            stopped = True
            for worker in workers:
                worker.stop()


def _free_addresses(count: int) -> tuple[str, ...]:
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return tuple(f"127.0.0.1:{server.getsockname()[1]}" for server in servers)


registry.add(registry.Component("local_workers", LocalWorkers, role=Role.LAUNCH))
