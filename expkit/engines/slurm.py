"""Submits runs to Slurm, where they save before the time limit, requeue themselves and finish."""

import contextlib
import dataclasses
import functools
import hashlib
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from expkit import redaction, registry
from expkit.config import secrets
from expkit.engines import processes, workers
from expkit.engines.engine import Attempt, Ended, Handle, Resources
from expkit.errors import Preempted, RunError, UsageError
from expkit.jobs.job import Job
from expkit.parameters import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, Role
from expkit.runs import requeue
from expkit.runs.directory import EARLY, RunDirectory
from expkit.runs.options import Options
from expkit.runtime import console, gpus, signals
from expkit.storage import atomic

log = logging.getLogger(__name__)

_TIME_LIMIT_SIGNAL = "SIGUSR2"  # submitit's choice.
# These say where the cluster is, and what the user's jobs get by default. submitit would drop them too.
_USERS_OWN = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SBATCH_")
_LONGEST_ARRAY = 1000  # Slurm's MaxArraySize is 1001 by default.
_FOR_TRAINING = ("gres", "exclusive", "gpus", "gpus-per-task", "gpus-per-node", "ntasks")

_Work = Callable[[], object]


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
        if given := [name for name, value in (self.options or {}).items() if redaction.secret_parts(f"{name}={value}")]:
            raise UsageError(
                f"slurm.options: {given[0]!r} holds a secret, and the job's script is stored. Export it in your "
                "shell instead, since a job gets the environment of the command that submits it."
            )
        if self.gpus_per_node % self.tasks_per_node:
            raise UsageError("slurm.gpus_per_node must be a multiple of slurm.tasks_per_node.")

    def with_options(self, **options: str) -> "Slurm":
        return dataclasses.replace(self, options={**(self.options or {}), **options})

    def beside(self, **options: str) -> "Slurm":
        """Returns the settings for a job of one task that does not train."""
        kept = {key: value for key, value in (self.options or {}).items() if key.lstrip("-") not in _FOR_TRAINING}
        return dataclasses.replace(
            self, nodes=1, tasks_per_node=1, gpus_per_node=self.watcher_gpus, watcher=False, options=kept | options
        )

    def parameters(self, name: str) -> dict[str, Any]:
        """Returns what submitit calls these settings."""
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
            "setup": [f'export PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{importable}', *map(_shell, self.setup)],
            # Since Slurm 22.05, srun no longer takes this from the job.
            "srun_args": [f"--cpus-per-task={self.cpus_per_task}"] if self.cpus_per_task else [],
            "additional_parameters": {
                "time": self.time,
                "requeue": True,
                **{option.lstrip("-"): value for option, value in (self.options or {}).items() if value is not False},
            },
        }


class SlurmEngine:
    """Collects jobs, and at `poll` submits them as job arrays that depend on each other.

    Args:
        folder: The run, sweep or study that the jobs belong to.
        at_once: How many jobs of an array may run together.
        follow_up: Is called in one more job, once all have ended in whatever way.
    """

    is_queue = True

    def __init__(
        self,
        folder: RunDirectory,
        at_once: int | None = None,
        follow_up: Callable[[list[Attempt]], object] | None = None,
    ) -> None:
        self._folder, self._at_once, self._follow_up = folder, at_once, follow_up
        # The jobs of an array share their folder, their resources and their dependencies.
        self._alike: dict[tuple[Path, str, frozenset[Handle]], tuple[Resources, list[Handle]]] = {}

    def has_room(self) -> bool:
        return True

    def submit(self, job: Job, resources: Resources, after: Sequence[Handle] = ()) -> Handle:
        run, handle = job.directory.path, Handle(job)
        key = (run if run == self._folder.path else run.parent, repr(resources), frozenset(after))
        self._alike.setdefault(key, (resources, []))[1].append(handle)
        return handle

    def poll(self) -> list[Ended]:
        tag = {"comment": _tag(self._folder)} if self._follow_up else {}
        attempted: list[Attempt] = []
        arrays = []
        for (folder, _, after), (resources, handles) in self._alike.items():
            parents = ":".join(sorted(f"{handle.id}" for handle in after))
            # Without the second option, the children of a failed run would stay in the queue for ever.
            waits = {"dependency": f"afterok:{parents}", "kill-on-invalid-dep": "yes"} if after else {}
            for start in range(0, len(handles), _LONGEST_ARRAY):
                part = handles[start : start + _LONGEST_ARRAY]
                arrays.append(self._submit_array(part, resources, RunDirectory(folder), **tag, **waits))
            why = f"its job did not finish it (see {_output(RunDirectory(folder))})"
            attempted += [Attempt(own.job.directory.path, own.job.options.share, why) for own in handles]
        if self._follow_up and arrays:
            settings = resources["slurm"].beside(**tag, dependency=f"afterany:{':'.join(arrays)}")
            work = functools.partial(self._follow_up, attempted)
            last = _sbatch(settings, [work], _output(self._folder), self._folder.path.name)
            log.info(
                "The last job submits what depends on results, and writes the report. Stop all with: scancel %s",
                " ".join([*last, *arrays]),
            )
        self._alike.clear()
        return []

    def cancel(self, handles: Sequence[Handle]) -> None:
        if ids := [handle.id for handle in handles if handle.id]:
            subprocess.run(["scancel", *ids], check=False)

    def close(self) -> None:
        return

    def _submit_array(self, handles: list[Handle], resources: Resources, folder: RunDirectory, **options: str) -> str:
        """Returns the array's id, and gives each handle its own."""
        settings, output, name = resources["slurm"].with_options(**options), _output(folder), folder.path.name
        work = [functools.partial(_run_in_time, own.job, resources) for own in handles]
        for handle, own_id in zip(handles, _sbatch(settings, work, output, name, self._at_once), strict=True):
            handle.id = own_id
        array = f"{handles[0].id}".partition("_")[0]
        log.info("Submitted job %s. Its output goes to %s. Stop it with: scancel %s", array, output, array)
        for handle in handles if settings.watcher else ():
            handle.job.directory.watch(EARLY)  # It may be queued for longer than checkpoints are kept.
            watching = Options("eval", eval_timeout=settings.watcher_timeout)
            watch = dataclasses.replace(handle.job, options=watching, timeout=None)
            alone = settings.beside(dependency=f"after:{handle.id}")
            log.info("Submitted a watcher, job %s.", *_sbatch(alone, [watch], output, f"watch-{name}"))
        return array


def check(resources: Resources) -> None:
    """Refuses local workers in a job that has several tasks, each of which is a worker already."""
    if "local_workers" in resources and resources["slurm"].nodes * resources["slurm"].tasks_per_node > 1:
        raise UsageError("local_workers starts the workers of one task. With several Slurm tasks, leave it out.")


def require_sbatch() -> None:
    if not shutil.which("sbatch"):
        raise UsageError("The config has slurm settings, but this machine has no sbatch.")


def queued(folder: RunDirectory) -> dict[str, str]:
    """Returns the state of each waiting or running job of a sweep or study, by id, apart from this one."""
    if not (shutil.which("squeue") and [*folder.path.glob("logs/slurm"), *folder.path.glob("*/logs/slurm")]):
        return {}
    listed = subprocess.run(["squeue", "--noheader", "--array", "--format=%i %T %k"], capture_output=True, text=True)
    if listed.returncode:
        raise RunError(f"squeue failed, so it is unknown whether jobs of {folder} are running: {listed.stderr.strip()}")
    rows = (line.split(maxsplit=2) for line in listed.stdout.splitlines())
    own = (row for row in rows if row[2:] == [_tag(folder)] and row[1] != "COMPLETING")
    return {job: state for job, state, _ in own if job != os.environ.get("SLURM_JOB_ID")}


def require_none_queued(folder: RunDirectory) -> None:
    if jobs := queued(folder):
        raise UsageError(f"Slurm still has jobs of {folder}. Wait, or stop them with: scancel {' '.join(jobs)}")


def _shell(line: str) -> str:
    """Returns a line for the job's script, which is stored. A line with a secret comes from the environment."""
    if redaction.redact(line) == line:
        return line
    return f'eval "${{{secrets.stash(line)}:?a line of slurm.setup has a secret, so the job needs --export=ALL}}"'


def _tag(folder: RunDirectory) -> str:
    return f"expkit-{hashlib.sha256(os.fsencode(folder.path.resolve())).hexdigest()[:12]}"


def _output(folder: RunDirectory) -> Path:
    return folder.logs / "slurm"


def _sbatch(settings: Slurm, work: Sequence[_Work], output: Path, name: str, at_once: int | None = None) -> list[str]:
    """Submits one job, or several as an array, and returns their ids."""
    import submitit

    if "%" in str(output):
        raise UsageError(f"Slurm reads the % in {output} as a pattern. Choose another --run_dir.")
    require_sbatch()
    executor = submitit.SlurmExecutor(output)
    executor.update_parameters(**settings.parameters(name), array_parallelism=at_once or len(work))
    try:
        with _outside_any_job(), executor.batch():
            sharing = settings.tasks_per_node if settings.gpus_per_node else 1
            submitted = [
                executor.submit(_InSlurm(secrets.Sealed(own), settings.most_requeues, sharing)) for own in work
            ]
    except submitit.core.utils.FailedJobError as error:
        raise UsageError(f"Slurm refused the job: {str(error).strip()}") from None
    return [job.job_id for job in submitted]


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


def _run_in_time(job: Job, resources: Resources) -> None:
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
class _InSlurm:
    """`sharing` is the number of tasks that divide a node's GPUs among them."""

    work: _Work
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
            # SIGTERM is scancel, or a preemption after which Slurm requeues the job itself.
            if (
                stop.signal == _TIME_LIMIT_SIGNAL
                and os.environ["SLURM_PROCID"] == "0"
                and requeue.starts_before() < self.most_requeues
            ):
                print("Saved before the time limit. Requeueing.", flush=True)
                array = [os.environ.get(f"SLURM_ARRAY_{part}_ID") for part in ("JOB", "TASK")]
                job_id = "_".join(map(str, array)) if all(array) else os.environ["SLURM_JOB_ID"]
                subprocess.run(["scontrol", "requeue", job_id], check=True)
            raise


def _seconds(limit: int | str) -> int:
    """Reads minutes, or Slurm's [days-]hours:minutes:seconds."""
    if parts := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", str(limit)):
        return sum(int(part or 0) * unit for part, unit in zip(parts.groups(), (86400, 3600, 60, 1), strict=True))
    if not str(limit).isdecimal():
        # Slurm reads '12:00' as twelve minutes, which is rarely what was meant.
        raise UsageError(f"slurm.time must be a number of minutes, or like '12:00:00' or '2-00:00:00', not {limit!r}.")
    return 60 * int(limit)


registry.add(registry.Component("slurm", Slurm, role=Role.LAUNCH))
