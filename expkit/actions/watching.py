"""What actions share that wait for a metric to improve."""

import math
from collections.abc import Mapping
from typing import Literal

from expkit.actions.action import Action

Direction = Literal["max", "min"]


class Watching(Action):
    """Compares each value of `metric` with the best so far. A value that is not finite never counts as better."""

    metric: str

    def __init__(self, metric: str, direction: Direction, min_delta: float = 0.0) -> None:
        self.metric, self.direction, self.min_delta = metric, direction, min_delta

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
