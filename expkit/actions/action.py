"""The interface of an action: a side effect between blocks of steps."""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import keras

from expkit.export.writer import ModelWriter
from expkit.runs import choosing
from expkit.runs.directory import RunDirectory
from expkit.runs.events import Events
from expkit.session.session import Session


@dataclasses.dataclass
class Control:
    """What an action can see and change.

    Attributes:
        run: The paths of the run directory.
        session: The built parts of the experiment, such as its `task`.
        step: The number of steps that have been trained.
        events: Writes scalars, images and text for TensorBoard.
        rate_scale: Multiplies the schedule's learning rate from the next step on. It is part of the checkpoint.
        saved_step: The step of the trainer's latest checkpoint, which may still be being written.
        writer: Writes the present weights, as in `control.writer.exporter.write(folder, control.step)`.
    """

    run: RunDirectory
    session: Session
    events: Events
    step: int
    rate_scale: float = 1.0
    stop_reason: str | None = None
    saved_step: int = 0
    writer: ModelWriter = dataclasses.field(kw_only=True)

    @property
    def model(self) -> keras.Model:
        """The model that is being trained. With `Experiment.ema_decay`, it has the averaged weights."""
        return self.session.model

    def stop(self, reason: str) -> None:
        """Ends training at this step. The run is saved, exported and counts as completed."""
        self.stop_reason = reason


class Action(abc.ABC):
    """A callback between blocks of steps, such as early stopping.

    It is called with the results of each logged step or, if it names a `metric`, of each step that has that metric.
    A resume calls it again for the step of the checkpoint, with the state that it had before that call.

    Attributes:
        metric: The result that it watches. The name is checked before the first step.
        follows_watcher: Also call it for each checkpoint that an eval mode scores. There `state` is not kept, and
            training cannot be steered.
        can_steer: Is set for an action that was not registered as `operating`. Its results lack those of test splits.
    """

    metric: str | None = None
    follows_watcher = False
    can_steer = False

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        """JSON values that are saved in each checkpoint. Anything else is lost in a resume."""
        return {}

    @abc.abstractmethod
    def __call__(self, results: Mapping[str, float], control: Control) -> None:
        """`results` has `train/<log>`, `learning_rate` and, after an evaluation, `<set>/<metric>`."""

    def during(self, run: RunDirectory) -> contextlib.AbstractContextManager[object]:
        """Returns a context that spans a whole command which trains or evaluates, even one with nothing left to do.

        It is entered on the chief alone, on an instance of its own, and not by `--mode=check`.
        """
        return contextlib.nullcontext()


def call(actions: Mapping[str, Action], results: Mapping[str, float], control: Control) -> None:
    for action in actions.values():
        if action.metric is None or action.metric in results:
            action(
                _WithoutTests(results, control.session.provenance.test_splits) if action.can_steer else results, control
            )


class _WithoutTests(dict[str, float]):
    def __init__(self, results: Mapping[str, float], sets: choosing.Sets) -> None:
        super().__init__({name: value for name, value in results.items() if not choosing.is_test(name, sets)})
        self._sets = sets

    def __missing__(self, name: str) -> float:
        choosing.require_no_test("The result that an action reads", name, self._sets)
        raise KeyError(name)
