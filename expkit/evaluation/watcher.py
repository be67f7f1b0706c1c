"""Follows a run from a second process and evaluates each of its checkpoints once."""

import contextlib
import logging
from collections.abc import Iterator

from expkit.errors import RunError
from expkit.evaluation.polling import Poller
from expkit.evaluation.scorer import Scorer
from expkit.runs import checkpoints
from expkit.runs.directory import EARLY, RunDirectory
from expkit.runs.record import Record
from expkit.runs.results import Result
from expkit.runtime import signals
from expkit.session.checkpoint import Damaged
from expkit.storage import locks

log = logging.getLogger(__name__)


class Reconfigured(Exception):
    """The run's settings, code or data have changed, so the watcher must compare its config with the run again."""


@contextlib.contextmanager
def registered(run: RunDirectory, name: str) -> Iterator[None]:
    """Makes the trainer keep checkpoints for the evaluation `name`, unless the watcher gives up or finishes."""
    run.watch(name)
    try:
        yield
    finally:
        if not signals.received():  # A watcher that was preempted is expected back.
            run.unwatch(name)


def watch(run: RunDirectory, scorer: Scorer, timeout: float) -> Result:
    """Evaluates checkpoints, oldest first, until training has ended. Returns the result of the last."""
    results = scorer.results
    poller = Poller(run, timeout)
    damaged: dict[tuple[int, int], str] = {}
    with registered(run, results.name):
        run.unwatch(EARLY)
        while True:
            with results.lock():
                if not run.exists():  # --restart has just set the run aside.
                    raise Reconfigured
                # The record is read first: if it says completed, the list of checkpoints read after it is final.
                idle, record = not run.has_trainer(), Record.read(run)
                if scorer.is_outdated(record):
                    raise Reconfigured
                scorer.printed_step = record.step if record.status == "completed" else record.total_steps
                if _score_next(run, scorer, damaged):
                    continue
                reasons = dict.fromkeys(checkpoints.deleted(run), "It was deleted before it could be evaluated.")
                missed = results.record_missed(reasons | {step: why for (step, _), why in damaged.items()})
            if missed:
                log.warning("No result for step(s) %s: see %s.", ", ".join(map(str, missed)), results.missed)
            if idle and record.status == "completed":
                break
            poller.wait(
                f"a checkpoint after step {record.step}",
                f"Training is unfinished: it {_fate(record)} after step {record.step} of {record.total_steps}.",
            )
    if record.step not in results.steps():
        raise RunError(f"The last checkpoint of {run}, step {record.step}, is damaged or gone.")
    _release_checkpoints(run, record)
    return results.read(record.step)


def _score_next(run: RunDirectory, scorer: Scorer, damaged: dict[tuple[int, int], str]) -> bool:
    for step in sorted(set(checkpoints.steps(run)) - set(scorer.results.steps())):
        folder = checkpoints.path(run, step)
        try:
            # The trainer may replace a damaged checkpoint with an intact one of the same step.
            identity = step, folder.stat().st_mtime_ns
        except FileNotFoundError:
            continue
        if identity in damaged:
            continue
        try:
            scorer.score(folder)
        except Damaged as error:
            if folder.exists():
                damaged[identity] = str(error)
        return True
    return False


def _fate(record: Record) -> str:
    endings = {"running": "was killed", "preempted": "was preempted", "paused": "has paused at a rung"}
    return endings.get(record.status, f"failed ({record.message})")


def _release_checkpoints(run: RunDirectory, record: Record) -> None:
    """Deletes the checkpoints that were kept for this watcher alone, since no trainer is left to do it."""
    keep, cap = (record.settings[f"Experiment.{key}"]["value"] for key in ("keep_checkpoints", "keep_for_watchers"))
    with contextlib.suppress(locks.Busy), run.lock("trainer").acquire(blocking=False):
        checkpoints.prune(run, None if keep == "None" else int(keep), int(cap))
