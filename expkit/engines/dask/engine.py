"""Gives each job to a host that has room for it, and to another if that one is lost."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import logging
import pickle
import queue
import threading
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from expkit.config import secrets
from expkit.config.spec import Spec
from expkit.engines.dask import order, settings, software
from expkit.engines.dask.agent import Greeting, Parcel
from expkit.engines.dask.cluster import Cluster, Host, Joined, Left, Refused, Unreachable
from expkit.engines.dask.launcher import Outcome
from expkit.engines.dask.order import Interrupted, Order, Unfit
from expkit.engines.dask.settings import Dask
from expkit.engines.dask.shares import Share
from expkit.engines.engine import Ended, Handle, Resources
from expkit.errors import Preempted, RunError, UsageError
from expkit.jobs.job import Job
from expkit.runs import continuing, origin, sweep
from expkit.runs.directory import RunDirectory
from expkit.runs.files import Files
from expkit.runs.mirror import Mirror
from expkit.runs.mirror_claim import Lease
from expkit.runs.record import DividedBy, Record
from expkit.runtime import console, signals
from expkit.runtime.full_disk import DiskFull
from expkit.storage import locks

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_MOST_LOSSES = 20  # A job may be what brings its hosts down.
_MOST_THREADS = 10_000


@dataclasses.dataclass(eq=False)
class _Task:
    """A submitted job. `mirror` has not been read, and `key` names its present attempt."""

    handle: Handle
    spec: Spec
    asked: Dask
    order: Order
    mirror: Mirror | None
    parents: list[RunDirectory]
    key: str = ""
    losses: int = 0


class _Returned(NamedTuple):
    task: _Task
    host: Host
    outcome: concurrent.futures.Future[Outcome]


class DaskEngine:
    """Once a job has ended, its run directory here is whole, wherever it ran.

    Args:
        folder: The run, sweep or study that the jobs belong to.
        samples: Configs that stand for all of the jobs'.
        spec_of: Returns the config of the job in a run directory.
        at_once: How many jobs may run together.
    """

    is_queue = False

    def __init__(
        self,
        folder: RunDirectory,
        samples: Collection[Spec],
        spec_of: Callable[[RunDirectory], Spec],
        at_once: int | None = None,
    ) -> None:
        cluster = settings.common(samples)
        assert cluster
        self._folder, self._samples, self._spec_of, self._settings = folder, samples, spec_of, cluster
        self._at_once = at_once or _MOST_THREADS
        self._events = queue.SimpleQueue[object]()
        self._cluster: Cluster | None = None
        self._resources = contextlib.ExitStack()
        self._threads = concurrent.futures.ThreadPoolExecutor(_MOST_THREADS, "expkit-dask")
        self._hosts: dict[Host, dict[_Task, Share]] = {}
        self._running: dict[_Task, Host] = {}
        self._waiting: collections.deque[_Task] = collections.deque()
        self._too_large: set[Dask] = set()  # For the hosts as they are now.
        self._ended: list[Ended] = []
        self._refused: dict[str, str] = {}  # A sentence about each host, by its identity.
        self._unreachable: dict[str, str] = {}
        self._ever_joined: set[str] = set()
        self._checked: set[tuple[Host, str]] = set()
        self._divisions: dict[Path, DividedBy] = {}
        self._offered: dict[Path, tuple[int, Lease]] = {}
        self._offering, self._is_stopping = threading.Lock(), False
        self._stranded_since: float | None = None

    def connect(self) -> None:
        """Returns once every sample has a host. Refuses a request that none of the hosts can meet."""
        if self._cluster:
            return
        self._folder.adopt()
        try:
            self._resources.enter_context(self._folder.lock("dask").acquire(timeout=0))
        except locks.Busy:
            raise UsageError(f"Another command is running {self._folder} on Dask.") from None
        for stale in self._folder.internal.glob("dask-*.token"):
            stale.unlink()
        (token := self._folder.internal / f"dask-{uuid.uuid4().hex}.token").touch()
        self._resources.callback(token.unlink, missing_ok=True)
        versions, own = software.needed_by(self._samples), self._settings
        self._cluster = Cluster(
            own, Greeting(Path.cwd(), token, versions, own.variables(), own.timeout), self._events.put
        )
        self._resources.callback(self._threads.shutdown, wait=False)
        self._resources.callback(self._cluster.close)
        requests = {asked: spec for spec in self._samples if (asked := settings.of(spec))}
        while True:
            is_settled = self._cluster.greeted == set()
            self._listen(0.05)
            signals.check()
            if not (unmet := [asked for asked in requests if not self._could_fit(asked)]):
                return
            heard = {*(host.identity for host in self._hosts), *self._refused, *self._unreachable}
            if heard.issuperset(own.hosts) if own.hosts else is_settled and heard:
                wanted = f" with {unmet[0].request()}" if self._hosts else ""
                raise UsageError(f"No host can run {requests[unmet[0]].origin}{wanted}.{self._described()}")
            if is_settled and not own.hosts:
                self._wait_for_a_host()

    def has_room(self) -> bool:
        """A job that waits for a large host must not keep the next from an idle one."""
        return len(self._waiting) <= sum(not tasks for tasks in self._hosts.values()) if self._waiting else True

    def submit(self, job: Job, resources: Resources, after: Sequence[Handle] = ()) -> Handle:
        self.connect()
        run, handle = job.directory, Handle(job, host="")
        run.adopt()
        spec = self._spec_of(run)
        if run.path.parent not in self._divisions:  # It takes reading the whole sweep's record.
            self._divisions[run.path.parent] = sweep.division_for(run)
        parcel, parents = Order.of(job, resources, spec, self._divisions[run.path.parent]), order.parents_of(spec, run)
        self._waiting.append(_Task(handle, spec, resources["dask"], parcel, Mirror.of(spec, run), parents))
        self._place()
        return handle

    def poll(self) -> list[Ended]:
        self._listen(0 if self._ended else _POLL_SECONDS)
        self._place()
        for task, host in self._running.items():
            task.handle.progress = host.progress.get(task.handle.job.directory.path)
        if self._waiting and not self._running:
            self._wait_for_a_host()
        else:
            self._stranded_since = None
        ended, self._ended = self._ended, []
        return ended

    def cancel(self, handles: Sequence[Handle]) -> None:
        """Returns once they have saved, and what they have saved is here."""
        self._is_stopping = True
        self._waiting = collections.deque(task for task in self._waiting if task.handle not in handles)
        while self._cluster and (tasks := [task for task in self._running if task.handle in handles]):
            if signals.is_aborted():
                return
            for task in tasks:
                self._cluster.stop(self._running[task], task.key)
            with contextlib.suppress(RunError, UsageError):  # The error that led here is the one to show.
                self._listen(_POLL_SECONDS)

    def close(self) -> None:
        self._resources.close()

    def _could_fit(self, asked: Dask) -> bool:
        return any(host.offer.capacity.share(asked) for host in self._hosts)

    def _described(self) -> str:
        lines = [f"{host.name} has {host.offer.capacity}" for host in self._hosts]
        return "".join(f"\n  {line}" for line in (*lines, *self._refused.values(), *self._unreachable.values()))

    def _wait_for_a_host(self) -> None:
        own, fit = self._settings, {host.identity for host in self._hosts}
        if own.hosts:
            is_hopeless = (fit | self._refused.keys()).issuperset(own.hosts)
        else:
            is_hopeless = bool(self._refused) and self._ever_joined.issubset(self._refused)
        if is_hopeless and self._cluster and not self._cluster.greeted and self._events.empty():
            raise UsageError(f"No host is left that can run the remaining jobs.{self._described()}")
        if self._stranded_since is None:
            self._stranded_since = time.monotonic()
            log.info("Waiting for a host, for at most dask.wait = %g s.", own.wait)
        if time.monotonic() > self._stranded_since + own.wait:
            raise RunError(
                f"No suitable host came within {own.wait:g} s. The same command carries on.{self._described()}"
            )

    def _listen(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._handle(self._events.get(timeout=seconds))
            while True:
                self._handle(self._events.get_nowait())

    def _handle(self, event: object) -> None:
        self._too_large.clear()
        match event:
            case Joined(host) if host.identity not in self._refused:
                self._hosts[host] = {}
                self._ever_joined.add(host.identity)
                self._unreachable.pop(host.identity, None)
                log.info("%s has joined, with %s.", host.name, host.offer.capacity)
                has_mirrors = all(spec.root.arguments["mirror"].value for spec in self._samples)
                if not (host.offer.shares_disk or has_mirrors):
                    advice = "Without a shared disk, every stage needs Experiment.mirror or Job.mirror"
                    self._refuse(host.name, host.identity, f"cannot see {self._folder}. {advice}")
                elif not host.is_private and any(spec.secrets for spec in self._samples):
                    self._refuse(host.name, host.identity, "is connected without TLS, and the config has a secret")
            case Left(host) if host in self._hosts:
                del self._hosts[host]
                log.warning("%s is lost. It gets work again if it comes back.", host.name)
            case Refused(name, identity, reason):
                self._refuse(name, identity, reason)
            case Unreachable(name, reason) if name not in (*self._unreachable, *self._refused):
                self._unreachable[name] = f"{name} has no worker: {reason}"
                if name not in self._ever_joined:
                    log.warning("%s", self._unreachable[name])
            case _Returned(task, host, outcome):
                del self._running[task]
                self._hosts.get(host, {}).pop(task, None)
                self._end(task, host, outcome.result())
            case Exception():
                raise event

    def _refuse(self, name: str, identity: str, reason: str) -> None:
        if identity not in self._refused:
            self._refused[identity] = f"{name} gets no work, since it {reason.rstrip('.')}."
            log.warning("%s", self._refused[identity])
        self._hosts = {host: tasks for host, tasks in self._hosts.items() if host.identity != identity}

    def _place(self) -> None:
        for task in list(self._waiting):
            if len(self._running) >= self._at_once or self._is_stopping:
                return
            if task.asked in self._too_large or not self._start(task):
                self._too_large.add(task.asked)

    def _start(self, task: _Task) -> bool:
        """Returns False if no host has room for it."""
        on_machine = collections.defaultdict(list)
        for host in self._hosts:
            on_machine[host.offer.capacity.machine].append(host)
        for host in sorted(self._hosts, key=lambda host: len(self._hosts[host])):
            capacity = host.offer.capacity
            others = on_machine[capacity.machine] if capacity.gpus else ()
            beside = [share for own in others if own is not host for share in self._hosts[own].values()]
            if share := capacity.share(task.asked, self._hosts[host].values(), beside):
                break
        else:
            return False
        self._waiting.remove(task)
        self._hosts[host][task], self._running[task] = share, host
        task.key, task.handle.host = f"expkit-{uuid.uuid4().hex}", host.name
        log.info("Started %s on %s.", self._name(task), host.name, extra={"file_only": console.errors.is_terminal})
        is_new = bool(task.order.data_key) and (host, task.order.data_key) not in self._checked
        # The user's own number of threads wins, since it decides the bits of a run.
        variables = self._settings.variables()
        environment = {name: variables.get(name, value) for name, value in share.environment().items()}
        own = dataclasses.replace(
            task.order, checks_data=is_new, environment=task.order.environment if host.is_private else {}
        )
        attempt = self._threads.submit(self._attempt, task, host, own, environment)
        attempt.add_done_callback(lambda outcome: self._events.put(_Returned(task, host, outcome)))
        return True

    def _attempt(self, task: _Task, host: Host, own: Order, environment: dict[str, str]) -> Outcome:
        """Runs in a thread of its own, since copying a run may take long."""
        assert self._cluster
        run, lent = own.job.directory, None
        if task.mirror and not host.offer.shares_disk:
            location, lent = secrets.reveal(task.spec.root.arguments["mirror"].value), task.mirror.unread()
            leases = {parent.path: self._offer(location, parent) for parent in task.parents}
            with run.lock("trainer"):
                own = dataclasses.replace(own, mirror=location, leases=leases | {run.path: lent.lend()})
        outcome = self._cluster.run(host, task.key, Parcel(run, pickle.dumps((own, environment))))
        if lent:
            with run.lock("trainer"):
                lent.take_back()
            run.logs.mkdir(exist_ok=True)
            with (run.logs / "console.log").open("a", encoding="utf-8") as file:
                file.write(outcome.output)
        return outcome

    def _offer(self, location: str | Path, parent: RunDirectory) -> Lease:
        with self._offering:
            version = parent.record.stat().st_mtime_ns
            if self._offered.get(parent.path, [None])[0] != version:
                self._offered[parent.path] = version, Mirror.offer(location, parent)
            return self._offered[parent.path][1]

    def _end(self, task: _Task, host: Host, outcome: Outcome) -> None:
        job, result = task.handle.job, outcome.result
        if outcome.code == Preempted.exit_code and not outcome.has_timed_out:
            result = Interrupted("it was stopped by a signal")
        if outcome.failure.startswith(DiskFull.START) and not host.offer.shares_disk:
            result = Unfit("has a full disk")
        if not outcome.code and isinstance(result, dict):
            self._checked.add((host, task.order.data_key))
            result = self._verify(task) or result
        if isinstance(result, dict):
            if outcome.has_timed_out:
                job.note_timeout()
            cause, see, log_file = outcome.failure.rpartition(" (see ")
            failure = f"{cause}{see}{log_file[:-1]}; it ran on {host.name})" if outcome.code else ""
            self._ended.append(Ended(task.handle, outcome.code, result, failure))
            return
        if isinstance(result, Unfit):
            self._refuse(host.name, host.identity, result.reason)
        elif (losses := task.losses + 1) >= _MOST_LOSSES:
            failure = f"{losses} attempts were interrupted, the last on {host.name}: {result.reason}"
            self._ended.append(Ended(task.handle, 1, {}, failure))
            return
        elif not self._is_stopping:
            task.losses = losses
            log.warning("%s starts again, after an interruption on %s: %s", self._name(task), host.name, result.reason)
        task.handle.host, task.handle.progress = "", None
        self._waiting.appendleft(task)

    def _verify(self, task: _Task) -> Unfit | None:
        """Which files the user's code opens is known only afterwards. A run that has read others is set aside."""
        run = task.handle.job.directory
        stored = origin.files_of(Record.read(run).training.inputs)
        if not (changes := origin.differences(stored, stored | Files(task.spec).recall(stored))):
            return None
        with run.locked():
            continuing.restart(run, task.mirror and task.mirror.unread())
        return Unfit(f"has other data (the {changes[0].key})")

    def _name(self, task: _Task) -> str:
        run = task.handle.job.directory.path
        return run.name if run == self._folder.path else str(run.relative_to(self._folder.path))
