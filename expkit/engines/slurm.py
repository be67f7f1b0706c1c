"""Submits runs to Slurm, where they save before the time limit, requeue themselves and finish."""

import collections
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
from typing import Any, TypeVar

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
_FOR_TRAINING = ("gres", "exclusive", "gpus", "ntasks")
_NEVER_FROM_THE_SHELL = ("array", "error", "job-name", "open-mode", "output", "signal", "wait")
# The variables that are not named after their option, and the options that contradict another.
_COUNTS_AS = {
    "timelimit": "time",
    "array-inx": "array",
    "no-requeue": "requeue",
    **dict.fromkeys(("mem-per-node", "mem-per-cpu", "mem-per-gpu"), "mem"),
    **dict.fromkeys(("gpus-per-node", "gpus-per-task"), "gpus"),
}
_TOO_MANY = re.compile(r"SubmitJob|Invalid job array specification|Resource temporarily unavailable")
_SETTLE_SECONDS = 1.0  # A cancelled job counts against the limit for a moment longer.
_FULL_QUEUE_SECONDS = 3600.0

_Work = Callable[[], object]
T = TypeVar("T")


class _TooMany(UsageError):
    """Slurm would take fewer jobs, or a shorter array."""


@dataclasses.dataclass(frozen=True)
class Slurm:
    """Submits training as a Slurm job instead of running it here. None leaves a setting to the cluster.

    Attributes:
        partition: The partition to submit to.
        account: The account to charge.
        nodes: Several nodes need `Experiment.trusted_network`.
        tasks_per_node: Each task is one worker.
        gpus_per_node: They are requested for the node, and divided among its tasks by their local rank.
        cpus_per_task: The cores of each worker.
        memory_gb: The memory of each node.
        time: The time limit, in minutes or as 'HH:MM:SS' or 'D-HH:MM:SS'. It always has a value, so `SBATCH_TIMELIMIT`
            never applies.
        signal_seconds: How many seconds before the time limit the job saves.
        most_requeues: How many times the job may requeue itself.
        setup: Shell lines before the run, such as 'module load cuda'.
        options: Further options of sbatch, such as {'qos': 'long'}.
        watcher: Also submits a job that runs `--mode=eval`.
        watcher_gpus: The GPUs of that job, and of the job that ends a sweep or study.
        watcher_timeout: How many seconds the watcher waits while the training job is back in the queue.
    """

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
        kept = {key: value for key, value in (self.options or {}).items() if _option(key) not in _FOR_TRAINING}
        alone = dataclasses.replace(_Beside(**vars(self)), nodes=1, tasks_per_node=1, watcher=False)
        return dataclasses.replace(alone, gpus_per_node=self.watcher_gpus, options=kept | options)

    def overruled(self) -> dict[str, str]:
        """Returns the SBATCH_ variables that these settings replace. sbatch would prefer them to the job's script."""
        parameters = self.parameters("")
        given = [*(name for name, value in parameters.items() if value), *parameters["additional_parameters"]]
        given += [*(self.options or {}), *_NEVER_FROM_THE_SHELL, *(_FOR_TRAINING if isinstance(self, _Beside) else ())]
        options = set(map(_option, given))
        variables = ((name, value) for name, value in os.environ.items() if re.fullmatch(r"SBATCH_\w+", name))
        return {name: value for name, value in variables if _option(name.removeprefix("SBATCH_")) in options}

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


class _Beside(Slurm):
    """The settings of a job that does not train."""


class SlurmEngine:
    """Collects jobs, and at `poll` submits them as job arrays that depend on each other.

    If the cluster limits how many jobs a user may have, it submits as many as it may. The others get no id, and are
    left to the `follow_up`.

    Args:
        folder: The run, sweep or study that the jobs belong to.
        at_once: How many jobs may run together.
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
        self._tag = {"comment": _tag(folder)} if follow_up else {}
        self._submitted: dict[Handle, Attempt] = {}
        self._watchers: dict[Handle, str] = {}
        self._arrays: list[str] = []
        self._longest = _LONGEST_ARRAY

    def has_room(self) -> bool:
        return True

    def submit(self, job: Job, resources: Resources, after: Sequence[Handle] = ()) -> Handle:
        run, handle = job.directory.path, Handle(job)
        key = (run if run == self._folder.path else run.parent, repr(resources), frozenset(after))
        self._alike.setdefault(key, (resources, []))[1].append(handle)
        return handle

    def poll(self) -> list[Ended]:
        deadline = time.monotonic() + _FULL_QUEUE_SECONDS
        while self._alike:
            try:
                self._submit_all()
                self._alike.clear()
            except _TooMany as error:
                # Nobody would read the error of a job, so that waits for the user's other jobs to end.
                if not os.environ.get("SUBMITIT_EXECUTOR") or time.monotonic() > deadline:
                    need = " A sweep or study needs room for three jobs." if self._follow_up else ""
                    raise UsageError(f"{error}\nNothing is queued.{need}") from None
                self._longest, self._arrays = _LONGEST_ARRAY, []
                for _ in range(30):
                    time.sleep(_SETTLE_SECONDS)
                    signals.check()
        return []

    def cancel(self, handles: Sequence[Handle]) -> None:
        if ids := [own for handle in handles for own in (handle.id, self._watchers.get(handle)) if own]:
            subprocess.run(["scancel", *ids], check=False)

    def close(self) -> None:
        return

    def _submit_all(self) -> None:
        """Raises `_TooMany` only if none of its jobs is in the queue."""
        try:
            self._submit_arrays()
        except _TooMany:
            if not self._submitted:
                raise
        settings = [*self._alike.values()][-1][0]["slurm"]
        if last := self._follow_up and self._making_room(functools.partial(self._submit_follow_up, settings)):
            if left := sum(len(handles) for _, handles in self._alike.values()) - len(self._submitted):
                log.info("Slurm takes no more jobs for now, so %d are submitted later.", left)
            log.info(
                "The last job submits what depends on results, and writes the report. Stop all with: scancel %s",
                " ".join([last, *self._arrays]),
            )

    def _submit_arrays(self) -> None:
        # Slurm limits only the jobs of one array. So each of the places has its last array, which the next waits for.
        places = collections.deque([""] * (self._at_once or 0))
        for (folder, _, after), (resources, handles) in self._alike.items():
            while handles:
                part = handles[: self._longest]
                before = sorted(set(list(places)[: len(part)]) - {""})
                conditions = {"afterok": sorted(f"{handle.id}" for handle in after), "afterany": before}
                dependency = ",".join(":".join([kind, *ids]) for kind, ids in conditions.items() if ids)
                # Without the second option, the children of a failed run would stay in the queue for ever.
                waits = {"dependency": dependency, "kill-on-invalid-dep": "yes"} if dependency else {}
                try:
                    self._submit_array(part, resources, RunDirectory(folder), **self._tag, **waits)
                except _TooMany:
                    if len(part) == 1:
                        raise
                    self._longest = len(part) // 2
                    continue
                for _ in range(min(len(part), len(places))):
                    places.popleft()
                    places.append(self._arrays[-1])
                if resources["slurm"].watcher:
                    self._submit_watchers(part, resources["slurm"], RunDirectory(folder))
                handles = handles[len(part) :]

    def _submit_array(self, handles: list[Handle], resources: Resources, folder: RunDirectory, **options: str) -> None:
        settings, output, name = resources["slurm"].with_options(**options), _output(folder), folder.path.name
        work = [functools.partial(_run_in_time, own.job, resources) for own in handles]
        for handle, own_id in zip(handles, _sbatch(settings, work, output, name, self._at_once), strict=True):
            handle.id, why = own_id, f"its job did not finish it (see {output})"
            self._submitted[handle] = Attempt(handle.job.directory.path, handle.job.options.share, why)
        self._arrays.append(array := f"{handles[0].id}".partition("_")[0])
        log.info("Submitted job %s. Its output goes to %s. Stop it with: scancel %s", array, output, array)

    def _submit_watchers(self, handles: list[Handle], settings: Slurm, folder: RunDirectory) -> None:
        def submit(handle: Handle) -> None:
            if not handle.id:
                raise _TooMany("It has made room for the watchers of earlier jobs.")
            handle.job.directory.watch(EARLY)  # It may be queued for longer than checkpoints are kept.
            watching = Options("eval", eval_timeout=settings.watcher_timeout)
            watch = dataclasses.replace(handle.job, options=watching, timeout=None)
            alone = settings.beside(dependency=f"after:{handle.id}")
            (self._watchers[handle],) = _sbatch(alone, [watch], _output(folder), f"watch-{folder.path.name}")
            log.info("Submitted a watcher, job %s.", self._watchers[handle])

        for handle in handles:
            self._making_room(functools.partial(submit, handle), handle)

    def _submit_follow_up(self, settings: Slurm) -> str:
        assert self._follow_up
        last = settings.beside(**self._tag, dependency=f"afterany:{':'.join(self._arrays)}")
        work = functools.partial(self._follow_up, list(self._submitted.values()))
        return _sbatch(last, [work], _output(self._folder), self._folder.path.name)[0]

    def _making_room(self, submit: Callable[[], T], serves: Handle | None = None) -> T:
        """Withdraws the latest jobs until Slurm takes this one. It gives up once the job that it `serves` has gone."""
        while True:
            try:
                return submit()
            except _TooMany:
                if not self._submitted or (serves and not serves.id):
                    raise
                self.cancel([latest := self._submitted.popitem()[0]])
                latest.job.directory.unwatch(EARLY)
                latest.id = None
                if not self._submitted or latest is serves:
                    raise
                time.sleep(_SETTLE_SECONDS)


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


def _option(name: str) -> str:
    plain = name.lstrip("-").lower().replace("_", "-")
    return _COUNTS_AS.get(plain, plain)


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
    parameters, overruled = settings.parameters(name), settings.overruled()
    # They are still the defaults of the jobs that this one submits.
    parameters["setup"] += [_shell(f"export {name}={shlex.quote(value)}") for name, value in overruled.items()]
    executor.update_parameters(**parameters, array_parallelism=at_once or len(work))
    try:
        with _outside_any_job(), _without(overruled), executor.batch():
            sharing = settings.tasks_per_node if settings.gpus_per_node else 1
            submitted = [
                executor.submit(_InSlurm(secrets.Sealed(own), settings.most_requeues, sharing)) for own in work
            ]
    except submitit.core.utils.FailedJobError as error:
        for unused in output.glob(f"{'[0-9a-f]' * 32}.pkl"):
            unused.unlink()
        kind = _TooMany if _TOO_MANY.search(str(error)) else UsageError
        raise kind(f"Slurm refused the job: {str(error).strip()}") from None
    return [job.job_id for job in submitted]


@contextlib.contextmanager
def _without(variables: Mapping[str, str]) -> Iterator[None]:
    for name in variables:
        os.environ.pop(name, None)
    try:
        yield
    finally:
        os.environ.update(variables)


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


def _seconds(limit: int | str) -> int:
    """Reads minutes, or Slurm's [days-]hours:minutes:seconds."""
    if parts := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", str(limit)):
        return sum(int(part or 0) * unit for part, unit in zip(parts.groups(), (86400, 3600, 60, 1), strict=True))
    if not str(limit).isdecimal():
        # Slurm reads '12:00' as twelve minutes, which is rarely what was meant.
        raise UsageError(f"slurm.time must be a number of minutes, or like '12:00:00' or '2-00:00:00', not {limit!r}.")
    return 60 * int(limit)


registry.add(registry.Component("slurm", Slurm, role=Role.LAUNCH))
