"""Actions that keep models: the best one, or each one that is evaluated."""

import logging
from collections.abc import Mapping

from expkit.actions.action import Action, Control
from expkit.actions.monitors import Monitor
from expkit.config.settings import Settings
from expkit.experiment import MAIN_SET
from expkit.export.writer import ModelWriter
from expkit.registry import register
from expkit.runs import best, checkpoints, origin, set_aside
from expkit.runs.best import Best
from expkit.runs.directions import Direction
from expkit.runs.directory import RunDirectory
from expkit.storage import atomic

log = logging.getLogger(__name__)


@register("action", "keep_best", operating=True)
class KeepBest(Monitor):
    """Keeps the checkpoint with the best `metric`, and its export, in best/. Of equal scores the earliest wins.

    Args:
        metric: A score such as 'eval/loss', where 'eval/' can be left out, or a log such as 'train/total_loss'.
        direction: Whether the highest or the lowest value is best. None asks the metric.
        export: Also write the best checkpoint's SavedModel.
    """

    follows_watcher = True

    def __init__(self, metric: str, direction: Direction | None = None, export: bool = True) -> None:
        super().__init__(metric, direction)
        self.export = export

    def __call__(self, results: Mapping[str, float], control: Control) -> None:
        run, step, score = control.run, control.step, results[self.metric]
        # The best score is stored in best/ with its weights, so that the trainer and a watcher compare with the same.
        with run.lock("best"):
            atomic.recover(run.path, run.best.name)
            incumbent = Best.read(run.best)
            if incumbent and not self.can_compare(incumbent, control.session.provenance.score_inputs):
                folder = set_aside.new_folder(run, "best-by-another-metric")
                log.warning("The best checkpoint so far was chosen by another score. It is now in %s.", folder)
                set_aside.move(run, run.best, folder)
                incumbent = None
            if not self.improves(score, incumbent.value if incumbent else None):
                return
            if incumbent:
                saved = [*checkpoints.steps(run), control.saved_step]
                best.keep_as_former(run, incumbent, run.best / "checkpoint", step, saved)
            self.keep(run, control.writer, step, score)

    def can_compare(self, earlier: Best, score_inputs: Settings) -> bool:
        """Whether `earlier` was chosen by this metric, and that still measures the same thing."""
        if earlier.metric not in (self.metric, f"{MAIN_SET}/{self.metric}") or earlier.direction != self.direction:
            return False
        return earlier.origin is None or origin.are_comparable(earlier.origin, score_inputs, earlier.metric)

    def keep(self, run: RunDirectory, writer: ModelWriter, step: int, score: float) -> None:
        """Makes the model's present weights the best. The caller holds the lock of best/."""
        assert self.direction
        with atomic.staged(run.best) as draft:
            writer.checkpoint(step, {}, {"model": writer.session.model.variables}).write(draft / "checkpoint")
            if self.export:
                writer.exporter.write(draft / "saved_model", step)
            score_inputs = writer.session.provenance.score_inputs
            Best(run.best, step, self.metric, self.direction, score, score_inputs).write(draft)
        log.info("Step %d is the best so far: %s %.6g.", step, self.metric, score)


@register("action", "export_each", operating=True)
class ExportEach(Action):
    """Exports every step that is evaluated, by the trainer or a watcher, to export/step-<step>/."""

    follows_watcher = True

    def __call__(self, results: Mapping[str, float], control: Control) -> None:
        folder = control.run.export / f"step-{control.step}"
        if any(name.endswith("/examples") and not name.startswith("train/") for name in results):
            with control.run.lock("export"):
                control.writer.exporter.write(folder / "saved_model", control.step)
