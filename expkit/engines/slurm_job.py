"""What runs inside a Slurm job: it keeps to its timeout, and requeues itself before the time limit or a preemption."""

import dataclasses
import functools
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

from expkit.engines import processes, workers
from expkit.engines.engine import Resources
from expkit.errors import Preempted, RunError
from expkit.jobs.job import Job
from expkit.runs import requeue
from expkit.runtime import console, gpus, signals
from expkit.storage import atomic

_TIME_LIMIT_SIGNAL = "SIGUSR2"  # submitit's choice.

Work = Callable[[], object]


def run_in_time(job: Job, resources: Resources) -> None:
    """Runs a job that has a timeout in a child, which can be ended even if it hangs. All its starts count."""
    if not job.timeout:
        workers.run(job, resources)
        return
    run, is_first_task = job.directory, os.environ.get("SLURM_PROCID", "0") == "0"
    run.adopt()
    used = atomic.read_json(run.seconds_used) if requeue.starts_before() and run.seconds_used.exists() else 0
    began = time.monotonic() - used
    with signals.deferred():
        child = processes.Child(functools.partial(workers.run, job, resources), {}, timeout=job.timeout - used)
        processes.finish(child)
        if is_first_task:
            atomic.write_json(run.seconds_used, time.monotonic() - began)
        if child.has_timed_out:
            raise RunError(f"The run failed: {job.note_timeout()}.")
        if child.code == Preempted.exit_code:
            raise Preempted(stop.name if (stop := signals.received()) else "SIGTERM")
        if child.code:
            raise RunError(f"The run ended with code {child.code}.")


@dataclasses.dataclass(frozen=True)
class InSlurm:
    """`sharing` is the number of tasks that divide a node's GPUs among them."""

    work: Work
    most_requeues: int
    sharing: int = 1

    def __call__(self) -> None:
        if self.sharing > 1 and len(gpus.visible()) >= self.sharing:  # Otherwise Slurm has bound them already.
            os.environ.update(processes.share_gpus(self.sharing)[int(os.environ["SLURM_LOCALID"])])
        if code := console.exit_code(self._run):
            sys.exit(code)

    def checkpoint(self) -> Any:
        """Has submitit requeue a job whose time runs out before expkit has taken over the signal."""
        import submitit

        return submitit.helpers.DelayedSubmission(self)

    def _run(self) -> None:
        try:
            self.work()
        except Preempted as stop:
            array = [os.environ.get(f"SLURM_ARRAY_{part}_ID") for part in ("JOB", "TASK")]
            job_id = "_".join(map(str, array)) if all(array) else os.environ["SLURM_JOB_ID"]
            is_late = stop.signal == _TIME_LIMIT_SIGNAL
            may_requeue = os.environ["SLURM_PROCID"] == "0" and requeue.starts_before() < self.most_requeues
            if may_requeue and (is_late or _is_being_preempted(job_id)):
                print(f"Saved before {'the time limit' if is_late else 'being preempted'}. Requeueing.", flush=True)
                subprocess.run(["scontrol", "requeue", job_id], check=True)
            raise


def _is_being_preempted(job_id: str) -> bool:
    """Tells the grace time of a preemption from scancel, since both send SIGTERM.

    Slurm would requeue a job that simply exits in its grace time too, but as one whose launch has failed, and after
    `MaxBatchRequeue` such times it holds the job.
    """
    shown = subprocess.run(["scontrol", "show", "job", job_id], capture_output=True, text=True).stdout
    return bool(re.search(r"\bJobState=RUNNING\b", shown) and re.search(r"\bPreemptTime=\d", shown))
