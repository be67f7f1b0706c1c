"""Actions that wait for a metric to improve: their base class, early stopping, and lowering the learning rate."""

import logging
import math
from collections.abc import Mapping
from typing import Annotated

from expkit.actions.action import Action, Control
from expkit.errors import UsageError
from expkit.parameters import Fraction, NonNegativeFloat, NonNegativeInt, PositiveInt, Range
from expkit.registry import register
from expkit.runs import directions
from expkit.runs.directions import Direction

log = logging.getLogger(__name__)


class Monitor(Action):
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


@register("action", "early_stopping")
class EarlyStopping(Monitor):
    """Stops training once `patience` scores in a row have not beaten the best by more than `min_delta`.

    Args:
        metric: A score such as 'eval/loss', where 'eval/' can be left out, or a log such as 'train/total_loss'.
        direction: Whether the highest or the lowest value is best. None asks the metric.
    """

    def __init__(
        self,
        metric: str,
        direction: Direction | None = None,
        patience: PositiveInt = 10,
        min_delta: NonNegativeFloat = 0.0,
    ) -> None:
        super().__init__(metric, direction, min_delta)
        self.patience = patience

    def __call__(self, results: Mapping[str, float], control: Control) -> None:
        if self.count_stale(results) >= self.patience:
            control.stop(f"{self.metric} has not improved {self.patience} time(s) in a row")


@register("action", "reduce_on_plateau")
class ReduceOnPlateau(Monitor):
    """Multiplies the learning rate by `factor` after `patience` scores without improvement.

    Args:
        min_delta: How much better than the best a score must be to count as an improvement.
        cooldown: How many scores after a reduction are not counted towards `patience`.
        min_scale: The learning rate never falls below this fraction of the schedule's.
    """

    def __init__(
        self,
        metric: str,
        direction: Direction | None = None,
        factor: Annotated[float, Range(above=0, below=1)] = 0.1,
        patience: PositiveInt = 10,
        min_delta: NonNegativeFloat = 0.0,
        cooldown: NonNegativeInt = 0,
        min_scale: Fraction = 0.0,
    ) -> None:
        super().__init__(metric, direction, min_delta)
        self.factor, self.patience, self.cooldown, self.min_scale = factor, patience, cooldown, min_scale

    def __call__(self, results: Mapping[str, float], control: Control) -> None:
        stale = self.count_stale(results)
        if self.state.get("cooling"):
            self.state.update(cooling=self.state["cooling"] - 1, stale=0)
        elif stale >= self.patience and control.rate_scale > self.min_scale:
            control.rate_scale = max(self.min_scale, control.rate_scale * self.factor)
            self.state.update(cooling=self.cooldown, stale=0)
            log.info("%s has stalled: learning rate now at %.3g of the schedule's.", self.metric, control.rate_scale)
