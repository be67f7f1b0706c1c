"""Carries out a plan on any engine."""

import collections
import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import rich.live
import rich.table
import rich.text

from expkit.engines.engine import Attempt, Ended, Engine, Handle, Resources, resources_of
from expkit.errors import Diverged, Killed, Preempted
from expkit.jobs.job import Job
from expkit.runs import progress
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record, failed_with
from expkit.runtime import console, signals
from expkit.runtime.full_disk import DiskFull
from expkit.studies.plan import Plan
from expkit.studies.stage import Node

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_MOST_ATTEMPTS = 5  # For each rung. A setting that needs too much memory is killed every time.


class Scheduler:
    """Starts each run once its parents allow and the engine has room.

    No run that fails is started again. But a crash must not decide a search or a rung, so there a run that was only
    killed is.

    Args:
        attempted: The jobs of earlier rounds in a queue.

    Attributes:
        failures: Why each failed run has failed, by its name.
    """

    def __init__(self, plan: Plan, engine: Engine, attempted: Sequence[Attempt] | None = None) -> None:
        self._plan, self._engine = plan, engine
        self._attempted: dict[Path, list[Attempt]] = collections.defaultdict(list)
        for attempt in attempted or ():
            self._attempted[attempt.run].append(attempt)
        self._running: dict[Node, Handle] = {}
        self._elsewhere: set[Node] = set()  # Another process is training these, and they are waited for.
        self.failures: dict[str, str] = {}
        self._rounds = collections.Counter[tuple[str, str]]()
        for stage in plan.stages if attempted else ():
            for entry in stage.ledger.record.trials.values():
                if earlier := self._attempted.get((run := stage.ledger.run(entry.name)).path):
                    self._rounds[stage.name, repr(entry.settings)] += 1
                    if entry.outcome == "failed" and not (stage.selects and failed_with(run, Diverged)):
                        self.failures[stage.qualified(entry.name)] = _failure(run, earlier[-1])

    def run(self) -> bool:
        """Returns True when no run can start any more, or False once a queue has taken over."""
        with _Watching(self._engine, self._plan.folder, self._running.values(), self._metric) as watching:
            while True:
                while self._start_what_can():
                    self._plan.advance()
                if self._running:
                    waiting = sum(node.state == "to do" for node in self._plan.nodes) - len(self._running)
                    for ended in watching.poll(waiting):
                        self._end(next(node for node, own in self._running.items() if own is ended.handle), ended)
                    if self._engine.is_queue:
                        self._record_ids()
                        return False
                    self._plan.advance()
                elif self._elsewhere:
                    time.sleep(_POLL_SECONDS)
                    signals.check()
                elif self._plan.has_outdated_child():
                    self._plan.renew()
                    self._plan.begin()
                else:
                    return True

    def _metric(self, run: RunDirectory) -> str | None:
        return next(own.ledger.record.metric for own in self._plan.stages if own.ledger.folder.path == run.path.parent)

    def _why_unfinished(self, node: Node) -> str | None:
        """Returns None unless the run has been attempted, and is not to be attempted again."""
        attempts = [own for own in self._attempted[node.run.path] if own.share == node.share]
        if not attempts or (node.stage.selects and len(attempts) < _MOST_ATTEMPTS and _was_killed(node.run)):
            return None
        return _failure(node.run, attempts[-1])

    def _start_what_can(self) -> bool:
        """Returns whether the plan has changed meanwhile, so that more may be able to start."""
        has_changed = False
        for stage in self._plan.stages:
            if stage.decide():
                self._plan.record(stage)
                has_changed = True
        # A queue must know a parent before its children. Otherwise children come first, to follow their parent closely.
        for stage in self._plan.stages if self._engine.is_queue else self._plan.stages[::-1]:
            for node in (own for own in stage.nodes if own.state == "to do" and own not in self._running):
                if not self._engine.has_room():
                    return has_changed
                if self._is_ready(node):
                    has_changed |= not self._start(node)
        return has_changed

    def _is_ready(self, node: Node) -> bool:
        if not all(own.is_done or (self._engine.is_queue and own in self._running) for own in node.ancestors()):
            return False
        if node.run.has_trainer():
            if node not in self._elsewhere:
                log.info("Waiting for %s, which is training %s.", node.run.trainer(), node.name)
            self._elsewhere.add(node)
            return False
        return True

    def _start(self, node: Node) -> bool:
        """Returns False if the run turns out to have ended already."""
        assert node.job
        if node in self._elsewhere:
            self._elsewhere.remove(node)
            node.has_run = True
            node.look_again()
            if node.state != "to do":
                return False
        why = self._why_unfinished(node)
        # Each stage above it can outdate a run once. Any more, and a queue would go on with new runs for ever.
        is_new = not self._attempted[node.run.path]
        if is_new and self._rounds[node.stage.name, repr(node.trial.settings)] >= len(self._plan.stages):
            why = "its data or files changed while it was in the queue"
        if why:
            self._fail(node, why, None)
            return False
        node.stage.ledger.prepare_to_train(node.trial)
        node.run.timed_out.unlink(missing_ok=True)
        options = dataclasses.replace(node.job.options, share=node.share)
        job = dataclasses.replace(node.job, options=options, timeout=node.stage.ledger.record.timeout)
        after = [self._running[own] for own in node.ancestors() if own in self._running]
        self._running[node] = self._engine.submit(job, resources_of(node.trial.spec), after)
        if not self._engine.is_queue and self._running[node].host is None:
            log.info("Started %s.", node.name, extra={"file_only": console.errors.is_terminal})
        return True

    def _end(self, node: Node, ended: Ended) -> None:
        del self._running[node]
        node.has_run = True
        if ended.failure.startswith(DiskFull.START):  # It is no fault of the trial, and the others would meet it too.
            raise DiskFull(ended.failure.partition(" (see ")[0])
        if ended.code:
            self._attempted[node.run.path].append(Attempt(node.run.path, node.share, ended.failure))
            has_own_error = 0 < ended.code != Preempted.exit_code and not failed_with(node.run, Killed)
            if has_own_error or self._why_unfinished(node):
                self._fail(node, ended.failure, ended.code)
            else:
                log.warning("The run %s starts again, since %s", node.name, ended.failure)
        elif node.share < 1 and (record := Record.read(node.run)).status == "paused":
            node.state = "paused"
            log.info("Paused %s at step %d of %d.", node.name, record.step, record.total_steps)
        else:
            node.state = "done"
            log.info("Finished %s.", node.name)
        if node.stage.selects and not ended.code:  # A metric that cannot rank must not wait for the end of a long wave.
            node.stage.scores([node]).mean_at(node.share)

    def _fail(self, node: Node, why: str, code: int | None) -> None:
        entry = node.stage.ledger.record.trials[node.trial.name]
        entry.outcome = node.state = "failed"
        entry.code = code
        if node.stage.selects and failed_with(node.run, Diverged):  # To find such settings is part of the work.
            log.info("The run %s has diverged, and gets the worst score.", node.name)
        else:
            self.failures[node.name] = why
            log.warning("The run %s failed: %s", node.name, why)
        node.stage.ledger.save()

    def _record_ids(self) -> None:
        for node, handle in self._running.items():
            node.stage.ledger.record.trials[node.trial.name].job = handle.id
        for stage in self._plan.stages:
            stage.ledger.save()


def _failure(run: RunDirectory, attempt: Attempt) -> str:
    return run.timed_out.read_text() if run.timed_out.exists() else attempt.failure


def _was_killed(run: RunDirectory) -> bool:
    """Whether an unfinished run has ended without an error of its own."""
    has_failed = run.exists() and Record.read(run).status == "failed" and not failed_with(run, Killed)
    return not (has_failed or run.timed_out.exists())


def run_all(
    jobs: Sequence[Job], engine: Engine, root: RunDirectory, resources: Resources | None = None
) -> Iterator[Ended]:
    """Runs jobs that depend on nothing, such as exports, on an engine that is no queue. Yields each as it ends."""
    waiting, running = collections.deque(jobs), set[Handle]()
    with _Watching(engine, root, running) as watching:
        while waiting or running:
            while waiting and engine.has_room():
                running.add(engine.submit(waiting.popleft(), resources or {}))
            for ended in watching.poll(len(waiting)):
                running.remove(ended.handle)
                yield ended


class _Watching(contextlib.AbstractContextManager["_Watching"]):
    """Shows the `running` jobs on a terminal, and cancels them if the block fails or a signal comes.

    Args:
        metric: Names the score of a run. Without one, or until it has been logged, the loss is shown.
    """

    def __init__(
        self,
        engine: Engine,
        root: RunDirectory,
        running: Collection[Handle],
        metric: Callable[[RunDirectory], str | None] = lambda run: None,
    ) -> None:
        self._metric, self._drawn = metric, 0.0
        self._engine, self._root, self._running, self._ended = engine, root, running, 0
        self._live = rich.live.Live(console=console.errors, auto_refresh=False, transient=True, redirect_stdout=False)

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        if failure:
            self._engine.cancel(list(self._running))
        self._live.stop()

    def poll(self, waiting: int) -> list[Ended]:
        signals.check()
        ended = self._engine.poll()
        if self._engine.is_queue:
            return ended
        signals.check()  # Before the ends are looked at, since jobs that the same signal has stopped have not failed.
        self._ended += len(ended)
        if console.errors.is_terminal and time.monotonic() > self._drawn + _POLL_SECONDS / 2:
            self._drawn = time.monotonic()
            self._live.start()
            self._live.update(self._table(waiting), refresh=True)
        return ended

    def _table(self, waiting: int) -> rich.table.Table:
        started = [handle for handle in self._running if handle.host != ""]
        shown, has_hosts = (
            started[: max(1, console.errors.height - 4)],
            any(own.host is not None for own in self._running),
        )
        caption = f"{len(started)} running, {self._ended} ended, {waiting + len(self._running) - len(started)} waiting"
        table = rich.table.Table("run", *["host"] * has_hosts, "step", "score", box=None, caption=caption)
        for handle in shown:
            run = handle.job.directory
            name = run.path.name if run.path == self._root.path else str(run.path.relative_to(self._root.path))
            state = self._cells(run, handle.progress if handle.host else progress.of(run))
            table.add_row(*map(rich.text.Text, [name, *[handle.host or ""] * has_hosts, *state]))
        return table

    def _cells(self, run: RunDirectory, state: progress.Progress | None) -> tuple[str, str]:
        if not (state and state.latest):
            return "running" if state and not state.total_steps else "starting", ""
        metric = self._metric(run) or ""
        names = (metric, metric.partition("/")[2], "train/total_loss", *state.latest)
        name = next(name for name in names if name in state.latest)
        value = state.latest[name]
        step = f"{state.step}/{state.total_steps}" if state.total_steps else str(state.step)
        return step, f"{name} {console.number(math.nan if value is None else value)}"
