"""Evaluates stored checkpoints and records the results."""

import ast
import contextlib
import functools
import hashlib
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from expkit import actions
from expkit.config import settings
from expkit.data import splits
from expkit.errors import UsageError
from expkit.evaluation import reselect_best
from expkit.evaluation.evaluator import Evaluation, Evaluator
from expkit.export.writer import ModelWriter
from expkit.parameters import Role
from expkit.runs import checkpoints, configs, directions, origin, set_aside
from expkit.runs.directory import MAIN, TEST_OF_FOLDS, RunDirectory
from expkit.runs.events import Events, put_in_order
from expkit.runs.record import Record
from expkit.runs.results import Result, Results
from expkit.runtime import console
from expkit.session.checkpoint import WEIGHTS, Checkpoint
from expkit.session.devices import Devices
from expkit.session.provenance import Provenance
from expkit.session.session import Session
from expkit.storage import atomic, locks

log = logging.getLogger(__name__)


class NothingToEvaluate(UsageError):
    def __init__(self) -> None:
        super().__init__("There is nothing to evaluate: Experiment.eval_data names no data.")


class Scorer:
    """Scores a run's checkpoints under a config.

    Where that differs from the run's own config or code in anything that could change a score, the results go to a
    folder of their own under evals/, with that config. If only the evaluation data has changed, the run's earlier
    results are set aside, unless a trainer is still evaluating on the earlier data.

    Args:
        devices: The devices, if the process has configured them already.
        edits: Changes to the code that the run's origin does not show.
        first: The checkpoint that will be scored, by default the latest. Earlier results are set aside only once it
            has been evaluated, so that an evaluation which is refused leaves them in place.

    Attributes:
        printed_step: The command ends by printing this step's scores, so they are logged to the file alone.
    """

    def __init__(
        self,
        provenance: Provenance,
        run: RunDirectory,
        devices: Devices | None = None,
        edits: Sequence[settings.Change] = (),
        first: Path | None = None,
    ) -> None:
        if not provenance.experiment.eval_data:
            raise NothingToEvaluate
        self._provenance, self._spec, self._run = provenance, provenance.spec, run
        self._devices = devices or Devices.configure(provenance.experiment)
        self._restored: tuple[ModelWriter, Evaluator] | None = None
        self._first = first
        self._in_advance: dict[tuple[str, int], Evaluation] = {}
        self._record = Record.read(run)
        splits.follow(self._record.divided_by)
        provenance.files.recall(self._record.training.inputs)
        provenance.files.recall(Results(run).evaluation())
        self._evaluation = origin.for_evaluation(provenance.evaluation_inputs)
        if not any(map(origin.is_data, self._evaluation)):
            raise NothingToEvaluate
        self.printed_step: int | None = None
        changes = self._changes(edits)
        self._overrides = [change for change in changes if not self._is_evaluated_on(change.key)]
        if not self._overrides and not self._take_over(Results(run)):
            self._overrides = changes
        self.results = Results(run, _name(self._overrides))
        if self._overrides:
            log.info("Evaluating with overrides, into %s:\n  %s", self.results.folder, self._listed("\n  "))
            provenance.files.recall(self.results.evaluation())
            self._evaluation = origin.for_evaluation(provenance.evaluation_inputs)
            self._take_over(self.results)
        elif changes:
            reselect_best.choose(run, provenance, self._record, self._configured)

    def _is_evaluated_on(self, key: str) -> bool:
        """True for data, and for files that only evaluation reads. A change to those is no override."""
        return origin.is_data(key) or key in origin.files_of(self._evaluation)

    def _changes(self, edits: Sequence[settings.Change]) -> list[settings.Change]:
        """Returns how this evaluation differs from the run's own, and warns of differences that cannot affect it."""
        inputs, trained = self._provenance.evaluation_inputs, self._record.training.inputs
        stored = {
            key: setting
            for key, setting in (trained | (Results(self._run).evaluation() or {})).items()
            if origin.is_code(key) or "place" in setting
        }
        stored |= {key: s for key, s in (Results(self._run).evaluation() or {}).items() if origin.is_data(key)}
        stored |= self._record.settings
        # A parent's weights are already in the checkpoint. Any other file may be read to build the model.
        files = {key for key, entry in origin.files_of(inputs).items() if not origin.is_parent(entry)}
        changes = {change.key: change for change in (*edits, *origin.differences(stored, inputs))}
        read = self._spec.keys_behind(*origin.MODEL_PARAMETERS, "eval_data", "reference_data", "metrics")
        effective = [
            change
            for change in changes.values()
            if change.role is Role.EVALUATION
            or (change.role is Role.TRAINING and change.key in read)
            or origin.is_code(change.key)
            or change.key in files
        ]
        idle = [c for c in changes.values() if c.role is Role.TRAINING and c.new and c not in effective]
        if idle := [change for change in idle if not origin.is_data_path(change.key, inputs)]:
            log.warning(
                "Only training reads these, so they do not affect the scores:%s", "".join(f"\n  {c}" for c in idle)
            )
        return effective

    def _take_over(self, results: Results) -> bool:
        """Sets aside the folder's results of other evaluations. Returns False if a running trainer still uses one."""
        with results.lock(), contextlib.ExitStack() as stack:
            if results.name == MAIN and not self._is_on_record(results):
                try:
                    stack.enter_context(self._run.lock("trainer").acquire(blocking=False))
                except locks.Busy:
                    return False
            if not self._is_on_record(results):
                self._evaluate_in_advance(checks_actions=results.name == MAIN)
            set_aside.other_evaluations(results, self._evaluation, Record.read(self._run))
        return True

    def _is_on_record(self, results: Results) -> bool:
        return not origin.differences(results.evaluation() or self._evaluation, self._evaluation)

    def is_outdated(self, record: Record) -> bool:
        """Whether the run or this folder has other settings, code or data than when the scorer was made."""
        if record.id != self._record.id or not self._is_on_record(self.results):
            return True
        before, now = (one.training for one in (self._record, record))
        has_other_settings = settings.changes(self._record.settings, record.settings, Role.EVALUATION)
        return bool(
            has_other_settings or before.changes != now.changes or origin.differences(before.inputs, now.inputs)
        )

    def score(self, folder: Path) -> Result:
        """Evaluates the checkpoint in `folder`. The caller holds the lock of `results`."""
        writer, evaluator, step = self._restore(folder)
        evaluation = self._in_advance.pop(_stamp(folder), None)
        if evaluation:
            evaluator.fit()  # Another checkpoint may have been fitted since.
        return self.record(writer, step, evaluation or evaluator.run(predicts=self._is_latest(folder)))

    def _is_latest(self, folder: Path) -> bool:
        return folder.is_relative_to(self._run.checkpoints) and checkpoints.step_of(folder) >= max(
            checkpoints.steps(self._run), default=0
        )

    def _evaluate_in_advance(self, checks_actions: bool) -> None:
        if not (self._first or checkpoints.steps(self._run)):
            return
        folder = self._first or checkpoints.path(self._run, checkpoints.steps(self._run)[-1])
        evaluation = self._in_advance[_stamp(folder)] = self._restore(folder)[1].run(predicts=self._is_latest(folder))
        if checks_actions:
            actions.check_metrics(self._watching, evaluation.scores, evaluation.directions)

    def _restore(self, folder: Path) -> tuple[ModelWriter, Evaluator, int]:
        checkpoint = Checkpoint.read(folder, WEIGHTS)
        self._weights = checkpoint.training(self._record)
        if self._restored:
            self._restored[0].session.restore(checkpoint)
        else:
            session = Session.restored(self._provenance, self._devices, checkpoint)
            self._restored = ModelWriter(session, lambda _: self._weights), Evaluator(session.built, session.datasets)
        return *self._restored, checkpoint.step

    def record(self, writer: ModelWriter, step: int, evaluation: Evaluation, is_rung: bool = False) -> Result:
        """Records the scores of the weights that the writer's model has now.

        No action sees the scores at a rung, since a run without that pause would not have had them.
        """
        scores, files, declared, predictions = evaluation
        if self._overrides:
            heading = f"# Differs from the training config in:\n#   {self._listed(chr(10) + '#   ')}\n\n"
            configs.keep_code(self._spec.code, self._run)
            for name, defaults in ((self._run.config.name, False), (self._run.operative_config.name, True)):
                atomic.write_text(self.results.folder / name, heading + configs.text(self._spec, defaults))
        else:
            watching = {} if is_rung else self._watching
            directions.write(self._run, declared)
            actions.check_metrics(watching, scores, declared)
            actions.call(
                watching, scores, actions.Control(self._run, writer.session, self._events, step, writer=writer)
            )
        self._keep_if_different(step, scores)
        self._events.scalars(step, scores)
        self._events.pictures(step, files)
        if step <= max(self.results.steps(), default=-1):
            put_in_order(self.results.tensorboard)
        made_by = {"weights": writer.origin_of(step).as_json(), "evaluation": self._provenance.score_inputs}
        # This evaluation may have read files that the folder's stored inputs do not list yet.
        read = origin.for_evaluation(self._provenance.files.inputs())
        self.results.set_evaluation((self.results.evaluation() or self._evaluation) | read)
        result = self.results.write(step, scores, files, made_by, None if is_rung else predictions)
        shown = console.inline(console.headline(scores))
        log.info("Evaluated step %d  %s", step, shown, extra={"file_only": step == self.printed_step})
        if step == self.printed_step:
            log.info("Evaluated step %d.", step)
        return result

    def _keep_if_different(self, step: int, scores: dict[str, float]) -> None:
        if step in self.results.steps():
            old, new = (atomic.json_numbers(one) for one in (self.results.read(step), {"global_step": step, **scores}))
            if old != new:
                folder = set_aside.result_files(self.results, [step], "earlier-result")
                log.warning("Step %d had another result, which is now in %s.", step, folder)

    @functools.cached_property
    def _configured(self) -> dict[str, actions.Action]:
        return actions.without_tests(actions.build(self._provenance.experiment), self._provenance.test_splits)

    @functools.cached_property
    def _actions(self) -> dict[str, actions.Action]:
        own = {name: action for name, action in self._configured.items() if action.follows_watcher}
        if any(isinstance(action, actions.KeepBest) for action in own.values()):
            return own
        # These scores count as the run's own, so apply the run's stored keep_best even if this command has none.
        named = ((key.rpartition("action.keep_best."), setting) for key, setting in self._record.settings.items())
        stored = {name: ast.literal_eval(setting["value"]) for (_, prefix, name), setting in named if prefix}
        keeper = {"@action.keep_best": actions.KeepBest(**stored)} if stored else {}
        return own | actions.without_tests(keeper, self._provenance.test_splits)

    @property
    def _watching(self) -> dict[str, actions.Action]:
        return {name: own for name, own in self._actions.items() if not origin.is_training_log(own.metric or "")}

    @functools.cached_property
    def _events(self) -> Events:
        return Events(self.results.tensorboard)

    def _listed(self, separator: str) -> str:
        return separator.join(map(str, self._overrides))


def _stamp(folder: Path) -> tuple[str, int]:
    """Changes when a trainer replaces the checkpoint."""
    return str(folder), folder.stat().st_mtime_ns if folder.exists() else 0


def _name(overrides: list[settings.Change]) -> str:
    """Names an evaluation after its overrides, so that asking again finds its results."""
    if not overrides:
        return MAIN
    if any(change.key == "dataset.test_splits.sets" for change in overrides):
        return TEST_OF_FOLDS
    words = "-".join(f"{change.key.rpartition('.')[2]}={change.new}" for change in overrides if change.new)
    digest = hashlib.sha256(repr([(change.key, change.new) for change in overrides]).encode()).hexdigest()[:8]
    return re.sub(r"[^A-Za-z0-9_=.-]+", "_", words.replace("'", ""))[:60].strip("_") + f"-{digest}"
