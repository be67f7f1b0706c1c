"""What actions share that wait for a metric to improve."""

import logging
import math
from collections.abc import Mapping

from expkit.actions.action import Action
from expkit.errors import UsageError
from expkit.runs import directions
from expkit.runs.directions import Direction as Direction

log = logging.getLogger(__name__)


class Watching(Action):
    """Compares each value of `metric` with the best so far. A value that is not finite never counts as better."""

    metric: str
    _has_warned = False

    def __init__(self, metric: str, direction: Direction | None = None, min_delta: float = 0.0) -> None:
        self.metric, self.direction, self.min_delta = metric, direction, min_delta

    def learn_direction(self, name: str, declared: directions.Declared) -> None:
        """Takes the metric's direction if the action, which gin files call `name`, has none. Warns if they differ."""
        known = directions.of(self.metric, declared)
        if not (self.direction or known):
            raise UsageError(
                f"{name}.direction is required, since nothing says whether a higher {self.metric} is better. Set it "
                "to 'max' or 'min', or give the metric `higher_is_better`."
            )
        if self.direction and known and self.direction != known and not self._has_warned:
            log.warning("%s.direction is %r, but the best %s is its %r.", name, self.direction, self.metric, known)
            self._has_warned = True
        self.direction = self.direction or known

    def improves(self, score: float, best: float | None) -> bool:
        gain = math.inf if best is None else (score - best if self.direction == "max" else best - score)
        return math.isfinite(score) and gain > self.min_delta

    def count_stale(self, results: Mapping[str, float]) -> int:
        """Takes a new score, and returns how many in a row have not improved on the best."""
        if self.state.get("watching") != [self.metric, self.direction]:
            self.state.update(watching=[self.metric, self.direction], best=None, stale=0)
        if self.improves(results[self.metric], self.state["best"]):
            self.state.update(best=results[self.metric], stale=0)
        else:
            self.state["stale"] += 1
        return self.state["stale"]
