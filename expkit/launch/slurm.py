"""Submits runs to Slurm, where they save before the time limit, requeue themselves and finish."""

import contextlib
import dataclasses
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from expkit import registry
from expkit.errors import Preempted, UsageError
from expkit.launch import processes
from expkit.launch.job import Job
from expkit.parameters import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, Role
from expkit.runs.directory import EARLY, RunDirectory
from expkit.runtime import console, gpus

log = logging.getLogger(__name__)

_TIME_LIMIT_SIGNAL = "SIGUSR2"  # submitit's choice.
# These say where the cluster is, and what the user's jobs get by default. submitit would drop them too.
_USERS_OWN = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SBATCH_")


@dataclasses.dataclass(frozen=True)
class Slurm:
    """Submits training as a Slurm job instead of running it here. docs/cluster.md describes each setting."""

    partition: str | None = None
    account: str | None = None
    nodes: PositiveInt = 1
    tasks_per_node: PositiveInt = 1
    gpus_per_node: NonNegativeInt = 0
    cpus_per_task: PositiveInt | None = None
    memory_gb: PositiveFloat | None = None
    time: PositiveInt | str = 240
    signal_seconds: PositiveInt = 120
    most_requeues: NonNegativeInt = 100
    setup: tuple[str, ...] = ()
    options: Mapping[str, str | int | bool] | None = None
    watcher: bool = False
    watcher_gpus: NonNegativeInt = 0
    watcher_timeout: NonNegativeFloat = 3600.0

    def __post_init__(self) -> None:
        if self.signal_seconds >= _seconds(self.time):
            raise UsageError("slurm.time must be longer than slurm.signal_seconds, or the job would never train.")
        if self.gpus_per_node % self.tasks_per_node:
            raise UsageError("slurm.gpus_per_node must be a multiple of slurm.tasks_per_node.")
        if not shutil.which("sbatch"):
            raise UsageError("The config has slurm settings, but this machine has no sbatch.")

    def launch(self, job: Job) -> bool:
        """Returns False: the run has not ended yet."""
        self.launch_array([job], RunDirectory(job.run_dir), None)
        return False

    def launch_array(self, jobs: Sequence[Job], folder: RunDirectory, at_once: int | None) -> list[str]:
        """Submits one job, or several as an array of which `at_once` may run together, and their watchers.

        Returns the id of each of `jobs`.
        """
        output, name = folder.logs / "slurm", folder.path.name
        trainers = self._submit(jobs, output, name, at_once)
        array = trainers[0].partition("_")[0]
        log.info("Submitted job %s. Its output goes to %s. Stop it with: scancel %s", array, output, array)
        for job, trainer in zip(jobs, trainers, strict=True) if self.watcher else ():
            RunDirectory(job.run_dir).watch(EARLY)  # It may be queued for longer than checkpoints are kept.
            alone = self.beside(dependency=f"after:{trainer}")
            watch = dataclasses.replace(job, mode="eval", checkpoint=None, eval_timeout=self.watcher_timeout)
            log.info("Submitted a watcher, job %s.", *alone._submit([watch], output, f"watch-{name}", None))
        return trainers

    def with_options(self, **options: str) -> "Slurm":
        return dataclasses.replace(self, options={**(self.options or {}), **options})

    def beside(self, **options: str) -> "Slurm":
        """Returns the settings for a job of one task that does not train."""
        small = dataclasses.replace(self, nodes=1, tasks_per_node=1, gpus_per_node=self.watcher_gpus, watcher=False)
        return small.with_options(**options)

    def _submit(self, jobs: Sequence[Job], folder: Path, name: str, at_once: int | None) -> list[str]:
        import submitit

        if "%" in str(folder):
            raise UsageError(f"Slurm reads the % in {folder} as a pattern. Choose another --run_dir.")
        executor = submitit.SlurmExecutor(folder)
        executor.update_parameters(**self._parameters(name), array_parallelism=at_once or len(jobs))
        try:
            with _outside_any_job(), executor.batch():
                sharing = self.tasks_per_node if self.gpus_per_node else 1
                submitted = [executor.submit(_InSlurm(job, self.most_requeues, sharing)) for job in jobs]
        except submitit.core.utils.FailedJobError as error:
            raise UsageError(f"Slurm refused the job: {str(error).strip()}") from None
        return [job.job_id for job in submitted]

    def _parameters(self, name: str) -> dict[str, Any]:
        # A checkout need not be installed.
        importable = shlex.quote(str(Path(registry.__file__).parent.parent))
        return {
            "job_name": name,
            "partition": self.partition,
            "account": self.account,
            "nodes": self.nodes,
            "ntasks_per_node": self.tasks_per_node,
            # Not for each task: control groups would hide its peers' GPUs from it, and NCCL needs to reach them.
            "gpus_per_node": self.gpus_per_node or None,
            "cpus_per_task": self.cpus_per_task,
            "mem": self.memory_gb and f"{round(self.memory_gb * 1024)}M",
            "signal_delay_s": self.signal_seconds,
            "stderr_to_stdout": True,
            "setup": [f'export PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{importable}', *self.setup],
            # Since Slurm 22.05, srun no longer takes this from the job.
            "srun_args": [f"--cpus-per-task={self.cpus_per_task}"] if self.cpus_per_task else [],
            "additional_parameters": {
                "time": self.time,
                "requeue": True,
                **{option.lstrip("-"): value for option, value in (self.options or {}).items() if value is not False},
            },
        }


@contextlib.contextmanager
def _outside_any_job() -> Iterator[None]:
    """Keeps the tasks, memory and GPUs of a job that submits others from becoming theirs."""
    import submitit

    if "SLURM_JOB_ID" not in os.environ:
        yield
        return
    settings = {name: value for name, value in os.environ.items() if name.startswith(_USERS_OWN)}
    with submitit.helpers.clean_env(extra_names=["CUDA_VISIBLE_DEVICES", "TF_CONFIG"]):
        os.environ.update(settings)
        yield


@dataclasses.dataclass(frozen=True)
class _InSlurm:
    """`sharing` is the number of tasks that divide a node's GPUs among them."""

    job: Job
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
        restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        try:
            # A run goes back to a chosen step once, not after every requeue.
            dataclasses.replace(self.job, checkpoint=None if restarts else self.job.checkpoint)()
        except Preempted as stop:
            # SIGTERM is scancel, or a preemption after which Slurm requeues the job itself.
            if (
                stop.signal == _TIME_LIMIT_SIGNAL
                and os.environ["SLURM_PROCID"] == "0"
                and restarts < self.most_requeues
            ):
                print("Saved before the time limit. Requeueing.", flush=True)
                array = [os.environ.get(f"SLURM_ARRAY_{part}_ID") for part in ("JOB", "TASK")]
                job_id = "_".join(map(str, array)) if all(array) else os.environ["SLURM_JOB_ID"]
                subprocess.run(["scontrol", "requeue", job_id], check=True)
            raise


def _seconds(time: int | str) -> int:
    """Reads minutes, or Slurm's [days-]hours:minutes:seconds."""
    if parts := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", str(time)):
        return sum(int(part or 0) * unit for part, unit in zip(parts.groups(), (86400, 3600, 60, 1), strict=True))
    if not str(time).isdecimal():
        # Slurm reads '12:00' as twelve minutes, which is rarely what was meant.
        raise UsageError(f"slurm.time must be a number of minutes, or like '12:00:00' or '2-00:00:00', not {time!r}.")
    return 60 * int(time)


registry.add(registry.Component("slurm", Slurm, role=Role.LAUNCH))
