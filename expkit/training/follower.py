"""What a worker other than the chief does: the same steps and evaluations, and no writing."""

from typing import Any

from expkit.data import splits
from expkit.errors import UsageError
from expkit.runs import checkpoints, sweep
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.session.checkpoint import Checkpoint
from expkit.session.session import Session
from expkit.training.loop import Loop
from expkit.training.reporter import Silent

FRESH, FINISHED = -1, -2


def follow(session: Session, run: RunDirectory, will_evaluate: bool) -> None:
    """Makes the same collective calls, in the same order, as `commands.train` does on the chief."""
    start = int(session.workers.from_chief(0)[0])
    if start == FINISHED:
        return
    if start != FRESH and not checkpoints.path(run, start).exists():
        raise UsageError(f"This worker cannot see {checkpoints.path(run, start)}. All must share the run directory.")
    checkpoint = None if start == FRESH else Checkpoint.read(checkpoints.path(run, start))
    splits.follow(Record.read(run).divided_by if checkpoint else sweep.division_for(run))
    if checkpoint:
        session.memory = checkpoint.memory
    loop = Loop(session, checkpoint)
    loop.rehearse(will_evaluate)
    silent: Any = Silent()
    loop.train(silent, silent, loop.control(run, silent), session.budget.total_steps)
    if will_evaluate and session.eval_sources and session.workers.from_chief(False)[0]:
        loop.evaluator.run()
