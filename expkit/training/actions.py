"""Side effects between blocks of steps: keeping the best model, stopping early, lowering the rate."""

import abc
import dataclasses
import functools
import logging
import math
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

import keras

from expkit.errors import UsageError, suggest
from expkit.experiment import MAIN_SET
from expkit.parameters import Fraction, NonNegativeFloat, NonNegativeInt, PositiveInt, Range
from expkit.registry import register
from expkit.runs import atomic, history
from expkit.runs.directory import RunDirectory
from expkit.training.building import expect
from expkit.training.events import Events
from expkit.training.session import Session

log = logging.getLogger(__name__)

Direction = Literal["max", "min"]


@dataclasses.dataclass
class Control:
    """What an action can see and change.

    Attributes:
        events: Writes scalars, images and text for TensorBoard.
        rate_scale: Multiplies the schedule's rate from the next step on. It is part of the checkpoint.
    """

    run: RunDirectory
    session: Session
    events: Events
    step: int
    rate_scale: float = 1.0
    stop_reason: str | None = None

    @property
    def model(self) -> keras.Model:
        return self.session.model

    def stop(self, reason: str) -> None:
        """Ends training at this step. The run is saved, exported and counts as completed."""
        self.stop_reason = reason


class Action(abc.ABC):
    """Is called with the results of each logged step, or, if it names a `metric`, of each step that has that metric.

    A resume calls it again for the step of the checkpoint, with the state that it had before that call.

    Attributes:
        metric: The result that it watches. The name is checked before the first step.
        follows_watcher: Also call it for each checkpoint that an eval mode scores. There `state` is not kept, and
            training cannot be steered.
    """

    metric: str | None = None
    follows_watcher = False

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        """JSON values that are saved in each checkpoint. Anything else is forgotten by a resume."""
        return {}

    @abc.abstractmethod
    def __call__(self, results: Mapping[str, float], control: Control) -> None:
        """`results` has `train/<log>`, `learning_rate` and, after an evaluation, `<set>/<metric>`."""


def build(session: Session) -> dict[str, Action]:
    """Returns the experiment's actions, by the names under which their state is saved."""
    actions = {repr(factory): expect(factory, Action) for factory in session.experiment.actions}
    if len(actions) < len(session.experiment.actions):
        raise UsageError("Experiment.actions lists an action twice. Give each its own scope, as in @slow/action.name.")
    if sum(isinstance(action, KeepBest) for action in actions.values()) > 1:
        raise UsageError("Experiment.actions can have one @action.keep_best, since a run has one best checkpoint.")
    return actions


def check_metrics(actions: Mapping[str, Action], available: Collection[str]) -> None:
    """Completes each action's metric, where it leaves out the main set, and refuses one that will never come."""
    for name, action in actions.items():
        if action.metric and action.metric not in available:
            if (full := f"{MAIN_SET}/{action.metric}") not in available:
                raise UsageError(
                    f"{name[1:]}.metric: there is no metric '{action.metric}'.{suggest(full, available)} "
                    f"There are: {', '.join(sorted(available))}."
                )
            action.metric = full


def call(actions: Mapping[str, Action], results: Mapping[str, float], control: Control) -> None:
    for action in actions.values():
        if action.metric is None or action.metric in results:
            action(results, control)


class _Watching(Action):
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


@register("action", "keep_best", operating=True)
class KeepBest(_Watching):
    """Keeps the checkpoint with the best `metric`, and its export, in best/. Of equal scores the earliest wins."""

    follows_watcher = True

    def __init__(self, metric: str, direction: Direction, export: bool = True) -> None:
        super().__init__(metric, direction)
        self.export = export

    def __call__(self, results: Mapping[str, float], control: Control) -> None:
        run, session, score = control.run, control.session, results[self.metric]
        # The score to beat lives beside the weights that earned it, so the two cannot part, whoever writes them.
        with run.lock("best"):
            atomic.recover(run.path, run.best.name)
            best = atomic.read_json(run.best / "best.json") if run.best.exists() else None
            if best and (best["metric"], best["direction"]) != (self.metric, self.direction):
                folder = history.new_aside_folder(run, "best-by-another-metric")
                log.warning("The best checkpoint so far was chosen by %s. It is now in %s.", best["metric"], folder)
                history.move_aside(run, run.best, folder)
                best = None
            if not self.improves(score, best and best["value"]):
                return
            with atomic.staged(run.best) as draft:
                weights = session.capture(control.step, {}, {"model": session.model.variables})
                weights.write(draft / "checkpoint")
                if self.export:
                    session.exporter.write(draft / "saved_model", control.step)
                record = {"step": control.step, "metric": self.metric, "direction": self.direction, "value": score}
                atomic.write_json(draft / "best.json", record)
        log.info("Step %d is the best so far: %s %.6g.", control.step, self.metric, score)


@register("action", "export_each", operating=True)
class ExportEach(Action):
    """Exports every step that is evaluated, by the trainer or a watcher, to export/step-<step>/."""

    follows_watcher = True

    def __call__(self, results: Mapping[str, float], control: Control) -> None:
        folder = control.run.export / f"step-{control.step}"
        if any(name.endswith("/examples") and not name.startswith("train/") for name in results):
            with control.run.lock("export"):
                control.session.exporter.write(folder / "saved_model", control.step)


@register("action", "early_stopping")
class EarlyStopping(_Watching):
    """Stops training once `patience` scores in a row have not beaten the best by more than `min_delta`."""

    def __init__(
        self, metric: str, direction: Direction, patience: PositiveInt = 10, min_delta: NonNegativeFloat = 0.0
    ) -> None:
        super().__init__(metric, direction, min_delta)
        self.patience = patience

    def __call__(self, results: Mapping[str, float], control: Control) -> None:
        if self.count_stale(results) >= self.patience:
            control.stop(f"{self.metric} has not improved {self.patience} time(s) in a row")


@register("action", "reduce_on_plateau")
class ReduceOnPlateau(_Watching):
    """Multiplies the rate by `factor` after `patience` scores without gain, down to `min_scale` of the schedule's."""

    def __init__(
        self,
        metric: str,
        direction: Direction,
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
            log.info("%s has stalled: the rate is now %.3g of the schedule's.", self.metric, control.rate_scale)
