"""Decides where a trainer picks up, and whether it may."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from expkit.config import settings
from expkit.config.settings import Change
from expkit.config.spec import Spec
from expkit.data import DataInfo
from expkit.errors import RunError, UsageError
from expkit.parameters import Role
from expkit.runs import checkpoints, history
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.runs.results import Results
from expkit.session.checkpoint import Checkpoint, Damaged

if TYPE_CHECKING:
    from expkit.commands.request import Request

log = logging.getLogger(__name__)

_REVIEW_CADENCE = ("Experiment.eval_every", "Experiment.log_every")


def read_checkpoint(run: RunDirectory, record: Record, choice: str | None) -> tuple[Checkpoint | None, list[Path]]:
    """Returns the chosen checkpoint or else the newest sound one, and the damaged folders that were passed over."""
    if choice not in (None, "latest"):
        checkpoint = Checkpoint.read(checkpoints.find(run, str(choice)))
        if checkpoint.step not in checkpoints.steps(run):
            raise UsageError(
                f"Training cannot go back to step {checkpoint.step}: only its weights were kept, not its optimizer."
            )
        return Checkpoint.read(checkpoints.path(run, checkpoint.step)), []
    damaged: list[Path] = []
    for step in reversed(checkpoints.steps(run)):
        try:
            return Checkpoint.read(checkpoints.path(run, step)), damaged
        except Damaged as error:
            log.warning("%s\nFalling back to the checkpoint before it.", error)
            damaged.append(checkpoints.path(run, step))
    if damaged or record.step:
        raise RunError(
            f"{run} had reached step {record.step}, but has no sound checkpoint. Nothing was changed. Restore "
            f"{run.checkpoints} from a copy, or start again in another --run_dir."
        )
    return None, []


def weighty_changes(record: Record, spec: Spec) -> list[Change]:
    """Returns the changes that would alter the weights."""
    # Once an action steers training by scores, how and when they are measured decides the weights too.
    steered = any(action.component.role is Role.TRAINING for action in spec.root.arguments["actions"].value)
    return [
        change
        for change in settings.changes(record.settings, spec.settings)
        if change.role is Role.TRAINING
        or (steered and (change.role is Role.EVALUATION or change.key.startswith(_REVIEW_CADENCE)))
    ]


def is_finished(run: RunDirectory, spec: Spec, request: Request) -> bool:
    """Whether `request` would find nothing to do. Raises if it would be refused for changed settings."""
    if not checkpoints.steps(run):
        return False
    record = Record.read(run)
    require_consent(run, weighty_changes(record, spec), request.allow_changes)
    unchanged = not request.checkpoint and not settings.changes(record.settings, spec.settings, Role.EVALUATION)
    wants_result = request.mode == "train_then_eval" and bool(spec.root.arguments["eval_data"].value)
    return unchanged and record.status == "completed" and (not wants_result or record.step in Results(run).steps())


def data_changes(old: DataInfo, new: DataInfo) -> list[Change]:
    if old.class_names != new.class_names and set(old.class_names) == set(new.class_names):
        raise UsageError("The classes of the training data are in another order than in the checkpoint.")
    before, after = (f"{data.examples:,} examples, fingerprint {data.fingerprint or 'none'}" for data in (old, new))
    return [] if before == after else [Change("training data", before, after, Role.TRAINING)]


def hardware_changes(old: dict[str, Any], new: dict[str, Any]) -> list[Change]:
    """Compares two `Session.hardware_choices`."""
    return [
        Change(f"{key} in effect", str(old[key]), str(new[key]), Role.TRAINING) for key in old if old[key] != new[key]
    ]


def require_consent(run: RunDirectory, changes: list[Change], allowed: bool) -> None:
    if changes and not allowed:
        raise UsageError(
            f"{run} was trained with other settings:\n"
            + "".join(f"  {change}\n" for change in changes)
            + "Add --allow_changes to resume with the new ones, or choose another --run_dir."
        )


def clear_the_way(run: RunDirectory, step: int, damaged: list[Path], diverges: bool) -> None:
    """Sets aside what training on from `step` would contradict or overwrite."""
    if damaged:
        folder = history.new_aside_folder(run, "damaged")
        for path in damaged:
            history.move_aside(run, path, folder)
        log.warning("Resuming from step %d. What was damaged is now in %s.", step, folder)
    had_best = run.best.exists()
    if diverges and (aside := history.set_aside_after(run, step)):
        has_lost_best = had_best and not run.best.exists()
        lost_best = " The best checkpoint was among it, and is chosen anew." if has_lost_best else ""
        log.warning("Going back to step %d. What came later is now in %s.%s", step, aside, lost_best)
