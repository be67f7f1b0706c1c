"""Carries out a plan on this machine."""

import contextlib
import logging
from collections.abc import Collection, Iterator
from pathlib import Path

from expkit.runs.directory import RunDirectory
from expkit.storage import locks
from expkit.studies import pool
from expkit.studies.planner import Planner
from expkit.studies.stage import Node

log = logging.getLogger(__name__)


def run(planner: Planner, jobs: int) -> None:
    """Starts each run as soon as its parents are done and a slot is free. It returns when none can start any more."""
    running: dict[Path, Node] = {}
    elsewhere: set[Node] = set()
    overlaps = not any(
        stage.space for stage in planner.stages
    )  # A search needs the last score to choose its next trial.
    with pool.Pool(jobs, 0, planner.folder.path, overlaps) as slots:
        while True:
            while slots.has_room() and (node := _next(planner, running, elsewhere)):
                assert node.job
                node.is_tried, running[node.run.path] = True, node
                slots.start(node.job)
            slots.waiting = sum(not (node.is_done or node.is_tried) for node in planner.nodes)
            if not (slots.running or elsewhere):
                return
            for trial in slots.poll():
                _end(running.pop(trial.run.path), trial)
                planner.advance()
            for trial in slots.running:
                node = running[trial.run.path]
                if node.stage.search and node.number is not None and node.stage.search.should_prune(node.number, trial):
                    node.stage.ledger.record.trials[node.trial.name].outcome = "pruned"
                    trial.child.stop()


def _next(planner: Planner, running: Collection[Path], elsewhere: set[Node]) -> Node | None:
    """Returns a run to start. `elsewhere` keeps those that another process is training, which are waited for."""

    def is_busy(node: Node) -> bool:
        return node.run.path in running or node.run.has_trainer()  # A search can ask for one run twice.

    while True:
        for node in planner.ready():
            if is_busy(node):
                elsewhere.add(node)
            elif node not in elsewhere:
                return node
        if freed := [node for node in elsewhere if not is_busy(node)]:
            elsewhere.difference_update(freed)
            for node in freed:
                node.stage.update([node])
                if node.is_done:
                    node.stage.conclude(node)
        elif not any(stage.ask() for stage in reversed(planner.stages)):
            return None
        planner.advance()


def _end(node: Node, trial: pool.Running) -> None:
    stage = node.stage
    if not trial.child.code:
        stage.ledger.record.trials[node.trial.name].outcome = None  # It may have finished before it could be pruned.
    if stage.search and node.number is not None:
        stage.search.should_prune(node.number, trial)  # So that it has the last scores.
    stage.ledger.note_end(trial)
    node.is_done, node.has_failed = not trial.child.code, bool(trial.child.code)
    stage.conclude(node)


@contextlib.contextmanager
def without_orphans(folder: RunDirectory) -> Iterator[None]:
    """Waits until the children of an earlier command that was killed have saved and gone.

    Forked children inherit this lock, so it is free only when the last of them has ended.
    """
    message = "Waiting for the runs of an earlier command to save and stop."
    with locks.inherited(folder.internal / "children.lock", lambda: log.info(message)):
        yield
