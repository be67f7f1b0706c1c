"""Lets a search's trial stop itself when it falls behind. So pruning needs no supervisor, and works on any engine."""

import contextlib
import dataclasses
import math
import os
import signal
import threading
from collections.abc import Iterator, Mapping

from expkit.runs import history
from expkit.runs.directory import RunDirectory

_POLL_SECONDS = 0.2


@dataclasses.dataclass(frozen=True)
class Cutoff:
    """The median score of a search's complete trials, at each step before their last."""

    metric: str
    higher_is_better: bool
    medians: Mapping[int, float]

    def is_missed(self, run: RunDirectory) -> bool:
        """True if, at one of those steps, the run's best score so far was worse than the median."""
        sign, best = 1 if self.higher_is_better else -1, -math.inf
        for step, score in history.curve(run, self.metric).items():
            best = best if math.isnan(score) else max(best, sign * score)
            if step in self.medians and best < sign * self.medians[step]:
                return True
        return False


@contextlib.contextmanager
def applied(cutoff: Cutoff | None, run: RunDirectory) -> Iterator[None]:
    """If the run misses the cutoff during the block, marks it as pruned and has this process save and stop."""
    has_ended = threading.Event()

    def watch(cutoff: Cutoff) -> None:
        while not has_ended.wait(_POLL_SECONDS):
            if cutoff.is_missed(run):
                run.pruned.touch()
                os.kill(os.getpid(), signal.SIGTERM)
                return

    if not cutoff:
        yield
        return
    watcher = threading.Thread(target=watch, args=[cutoff], daemon=True)
    watcher.start()
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()
