"""When the loop logs, evaluates and saves, and so where its blocks of steps end."""

import math
import time
from fractions import Fraction

from expkit.errors import UsageError
from expkit.experiment import Experiment
from expkit.optimizers.budget import Budget

# A block is long enough to hide the cost of a call from Python, and short enough to answer signals promptly.
_BLOCK_SECONDS = 0.5
_DEFAULT_LOG_STEPS = 100


class Cadence:
    """Intervals are counted from the start of the run, so a resumed run logs, evaluates and saves at the same steps."""

    def __init__(self, experiment: Experiment, budget: Budget, evaluates: bool) -> None:
        def interval(steps: int | None, epochs: float | None) -> Fraction | None:
            if steps:
                return Fraction(steps)
            return max(Fraction(1), budget.exact_steps(epochs)) if epochs else None

        self.last_step = budget.total_steps
        self.log_every = interval(experiment.log_every, experiment.log_every_epochs) or Fraction(_DEFAULT_LOG_STEPS)
        self.eval_every = interval(experiment.eval_every, experiment.eval_every_epochs) if evaluates else None
        self.save_every = interval(experiment.checkpoint_every, experiment.checkpoint_every_epochs)
        self._stops: list[int] = []
        if experiment.profile_steps:
            first, last = experiment.profile_steps
            if first > min(last, self.last_step):
                raise UsageError(f"Experiment.profile_steps must be a first and a last step within 1-{self.last_step}.")
            self._stops += [first - 1, last]
        self._minutes = experiment.checkpoint_every_minutes
        self._saved_at = time.monotonic()
        self._block_steps = 1

    def logs(self, step: int) -> bool:
        return self._due(step, self.log_every) or self.evaluates(step)

    def evaluates(self, step: int) -> bool:
        return self._due(step, self.eval_every)

    def saves(self, step: int) -> bool:
        overdue = self._minutes is not None and time.monotonic() - self._saved_at >= 60 * self._minutes
        return overdue or self._due(step, self.save_every)

    def note_save(self) -> None:
        self._saved_at = time.monotonic()

    def note_speed(self, steps: int, seconds: float) -> None:
        self._block_steps = max(1, int(steps * _BLOCK_SECONDS / seconds))

    def block_length(self, step: int, last_step: int) -> int:
        """Returns how many steps to take after `step`, before anything else is due."""
        periodic = [_next(step, every) - step for every in (self.log_every, self.eval_every, self.save_every) if every]
        return min(
            self._block_steps, last_step - step, *periodic, *(stop - step for stop in self._stops if stop > step)
        )

    def _due(self, step: int, every: Fraction | None) -> bool:
        return bool(every and step and (_next(step - 1, every) == step or step == self.last_step))


def _next(step: int, every: Fraction) -> int:
    """Returns the first step after `step` that completes an interval. Epochs seldom end on a whole step."""
    return math.ceil((step // every + 1) * every)
