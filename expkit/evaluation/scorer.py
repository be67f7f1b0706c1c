"""Evaluates stored checkpoints and records the results."""

import contextlib
import functools
import hashlib
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from expkit import actions
from expkit.config import settings
from expkit.config.spec import Spec
from expkit.errors import UsageError
from expkit.evaluation.evaluator import Evaluation, Evaluator
from expkit.parameters import Role
from expkit.runs import atomic
from expkit.runs.directory import MAIN, RunDirectory
from expkit.runs.events import Events
from expkit.runs.record import Record
from expkit.runs.results import Result, Results
from expkit.runtime import console
from expkit.session.checkpoint import WEIGHTS, Checkpoint
from expkit.session.session import Session

log = logging.getLogger(__name__)


class NothingToEvaluate(UsageError):
    def __init__(self) -> None:
        super().__init__("There is nothing to evaluate: Experiment.eval_data names no data.")


class Scorer(contextlib.ExitStack):
    """Scores a run's checkpoints under `spec`. Use it as a context manager.

    Where `spec` differs from the run's own config in anything that could change a score, the results go to a folder
    of their own under evals/, with that config. So they do given `edits`, to the code.
    """

    def __init__(
        self, spec: Spec, run: RunDirectory, session: Session | None = None, edits: Sequence[settings.Change] = ()
    ) -> None:
        super().__init__()
        if not (session.eval_sources if session else spec.root.arguments["eval_data"].value):
            raise NothingToEvaluate
        self._spec, self._run, self._session = spec, run, session
        self._overrides = settings.changes(Record.read(run).settings, spec.settings, Role.EVALUATION) + list(edits)
        self.printed_step: int | None = None  # The command ends by printing this step's scores.
        self.results = Results(run, _name(self._overrides))
        if self._overrides:
            log.info("Evaluating with overrides, into %s:\n  %s", self.results.folder, self._listed("\n  "))

    def score(self, folder: Path) -> Result:
        """Evaluates the checkpoint in `folder`. The caller holds the lock of `results`."""
        checkpoint = Checkpoint.read(folder, WEIGHTS)
        if self._session:
            self._session.restore(checkpoint)
        else:
            self._session = Session.restored(self._spec, checkpoint)
        if not self._session.eval_sources:
            raise NothingToEvaluate
        return self.record(checkpoint.step, self._evaluator.run())

    def record(self, step: int, evaluation: Evaluation) -> Result:
        """Records the scores of the weights that the model has now."""
        assert self._session
        scores, files = evaluation
        if self._overrides:
            heading = f"# Differs from the training config in:\n#   {self._listed(chr(10) + '#   ')}\n\n"
            for name, defaults in ((self._run.config.name, False), (self._run.operative_config.name, True)):
                atomic.write_text(self.results.folder / name, heading + self._spec.text(defaults))
        else:
            watching = {name: action for name, action in self._actions.items() if not _on_training_log(action)}
            actions.check_metrics(watching, scores)
            actions.call(watching, scores, actions.Control(self._run, self._session, self._events, step))
        self._events.scalars(step, scores)
        self._events.pictures(step, files)
        result = self.results.write(step, scores, files)
        shown = console.inline(console.headline(scores))
        log.info("Evaluated step %d  %s", step, shown, extra={"file_only": step == self.printed_step})
        if step == self.printed_step:
            log.info("Evaluated step %d.", step)
        return result

    @functools.cached_property
    def _evaluator(self) -> Evaluator:
        assert self._session
        return Evaluator(self._session)

    @functools.cached_property
    def _actions(self) -> dict[str, actions.Action]:
        assert self._session
        return {name: action for name, action in actions.build(self._session).items() if action.follows_watcher}

    @functools.cached_property
    def _events(self) -> Events:
        events = Events(self._run.tensorboard / ("eval" if self.results.name == MAIN else f"eval-{self.results.name}"))
        self.callback(events.close)
        return events

    def _listed(self, separator: str) -> str:
        return separator.join(map(str, self._overrides))


def _on_training_log(action: actions.Action) -> bool:
    return bool(action.metric and action.metric.startswith(("train/", "learning_rate")))


def _name(overrides: list[settings.Change]) -> str:
    """Names an evaluation after its overrides, so that asking again finds its results."""
    if not overrides:
        return MAIN
    words = "-".join(f"{change.key.rpartition('.')[2]}={change.new}" for change in overrides if change.new)
    digest = hashlib.sha256(repr([(change.key, change.new) for change in overrides]).encode()).hexdigest()[:8]
    return re.sub(r"[^A-Za-z0-9_=.-]+", "_", words.replace("'", ""))[:60].strip("_") + f"-{digest}"
