"""Chooses a run's best checkpoint again, once the choice in best/ no longer holds."""

import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Mapping
from pathlib import Path

from expkit import actions
from expkit.actions import KeepBest
from expkit.build_facts import Memory
from expkit.evaluation.evaluator import Evaluator
from expkit.experiment import MAIN_SET
from expkit.export.writer import ModelWriter
from expkit.runs import best, checkpoints, directions, history, origin, set_aside
from expkit.runs.best import Best
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.runs.results import Results
from expkit.session.checkpoint import WEIGHTS, Checkpoint, Damaged
from expkit.session.devices import Devices
from expkit.session.provenance import Provenance
from expkit.session.session import Session
from expkit.storage import atomic

log = logging.getLogger(__name__)


def choose(
    run: RunDirectory,
    provenance: Provenance,
    record: Record,
    configured: Mapping[str, actions.Action],
    is_new: bool = False,
    memory: Memory | None = None,
) -> None:
    """Makes best/ agree with the command's evaluation, and with the `keep_best` among its `configured` actions.

    If the metric or what it measures has changed, or `keep_best` `is_new`, every checkpoint that is left takes part and
    is evaluated if need be. If best/ is only missing, as after going back, the scores on record decide.
    It builds a model of its own, with the run's `memory` if that is known.
    """
    usable = actions.without_tests(configured, provenance.test_splits).values()
    keeper = next((action for action in usable if isinstance(action, KeepBest)), None)
    if not (keeper or run.best.exists()):
        return
    if keeper and not keeper.direction:
        declared = directions.read(run)
        if not directions.of(keeper.metric, declared):
            session = Session.for_training(provenance, Devices.configure(provenance.experiment), memory or {})
            declared = Evaluator(session.built, session.datasets).sample().directions
        keeper.learn_direction("action.keep_best", declared)
    with run.lock("best"):
        atomic.recover(run.path, run.best.name)
        incumbent = Best.read(run.best)
        lacks_export = keeper and keeper.export and not (run.best / "saved_model").exists()
        if incumbent and not lacks_export:
            judge = keeper or KeepBest(incumbent.metric, incumbent.direction)
            if judge.can_compare(incumbent, provenance.score_inputs):
                return
        if keeper:
            _Choice(run, provenance, record, keeper).make(incumbent, evaluates=is_new or bool(incumbent))
        elif incumbent:
            _move_out(run, incumbent)


def _move_out(run: RunDirectory, incumbent: Best) -> None:
    folder = set_aside.new_folder(run, "best-by-another-metric")
    set_aside.move(run, run.best, folder)
    log.warning("The best checkpoint was chosen by an earlier %s. It is now in %s.", incumbent.metric, folder)


class _Choice:
    def __init__(self, run: RunDirectory, provenance: Provenance, record: Record, keeper: KeepBest) -> None:
        self._run, self._provenance, self._record, self._keeper = run, provenance, record, keeper
        self._session: Session | None = None

    def make(self, incumbent: Best | None, evaluates: bool) -> None:
        run, keeper = self._run, self._keeper
        earlier = [*best.former(run), *filter(None, [incumbent])]
        weights = {entry.step: entry.folder / "checkpoint" for entry in earlier}
        weights |= {step: checkpoints.path(run, step) for step in checkpoints.steps(run) if step}
        scores = self._on_record(earlier)
        for step in sorted(weights.keys() - scores.keys()):
            if evaluates or any(entry.step == step for entry in earlier):
                scores |= self._evaluated(step, weights[step])

        assert keeper.direction
        records: list[Best] = []  # Each step that beat all before it.
        for step in sorted(scores.keys() & weights.keys()):
            if keeper.improves(scores[step], records[-1].value if records else None):
                records.append(
                    Best(
                        weights[step],
                        step,
                        keeper.metric,
                        keeper.direction,
                        scores[step],
                        self._provenance.score_inputs,
                    )
                )
        if not records:
            return _move_out(run, incumbent) if incumbent else None
        winner = records[-1]
        if gone := [step for step in scores.keys() - weights.keys() if keeper.improves(scores[step], winner.value)]:
            log.warning("Step %d scored better than any checkpoint that is left, but its weights are gone.", max(gone))
        if incumbent and (incumbent.step, incumbent.value) != (winner.step, winner.value):
            set_aside.copy(run, [run.best], folder := set_aside.new_folder(run, "best-by-another-metric"))
            log.warning("The best checkpoint was chosen by an earlier %s. It is now in %s.", incumbent.metric, folder)
        writer = self._restore(winner.folder)
        if keeper.export and self._provenance.experiment.fitting:
            self._evaluator.fit()
        for entry, following in itertools.pairwise(records):
            best.keep_as_former(run, entry, entry.folder, following.step, checkpoints.steps(run))
        keeper.keep(run, writer, winner.step, winner.value)
        for entry in best.former(run):
            if entry.step not in [former.step for former in records[:-1]]:
                atomic.remove(entry.folder)
        return None

    def _on_record(self, earlier: list[Best]) -> dict[int, float]:
        """Returns the values of the metric, by step, that were measured as it would be measured now."""
        run, keeper, now, results = self._run, self._keeper, self._provenance.score_inputs, Results(self._run)
        changes = self._record.training.changes
        model_changed = max(
            (c["step"] for c in changes if c["key"] in now and not origin.is_data(c["key"])), default=-1
        )
        is_log = origin.is_training_log(keeper.metric)
        rows = {row["step"]: row for row in history.read(run) if is_log or row["step"] > model_changed}
        if not is_log and origin.has_former_meaning(self._record.training.inputs, keeper.metric):
            rows = {}
        for step in results.steps():
            stored = results.origin(step)
            if not stored or origin.are_comparable(stored["evaluation"], now, self._metric(results.read(step))):
                rows[step] = rows.get(step, {}) | results.read(step)
        scores = {entry.step: entry.value for entry in earlier if keeper.can_compare(entry, now)}
        for step, row in rows.items():
            if (metric := self._metric(row)) in row:
                keeper.metric = metric
                scores[step] = math.nan if row[metric] is None else row[metric]
        keeper.metric = next((entry.metric for entry in earlier if keeper.can_compare(entry, now)), keeper.metric)
        return scores

    def _metric(self, scores: dict[str, float]) -> str:
        """Returns the metric's full name. A config may leave out the main set."""
        full = f"{MAIN_SET}/{self._keeper.metric}"
        return full if full in scores and self._keeper.metric not in scores else self._keeper.metric

    def _evaluated(self, step: int, folder: Path) -> dict[int, float]:
        if not origin.is_training_log(self._keeper.metric):
            with contextlib.suppress(Damaged):
                self._restore(folder)
                log.info("Evaluating step %d, to choose the best checkpoint again.", step)
                scores, _, declared, _ = self._evaluator.run()
                actions.check_metrics({"@action.keep_best": self._keeper}, scores, declared)
                return {step: scores[self._keeper.metric]}
        return {}

    def _restore(self, folder: Path) -> ModelWriter:
        """Restores into a separate session: the trainer's holds the weights in training, and may span workers."""
        checkpoint = Checkpoint.read(folder, WEIGHTS)
        if self._session:
            self._session.restore(checkpoint)
        else:
            devices = Devices.configure(self._provenance.experiment)
            self._session = Session.restored(self._provenance, devices, checkpoint)
        return ModelWriter(self._session, lambda _: checkpoint.training(self._record))

    @functools.cached_property
    def _evaluator(self) -> Evaluator:
        assert self._session
        return Evaluator(self._session.built, self._session.datasets)
