"""The training loop."""

import contextlib
import copy
import json
import math
import time
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, cast

from expkit import actions
from expkit.errors import Preempted, UsageError
from expkit.evaluation.evaluator import Evaluation, Evaluator
from expkit.export.writer import ModelWriter
from expkit.runs import directions, rungs
from expkit.runs.directory import RunDirectory
from expkit.runs.events import Events
from expkit.runs.options import Options
from expkit.runs.origin import Training
from expkit.runtime import console
from expkit.session.checkpoint import Checkpoint, Variables
from expkit.session.session import Session
from expkit.training import reuse
from expkit.training.cadence import Cadence
from expkit.training.checks import check_before_training
from expkit.training.reporter import Reporter, Silent
from expkit.training.saver import Saver
from expkit.training.stepper import Stepper
from expkit.training.updater import Updater


class Loop:
    """Trains from a checkpoint, or from the start, towards the last step.

    A step is saved before it is reviewed (logged, evaluated, shown to the actions), and a resume begins with that
    review. So training can be interrupted anywhere, in a long evaluation too, and nothing is skipped.

    Args:
        origin_of: What produces the weights of a step. A loop that writes nothing needs none.
        options: Say whether it may use an earlier trial's graphs, and whether its metrics draw pictures.

    Attributes:
        evaluation: The evaluation of the current step, if it had one.
        parent: Where a fresh run's weights came from, as its task says.
    """

    def __init__(
        self,
        session: Session,
        checkpoint: Checkpoint | None,
        origin_of: Callable[[int], Training] = lambda _: Training("", {}),
        options: Options | None = None,
    ) -> None:
        options = options or Options()
        built, datasets = session.built, session.datasets
        self.session, self.writer, self._workers = session, ModelWriter(session, origin_of), built.devices.workers
        self.cadence = Cadence(built.experiment, built.budget, evaluates=bool(datasets.evaluation))
        self.evaluator = Evaluator(built, datasets, options.draws)
        configured, test_splits = actions.build(built.experiment), session.provenance.test_splits
        actions.require_no_test(configured, test_splits, is_new=not checkpoint)
        self.actions = actions.without_tests(configured, test_splits)
        self.evaluation: Evaluation | None = None
        self.parent = session.begin_training(checkpoint)
        self.updater = Updater(built, datasets.training)
        self.variables: Variables = {"model": session.model.variables, **self.updater.variables}
        self.step = checkpoint.step if checkpoint else 0
        self._saved_step = checkpoint.step if checkpoint else None
        self.state: dict[str, Any] = checkpoint.state if checkpoint else self._state({}, 1.0)
        if checkpoint:
            checkpoint.restore(self.variables)
        for name, action in self.actions.items():
            action.state.update(_copy(self.state["actions"].get(name, {}), name))
        shared = reuse.share(session, self.updater) if options.reuses_graphs else reuse.Traced(built.task, ())
        self.stepper = Stepper(built, datasets, self.updater, self.step, self.state["logs"], shared.block)
        shared.block, shared.evaluation = self.stepper.block, shared.evaluation or self.evaluator.step
        self.shared, self.evaluator.step = shared, shared.evaluation

    def control(self, run: RunDirectory, events: Events | Silent) -> actions.Control:
        rate_scale = self.state["rate_scale"]
        return actions.Control(run, self.session, cast(Events, events), self.step, rate_scale, writer=self.writer)

    def step_at(self, share: Fraction) -> int:
        """Returns the step at which it will have trained that share of the run, or its own if that is later."""
        return max(self.step, rungs.step_at(share, self.session.built.budget.total_steps))

    def train(self, reporter: Reporter, saver: Saver, control: actions.Control, last_step: int) -> None:
        """Returns at `last_step` or when an action stops it, or raises Preempted; in each case with that step saved.

        On return the model has the weights to export: their moving average, if there is one.
        """
        try:
            while True:
                if self.cadence.saves(self.step):
                    self._save(saver)
                self._workers.check_signals()
                if self.cadence.logs(self.step):
                    self._review(reporter, control)
                wanted = 0 if control.stop_reason else self.cadence.block_length(self.step, last_step)
                count, control.rate_scale = self._workers.from_chief(wanted, control.rate_scale)
                if not count:
                    break
                self._advance(int(count), reporter, control)
                saver.poll()
        except Preempted:
            if self.step:
                self._save(saver)
            raise
        self._save(saver)
        self.updater.adopt_average()
        if not self.evaluation:
            self.evaluator.fit()

    def _advance(self, count: int, reporter: Reporter, control: actions.Control) -> None:
        started = time.perf_counter()
        with reporter.block(self.step, count), self._workers.timed():
            logs = self.stepper.run(self.step, count, control.rate_scale)
        self.cadence.note_speed(count, time.perf_counter() - started)
        self.step += count
        self.evaluation = None
        self.state = self._state(logs, control.rate_scale)

    def _review(self, reporter: Reporter, control: actions.Control) -> None:
        evaluates = self.cadence.evaluates(self.step)
        with self.updater.averaged() if evaluates or self.actions else contextlib.nullcontext():
            may_be_last = bool(self.actions) or self.step == self.session.built.budget.total_steps
            self.evaluation = self.evaluator.run(predicts=may_be_last) if evaluates else None
            if self.actions and not evaluates:  # An action may export.
                self.evaluator.fit()
            scores, files, *_ = self.evaluation or Evaluation({}, {}, {})
            reporter.step(self.step, self.state["logs"], scores, files)
            if self._workers.is_chief:
                control.step, control.saved_step = self.step, self._saved_step or 0
                actions.call(self.actions, self.state["logs"] | scores, control)

    def _state(self, logs: dict[str, float], rate_scale: float) -> dict[str, Any]:
        states = {name: _copy(action.state, name) for name, action in self.actions.items()}
        return {
            "logs": logs,
            "rate_scale": rate_scale,
            "actions": states,
            "choices": self.session.built.devices.choices,
        }

    def _save(self, saver: Saver) -> None:
        if self._saved_step != self.step:
            saver.save(self.writer.checkpoint(self.step, self.state, self.variables))
            self._saved_step = self.step
            self.cadence.note_save()

    def would_stop(self, logged: dict[str, Any], run: RunDirectory, skipped: Sequence[actions.Action]) -> bool:
        """Whether a steering action would end training at once, given the `logged` results of the present step."""
        results = {name: math.nan if value is None else value for name, value in logged.items() if name != "step"}
        control = self.control(run, Silent())
        for name, action in self.actions.items():
            if action.can_steer and action not in skipped:
                trial = copy.copy(action)
                vars(trial)["state"] = _copy(action.state, name)
                with console.muted():
                    actions.call({name: trial}, results, control)
        return control.stop_reason is not None

    def rehearse(self, will_evaluate: bool) -> directions.Declared:
        """Raises now the errors that would otherwise come during training. Returns the metrics' directions."""
        if self.shared.directions is None:
            self.shared.directions = check_before_training(
                self.writer, self.cadence, self.evaluator, self.actions, self.stepper, will_evaluate
            )
        return self.shared.directions


def _copy(state: dict[str, Any], owner: str) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(state))
    except (TypeError, ValueError) as error:
        raise UsageError(f"The state of {owner} cannot be saved as JSON: {error}.") from None
