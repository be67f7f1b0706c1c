"""Submits jobs to Slurm, as arrays that depend on each other and fit the cluster's limits."""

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
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from expkit.config import secrets
from expkit.engines.engine import Attempt, Ended, Handle, Resources
from expkit.engines.slurm_job import InSlurm, Work, run_in_time
from expkit.engines.slurm_settings import Slurm, script_line
from expkit.errors import RunError, UsageError
from expkit.jobs.job import Job
from expkit.runs.directory import EARLY, RunDirectory
from expkit.runs.options import Options
from expkit.runtime import signals

log = logging.getLogger(__name__)

# These say where the cluster is, and what the user's jobs get by default. submitit would drop them too.
_USERS_OWN = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SBATCH_")
_LONGEST_ARRAY = 1000  # Slurm's MaxArraySize is 1001 by default.
_TOO_MANY = re.compile(r"SubmitJob|Invalid job array specification|Resource temporarily unavailable")
_SETTLE_SECONDS = 1.0  # A cancelled job counts against the limit for a moment longer.
_FULL_QUEUE_SECONDS = 3600.0

T = TypeVar("T")


class _TooMany(UsageError):
    """Slurm would take fewer jobs, or a shorter array."""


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
        work = [functools.partial(run_in_time, own.job, resources) for own in handles]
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


def _tag(folder: RunDirectory) -> str:
    return f"expkit-{hashlib.sha256(os.fsencode(folder.path.resolve())).hexdigest()[:12]}"


def _output(folder: RunDirectory) -> Path:
    return folder.logs / "slurm"


def _sbatch(settings: Slurm, work: Sequence[Work], output: Path, name: str, at_once: int | None = None) -> list[str]:
    """Submits one job, or several as an array, and returns their ids."""
    import submitit

    if "%" in str(output):
        raise UsageError(f"Slurm reads the % in {output} as a pattern. Choose another --run_dir.")
    require_sbatch()
    executor = submitit.SlurmExecutor(output)
    parameters, overruled = settings.parameters(name), settings.overruled()
    # They are still the defaults of the jobs that this one submits.
    parameters["setup"] += [script_line(f"export {name}={shlex.quote(value)}") for name, value in overruled.items()]
    executor.update_parameters(**parameters, array_parallelism=at_once or len(work))
    try:
        with _outside_any_job(), _without(overruled), executor.batch():
            sharing = settings.tasks_per_node if settings.gpus_per_node else 1
            submitted = [executor.submit(InSlurm(secrets.Sealed(own), settings.most_requeues, sharing)) for own in work]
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
