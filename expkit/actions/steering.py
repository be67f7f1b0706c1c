"""Actions that steer training by a metric: stopping early, and lowering the learning rate."""

import logging
from collections.abc import Mapping
from typing import Annotated

from expkit.actions.action import Control
from expkit.actions.watching import Direction, Watching
from expkit.parameters import Fraction, NonNegativeFloat, NonNegativeInt, PositiveInt, Range
from expkit.registry import register

log = logging.getLogger(__name__)


@register("action", "early_stopping")
class EarlyStopping(Watching):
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
class ReduceOnPlateau(Watching):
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
