"""The training loop."""

import json
import logging
import time
from typing import Any

from expkit import signals
from expkit.errors import Preempted, UsageError
from expkit.training import actions, audit
from expkit.training.cadence import Cadence
from expkit.training.checkpoint import Checkpoint, Variables
from expkit.training.evaluation import Evaluation, Evaluator
from expkit.training.reporter import Reporter
from expkit.training.saver import Saver
from expkit.training.session import Session
from expkit.training.stepper import Stepper
from expkit.training.update import Update

log = logging.getLogger(__name__)


class Loop:
    """Trains from a checkpoint, or from the start, towards the last step.

    A step is saved before it is reviewed (logged, evaluated, shown to the actions), and a resume begins with that
    review. So training can be interrupted anywhere, in a long evaluation too, and nothing is skipped.

    Attributes:
        evaluation: Of the current step, if it had one.
        parent: Where a fresh run's weights came from, as its task says.
    """

    def __init__(self, session: Session, checkpoint: Checkpoint | None) -> None:
        self.session = session
        self.cadence = Cadence(session.experiment, session.budget)
        self.evaluator = Evaluator(session)
        self.actions = actions.build(session)
        self.evaluation: Evaluation | None = None
        self.parent = None if checkpoint else session.task.initialize(session.model)
        update = Update(session)
        self.variables: Variables = {"model": session.model.variables, "optimizer": update.variables}
        self.step = checkpoint.step if checkpoint else 0
        self._saved_step = checkpoint.step if checkpoint else None
        self.state: dict[str, Any] = checkpoint.state if checkpoint else {"logs": {}, "rate_scale": 1.0, "actions": {}}
        if checkpoint:
            checkpoint.restore(self.variables)
        for name, action in self.actions.items():
            action.state.update(_copy(self.state["actions"].get(name, {}), name))
        self.stepper = Stepper(session, update, self.step)

    def train(self, reporter: Reporter, saver: Saver, control: actions.Control, last_step: int) -> None:
        """Returns at `last_step` or when an action stops it, with that step saved. Raises Preempted, likewise saved."""
        control.rate_scale = self.state["rate_scale"]
        try:
            while True:
                if self.cadence.saves(self.step):
                    self._save(saver)
                signals.check()
                if self.cadence.logs(self.step):
                    self._review(reporter, control)
                if self.step >= last_step or control.stop_reason:
                    return self._save(saver)
                self._advance(reporter, control, last_step)
                saver.poll()
        except Preempted:
            if self.step:
                self._save(saver)
            raise

    def _advance(self, reporter: Reporter, control: actions.Control, last_step: int) -> None:
        count = min(self.cadence.block_length(self.step), last_step - self.step)
        started = time.perf_counter()
        with reporter.block(self.step, count):
            logs = self.stepper.run(self.step, count, control.rate_scale)
        self.cadence.note_speed(count, time.perf_counter() - started)
        self.step += count
        self.evaluation = None
        states = {name: _copy(action.state, name) for name, action in self.actions.items()}
        self.state = {"logs": logs, "rate_scale": control.rate_scale, "actions": states}

    def _review(self, reporter: Reporter, control: actions.Control) -> None:
        if self.cadence.evaluates(self.step):
            self.evaluation = self.evaluator.run()
        scores, files = self.evaluation or Evaluation({}, {})
        reporter.step(self.step, self.state["logs"], scores, files)
        control.step = self.step
        actions.call(self.actions, self.state["logs"] | scores, control)

    def _save(self, saver: Saver) -> None:
        if self._saved_step != self.step:
            saver.save(self.session.capture(self.step, self.state, self.variables))
            self._saved_step = self.step
            self.cadence.note_save()

    def rehearse(self, will_evaluate: bool) -> None:
        """Raises now the errors that would otherwise come after hours: of evaluation, actions and idle bindings."""
        spec = self.session.spec
        needs_scores = will_evaluate or self.cadence.eval_every or self.actions or spec.unconsumed()
        scores = self.evaluator.sample() if needs_scores else {}
        actions.check_metrics(self.actions, [*self.stepper.names, *scores])
        for name, action in self.actions.items():
            if action.metric in scores and not self.cadence.eval_every and not action.follows_watcher:
                raise UsageError(f"{name[1:]}.metric is {action.metric}, which needs Experiment.eval_every to be set.")
        if spec.unconsumed():  # The export may be what reads them.
            _ = self.session.exporter
        if idle := spec.unconsumed():
            raise UsageError("\n".join(idle))
        if ops := audit.stateful_random_ops(self.stepper.traced):
            log.warning(
                "The step uses %s, so a resume will not repeat it exactly. %s", ", ".join(ops), audit.USE_RANDOM
            )


def _copy(state: dict[str, Any], owner: str) -> dict[str, Any]:
    try:
        copy = json.loads(json.dumps(state))
    except (TypeError, ValueError) as error:
        raise UsageError(f"The state of {owner} cannot be saved as JSON: {error}.") from None
    return copy
