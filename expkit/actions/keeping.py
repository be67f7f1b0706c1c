"""Actions that keep models: the best one, or each one that is evaluated."""

import logging
from collections.abc import Mapping

from expkit.actions.action import Action, Control
from expkit.actions.watching import Direction, Watching
from expkit.registry import register
from expkit.runs import atomic, history

log = logging.getLogger(__name__)


@register("action", "keep_best", operating=True)
class KeepBest(Watching):
    """Keeps the checkpoint with the best `metric`, and its export, in best/. Of equal scores the earliest wins.

    Args:
        metric: A score such as 'eval/loss', where 'eval/' can be left out, or a log such as 'train/total_loss'.
        direction: Whether the highest or the lowest value is best.
        export: Also write the best checkpoint's SavedModel.
    """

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
