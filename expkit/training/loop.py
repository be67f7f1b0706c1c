"""The training loop."""

import contextlib
import json
import math
import time
from collections.abc import Sequence
from typing import Any, cast

from expkit import actions
from expkit.config.factory import Factory
from expkit.errors import Preempted, UsageError
from expkit.evaluation.evaluator import Evaluation, Evaluator
from expkit.parameters import Role
from expkit.runs.directory import RunDirectory
from expkit.runs.events import Events
from expkit.runtime import console
from expkit.session.checkpoint import Checkpoint, Variables
from expkit.session.checks import check_before_training
from expkit.session.session import Session
from expkit.training.cadence import Cadence
from expkit.training.reporter import Reporter, Silent
from expkit.training.saver import Saver
from expkit.training.stepper import Stepper
from expkit.training.update import Update


class Loop:
    """Trains from a checkpoint, or from the start, towards the last step.

    A step is saved before it is reviewed (logged, evaluated, shown to the actions), and a resume begins with that
    review. So training can be interrupted anywhere, in a long evaluation too, and nothing is skipped.

    Attributes:
        evaluation: The evaluation of the current step, if it had one.
        parent: Where a fresh run's weights came from, as its task says.
    """

    def __init__(self, session: Session, checkpoint: Checkpoint | None) -> None:
        self.session = session
        self.cadence = Cadence(session.experiment, session.budget, evaluates=bool(session.eval_sources))
        self.evaluator = Evaluator(session)
        actions.require_no_test(session, is_new=not checkpoint)
        self.actions = actions.build(session)
        self.evaluation: Evaluation | None = None
        self.parent = session.begin_training(checkpoint)
        self.update = Update(session)
        self.variables: Variables = {"model": session.model.variables, **self.update.variables}
        self.step = checkpoint.step if checkpoint else 0
        self._saved_step = checkpoint.step if checkpoint else None
        self.state: dict[str, Any] = checkpoint.state if checkpoint else self._state({}, 1.0)
        if checkpoint:
            checkpoint.restore(self.variables)
        for name, action in self.actions.items():
            action.state.update(_copy(self.state["actions"].get(name, {}), name))
        self.stepper = Stepper(session, self.update, self.step, self.state["logs"])

    def control(self, run: RunDirectory, events: Events | Silent) -> actions.Control:
        return actions.Control(run, self.session, cast(Events, events), self.step, self.state["rate_scale"])

    def train(self, reporter: Reporter, saver: Saver, control: actions.Control, last_step: int) -> None:
        """Returns at `last_step` or when an action stops it, or raises Preempted; in each case with that step saved.

        On return the model has the weights to export: their moving average, if there is one.
        """
        try:
            while True:
                if self.cadence.saves(self.step):
                    self._save(saver)
                self.session.workers.check_signals()
                if self.cadence.logs(self.step):
                    self._review(reporter, control)
                wanted = 0 if control.stop_reason else self.cadence.block_length(self.step, last_step)
                count, control.rate_scale = self.session.workers.from_chief(wanted, control.rate_scale)
                if not count:
                    break
                self._advance(int(count), reporter, control)
                saver.poll()
        except Preempted:
            if self.step:
                self._save(saver)
            raise
        self._save(saver)
        self.update.adopt_average()

    def _advance(self, count: int, reporter: Reporter, control: actions.Control) -> None:
        started = time.perf_counter()
        with reporter.block(self.step, count), self.session.workers.timed():
            logs = self.stepper.run(self.step, count, control.rate_scale)
        self.cadence.note_speed(count, time.perf_counter() - started)
        self.step += count
        self.evaluation = None
        self.state = self._state(logs, control.rate_scale)

    def _review(self, reporter: Reporter, control: actions.Control) -> None:
        evaluates = self.cadence.evaluates(self.step)
        with self.update.averaged() if evaluates or self.actions else contextlib.nullcontext():
            self.evaluation = self.evaluator.run() if evaluates else None
            scores, files = self.evaluation or Evaluation({}, {})
            reporter.step(self.step, self.state["logs"], scores, files)
            if self.session.workers.is_chief:
                control.step, control.saved_step = self.step, self._saved_step or 0
                actions.call(self.actions, self.state["logs"] | scores, control)

    def _state(self, logs: dict[str, float], rate_scale: float) -> dict[str, Any]:
        states = {name: _copy(action.state, name) for name, action in self.actions.items()}
        return {"logs": logs, "rate_scale": rate_scale, "actions": states, "choices": self.session.hardware_choices}

    def _save(self, saver: Saver) -> None:
        if self._saved_step != self.step:
            saver.save(self.session.capture(self.step, self.state, self.variables))
            self._saved_step = self.step
            self.cadence.note_save()

    def would_stop(self, logged: dict[str, Any], run: RunDirectory, skipped: Sequence[actions.Action]) -> bool:
        """Whether a steering action would end training at once, given the `logged` results of the present step."""
        results = {name: math.nan if value is None else value for name, value in logged.items() if name != "step"}
        control, trial = self.control(run, Silent()), actions.build(self.session)
        for factory in self.session.experiment.actions:
            name = repr(factory)
            if cast(Factory, factory).component.role is Role.TRAINING and self.actions[name] not in skipped:
                actions.check_metrics({name: trial[name]}, [self.actions[name].metric or ""], self.session.directions)
                trial[name].state.update(_copy(self.actions[name].state, name))
                with console.muted():
                    actions.call({name: trial[name]}, results, control)
        return control.stop_reason is not None

    def rehearse(self, will_evaluate: bool) -> None:
        """Raises now the errors that would otherwise come in the middle of training."""
        check_before_training(self.session, self.cadence, self.evaluator, self.actions, self.stepper, will_evaluate)


def _copy(state: dict[str, Any], owner: str) -> dict[str, Any]:
    try:
        copy = json.loads(json.dumps(state))
    except (TypeError, ValueError) as error:
        raise UsageError(f"The state of {owner} cannot be saved as JSON: {error}.") from None
    return copy
